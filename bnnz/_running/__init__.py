"""The driver loop and `fit`."""
