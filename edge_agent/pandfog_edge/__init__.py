"""The agent that runs on a clinic's machine as a gateway, a worker or both."""
