"""Plots. Each draws on the axes given, or on new ones, and returns them."""

from bnnz.plot._comparison import dimension, evidence
from bnnz.plot._posterior import corner
from bnnz.plot._temperature import sweep, thermometers

__all__ = ["corner", "dimension", "evidence", "sweep", "thermometers"]
