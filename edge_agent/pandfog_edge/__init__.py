"""A clinic's box: gateway, worker or both."""
