"""The gateway's jobs: their journal, their files and the work on them."""
