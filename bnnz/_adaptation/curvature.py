"""A running mean of squared gradients, which at equilibrium is the mean curvature."""

from typing import NamedTuple

import numpy as np

# A chain that starts far from the posterior meets gradients so large that a running mean would
# never forget their squares. The mean is therefore capped at `_MOST_RATIO` times the largest of the
# last `_NUM_LATEST` squares.
_MOST_RATIO, _NUM_LATEST = 1e4, 8


class Curvature(NamedTuple):
    mean: np.ndarray
    latest: tuple[np.ndarray, ...] = ()

    def adding(self, gradient: np.ndarray, weight: float) -> "Curvature":
        """Return the mean after adding a gradient with this weight, skipping inf and NaN."""
        square = np.square(gradient, dtype=self.mean.dtype)
        square = np.where(np.isfinite(square), square, self.mean)
        mean, latest = self.mean + weight * (square - self.mean), (*self.latest, square)
        if len(latest) > _NUM_LATEST:
            latest = latest[1:]
            mean = np.minimum(mean, _MOST_RATIO * np.max(latest, axis=0))
        return Curvature(mean, latest)
