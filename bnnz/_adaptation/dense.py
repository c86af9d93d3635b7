"""A dense metric, learned from gradients as a run goes."""

from typing import NamedTuple

import numpy as np

from bnnz._adaptation.metric import LEAST_MOMENT, robust_widths, without_outliers

# A batch of n gradients is trusted by n / (n + lag). The overall scale pools every axis, and so is
# known from a few gradients, while one axis's share of it is noisy.
_SCALE_LAG, _AXIS_LAG = 16, 500
_GRADIENTS_PER_DIMENSION = 20  # to learn the correlations, without fitting their noise
_MOST_RATE = 0.1  # so that they always rest on some ten batches
_MOST_SHRINKAGE = 0.5  # of a direction in one step, which keeps the whitener from turning singular
_MOST_WIDTH = 1.1  # times the points' sd, which a hundred of them give to 7%
_NUM_NARROWINGS = 8


class Dense(NamedTuple):
    """A `Metric` with a full matrix."""

    whitener: np.ndarray

    @classmethod
    def first(cls, position: np.ndarray) -> "Dense":
        """From the spread of these points."""
        return cls(np.diag(robust_widths(position)))

    def narrowed(self, gradient: np.ndarray) -> "Dense":
        """From the spread between modes down to their width, by one batch of gradients."""
        metric = self
        for _ in range(_NUM_NARROWINGS):
            metric = metric.updated(gradient)
        return metric

    def updated(self, *gradients: np.ndarray) -> "Dense":
        """The overall scale follows at once, each axis soon, and the correlations slowly."""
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
        """Along the worst coordinate. Correlated ones narrow with it, so the shape is kept."""
        widths, spread = np.linalg.norm(self.whitener, axis=0), position.std(axis=0)
        shares = np.where(spread > 0, spread / widths, 1)
        if shares[worst := shares.argmin()] * _MOST_WIDTH >= 1:
            return self
        axis = self.whitener[:, worst] / widths[worst]
        return Dense(self.whitener - (1 - shares[worst]) * np.outer(axis, axis @ self.whitener))
