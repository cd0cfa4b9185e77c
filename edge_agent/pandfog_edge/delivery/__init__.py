"""Handing results on: to the results folder, the PACS and webhooks."""
