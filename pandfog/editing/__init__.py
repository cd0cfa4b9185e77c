"""A reader's corrections to the masks of a result."""
