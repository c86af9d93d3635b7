"""Plots. Each draws on the axes given, or on new ones, and returns them."""

from bnnz.plot._temperature import sweep, thermometers

__all__ = ["sweep", "thermometers"]
