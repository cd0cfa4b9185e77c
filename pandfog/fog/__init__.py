"""The messages, resource names and settings that gateways, workers and the broker share.

This package imports no imaging code.
"""

DEFAULT_FLEET = "pandfog"
