"""Sharing slabs with the site's workers and the cloud."""
