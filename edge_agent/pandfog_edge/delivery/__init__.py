"""Delivery of results to the results folder, the PACS and webhooks."""
