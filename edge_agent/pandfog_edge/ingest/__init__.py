"""The routes by which a scan reaches the gateway. Uploads are in `web`."""
