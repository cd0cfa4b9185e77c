"""Files on disk: scans and slabs as chunked zarr, and writes that are whole and destroy nothing."""
