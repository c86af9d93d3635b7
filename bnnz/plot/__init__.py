"""Plots. Each draws on the axes given, or on new ones, and returns them."""

from bnnz.plot._comparison import dimension, evidence, widths
from bnnz.plot._dependence import partial_dependence
from bnnz.plot._nested import progress
from bnnz.plot._posterior import corner, relevance
from bnnz.plot._predictions import bands, calibration, prior_predictive
from bnnz.plot._temperature import sweep, thermometers

__all__ = [
    "bands",
    "calibration",
    "corner",
    "dimension",
    "evidence",
    "partial_dependence",
    "prior_predictive",
    "progress",
    "relevance",
    "sweep",
    "thermometers",
    "widths",
]
