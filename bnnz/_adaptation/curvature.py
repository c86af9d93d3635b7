"""A running mean of squared gradients, which at equilibrium is the mean curvature."""

from typing import NamedTuple

import numpy as np

# A chain that starts far out meets gradients whose squares a running mean would never forget. So
# the mean is kept within this factor of the largest of the latest few.
_MOST_RATIO, _NUM_LATEST = 1e4, 8


class Curvature(NamedTuple):
    mean: np.ndarray
    latest: tuple[np.ndarray, ...] = ()

    def adding(self, gradient: np.ndarray, weight: float) -> "Curvature":
        """With this weight on a new gradient, whose entries count if their squares are finite."""
        square = np.square(gradient, dtype=self.mean.dtype)
        square = np.where(np.isfinite(square), square, self.mean)
        mean, latest = self.mean + weight * (square - self.mean), (*self.latest, square)
        if len(latest) > _NUM_LATEST:
            latest = latest[1:]
            mean = np.minimum(mean, _MOST_RATIO * np.max(latest, axis=0))
        return Curvature(mean, latest)
