"""The networks, and how they are trained, scored and exported."""
