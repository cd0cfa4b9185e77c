"""Settings and helpers for a whole process: threads, memory, children, logs and TLS."""
