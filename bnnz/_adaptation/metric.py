"""What the metrics of a population have in common.

A metric is held as a whitener A: a momentum p moves the position along p @ A, and a gradient g
acts on the momentum as g @ A.T. It is learned so that whitened gradients have unit covariance.
Gradients measure the width of a mode. Positions would measure the distance between a network's
many symmetric modes instead.
"""

from typing import Protocol

import numpy as np

LEAST_MOMENT = 0.25  # of whitened gradients: one flat spot can then no more than double a scale
_NORMAL_IQR = 1.349  # the interquartile range of a standard normal
_OUTLIER = 4  # times the typical squared norm: a larger gradient would set the metric alone


class Metric(Protocol):
    """A dense or a diagonal metric."""

    @property
    def whitener(self) -> np.ndarray:
        """The matrix A, or its diagonal."""

    def updated(self, *gradients: np.ndarray) -> "Metric":
        """After a batch of gradients, or of several terms of the gradient that add in square.

        If none of them is usable, it is this very metric.
        """

    def within_spread(self, position: np.ndarray) -> "Metric":
        """Narrowed where it is wider than a population at these positions.

        True gradients never make it so. But on a plateau beside a cliff, a batch of gradients may
        have met only the plateau.
        """


def robust_widths(position: np.ndarray) -> np.ndarray:
    """Each coordinate's spread among points whose tails may be heavy, as a prior's often are."""
    lower, upper = np.quantile(position, [0.25, 0.75], axis=0)
    return np.where(upper > lower, (upper - lower) / _NORMAL_IQR, 1.0).astype(position.dtype)


def without_outliers(gradient: np.ndarray) -> np.ndarray:
    """Drop the unusable gradients, and shorten the outliers."""
    size = np.einsum("ij,ij->i", gradient, gradient)
    usable = np.isfinite(size) & (size > 0)
    gradient, size = gradient[usable], size[usable]
    typical = np.exp(np.log(size).sum() / max(len(size), 1))
    return gradient * np.sqrt(np.minimum(1, _OUTLIER * typical / size))[:, None]
