"""What the metrics of a population have in common.

A metric is held as a whitener A: a momentum p moves the position along p @ A, and a gradient g
acts on the momentum as g @ A.T. It is learned so that whitened gradients have unit covariance.
Gradients measure the width of a mode. Positions would measure the distance between a network's
many symmetric modes instead.
"""

from typing import Protocol

import numpy as np

# A floor on the second moment of whitened gradients, so that one flat region can at most double a
# scale.
LEAST_MOMENT = 0.25
_NORMAL_IQR = 1.349  # the interquartile range of a standard normal
# The cap on a squared norm, as a multiple of the typical one, so that no gradient dominates.
_OUTLIER = 4


class Metric(Protocol):
    """A dense or a diagonal metric."""

    @property
    def whitener(self) -> np.ndarray:
        """The matrix A, or its diagonal."""

    def updated(self, *gradients: np.ndarray) -> "Metric":
        """Return the metric after a batch of gradients, or of gradient terms whose squares add.

        If none of the gradients is usable, the same object is returned.
        """

    def within_spread(self, position: np.ndarray) -> "Metric":
        """Return the metric, narrowed wherever it is wider than the spread of these positions.

        Representative gradients never make it too wide. But on a plateau beside a cliff, a whole
        batch of gradients may have come from the plateau.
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
