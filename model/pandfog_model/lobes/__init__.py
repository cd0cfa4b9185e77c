"""Data and scores for the lobe network, which learns from lobe masks alone."""
