"""The cloud tier: its CDK stack, and the same resources on loopback."""
