"""Shares slabs with the site's workers and the cloud.

The scheme of gateways, a broker and workers is from the PANDFOG paper (docs/papers.md).
"""
