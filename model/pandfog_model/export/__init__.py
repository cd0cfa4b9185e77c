"""Turning a trained network into a model bundle."""
