"""Data, batches and scores for the chest X-ray classifier.

The classifier follows Laxmi Lydia et al. 2021, doi:10.1007/s00500-021-06514-6.
"""
