"""A dense metric, learned from gradients as a run goes."""

from typing import NamedTuple

import numpy as np

from bnnz._adaptation.metric import LEAST_MOMENT, robust_widths, without_outliers

# A batch of n gradients gets the weight n / (n + lag). The overall scale pools all the axes, so a
# few gradients determine it, whereas the relative scale of one axis is noisy.
_SCALE_LAG, _AXIS_LAG = 16, 500
# The number needed to learn the correlations without fitting their noise.
_GRADIENTS_PER_DIMENSION = 20
# The largest learning rate, so that the correlations average over about ten batches.
_MOST_RATE = 0.1
# The most that one update shrinks a direction by, which keeps the whitener nonsingular.
_MOST_SHRINKAGE = 0.5
# The largest width, as a multiple of the points' sd. A hundred points give that sd to 7%.
_MOST_WIDTH = 1.1
_NUM_NARROWINGS = 8


class Dense(NamedTuple):
    """A `Metric` with a full matrix."""

    whitener: np.ndarray

    @classmethod
    def first(cls, position: np.ndarray) -> "Dense":
        """Return a first metric, from the spread of these points."""
        return cls(np.diag(robust_widths(position)))

    def narrowed(self, gradient: np.ndarray) -> "Dense":
        """Shrink the metric from the spread between modes to their width, using one batch."""
        metric = self
        for _ in range(_NUM_NARROWINGS):
            metric = metric.updated(gradient)
        return metric

    def updated(self, *gradients: np.ndarray) -> "Dense":
        """Update the overall scale at once, each axis quickly, and the correlations slowly."""
        (count, dimension), whitener = gradients[0].shape, self.whitener
        if not count:
            return self
        with np.errstate(all="ignore"):
            whitened = np.concatenate([without_outliers(term @ whitener.T) for term in gradients])
            whitened /= count**0.5
            moments = np.einsum("ij,ij->j", whitened, whitened)
            overall = moments.mean()
        if not 0 < overall < np.inf:
            return self
        shares = 1 + count / (count + _AXIS_LAG) * (moments / overall - 1)
        stretch = (max(overall, LEAST_MOMENT) ** (count / (count + _SCALE_LAG)) * shares) ** -0.5
        whitened, whitener = whitened * stretch, whitener * stretch[:, None]
        gram = whitened @ whitened.T if len(whitened) < dimension else whitened.T @ whitened
        largest = float(np.linalg.norm(gram))  # bounds the second moment's eigenvalues
        rate = min(
            _MOST_RATE, count / (_GRADIENTS_PER_DIMENSION * dimension), _MOST_SHRINKAGE / largest
        )
        return Dense((1 + rate) * whitener - (rate * whitened.T) @ (whitened @ whitener))

    def within_spread(self, position: np.ndarray) -> "Dense":
        """Narrow the metric along the coordinate in which it most exceeds the points' spread.

        Correlated coordinates narrow with that one, so that the shape is kept.
        """
        widths, spread = np.linalg.norm(self.whitener, axis=0), position.std(axis=0)
        shares = np.where(spread > 0, spread / widths, 1)
        if shares[worst := shares.argmin()] * _MOST_WIDTH >= 1:
            return self
        axis = self.whitener[:, worst] / widths[worst]
        return Dense(self.whitener - (1 - shares[worst]) * np.outer(axis, axis @ self.whitener))
