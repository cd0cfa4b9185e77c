"""From a segmentation to figures: clean-up, measurements, severity and change over time."""
