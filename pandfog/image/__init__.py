"""A scan in memory: its voxels, its geometry, whose it is, and its segmentation."""
