"""The broker: it decides where each slab runs. It imports no numpy."""
