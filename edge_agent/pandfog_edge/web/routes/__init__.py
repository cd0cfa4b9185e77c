"""The endpoints of the web API."""
