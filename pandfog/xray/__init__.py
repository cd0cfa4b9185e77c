"""Reading and classifying chest X-rays."""
