"""Paper 3's chest X-ray classifier: its data, its batches and its scores."""
