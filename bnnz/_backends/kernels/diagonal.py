"""A diagonal metric, learned from gradients as a run goes, under which a step costs O(D).

Each coordinate's gradient is whitened. But the weights of a layer pull together, in a few
directions that differ from chain to chain, and those limit the step. A scalar, such as a precision,
has no such directions and can go faster. So each site is also scaled by the cube root of its
gradient's degrees of freedom for each coordinate. The fourth root would share the energy error out
by size, and the square root give each site the same limit of stability.
"""

from typing import NamedTuple

import numpy as np

from bnnz._backends.kernels import metric

# A batch of n gradients is trusted by n / (n + lag), for a site's scale and for an axis's share.
_SITE_LAG, _AXIS_LAG = 48, 1000
_LEAST_MOMENT = 0.25  # one flat spot can then no more than double a scale
_SMOOTHING = 0.1  # the weight of one batch in the running means
_MOST_WIDTH = 2  # times the points' sd, which a few dozen of them give only roughly


class Diagonal(NamedTuple):
    """What the gradients have shown so far.

    Attributes:
        widths: Those under which each coordinate's gradient has unit variance.
        sizes: The number of coordinates in each site.
        fluctuation: The relative variance of each site's squared gradient: two over its freedom.
        shared: The mean square eigenvalue of the correlations that all the points have in common.
    """

    widths: np.ndarray
    sizes: np.ndarray
    fluctuation: np.ndarray
    shared: float = 1.0

    @property
    def whitener(self) -> np.ndarray:
        freedom = np.clip(2 / self.fluctuation, 1, self.sizes)
        factors = np.repeat((freedom / self.sizes) ** (1 / 3), self.sizes)
        return (self.widths * factors / np.mean(factors**2) ** 0.5).astype(self.widths.dtype)

    @property
    def roughness(self) -> float:
        """How much stiffer one point finds the target than all do together: 1 for a Gaussian."""
        own = np.average(self.sizes * self.fluctuation / 2, weights=self.sizes)
        return max(1.0, float(own) / max(1.0, self.shared)) ** 0.5

    def updated(self, force: np.ndarray, position: np.ndarray) -> "Diagonal":
        """After a batch of gradients, from a population at these positions."""
        with np.errstate(all="ignore"):
            whitened = metric.without_outliers(force.astype(float) * self.widths)
        if (count := len(whitened)) < 2:
            return self
        squares = whitened**2
        by_site = np.add.reduceat(squares, np.cumsum(self.sizes) - self.sizes, axis=1) / self.sizes
        levels = by_site.mean(axis=0) + np.finfo(float).tiny
        shares = squares.mean(axis=0) / np.repeat(levels, self.sizes)
        moments = np.repeat(
            np.maximum(levels, _LEAST_MOMENT) ** (count / (count + _SITE_LAG)), self.sizes
        ) * (1 + count / (count + _AXIS_LAG) * (shares - 1))
        widths, spread = self.widths * moments**-0.5, position.std(axis=0)
        widths = np.where(spread > 0, np.minimum(widths, _MOST_WIDTH * spread), widths)

        directions = whitened / np.linalg.norm(whitened, axis=1, keepdims=True)
        overlap = (np.sum((directions @ directions.T) ** 2) - count) / (count * (count - 1))
        fluctuation = np.var(by_site / levels, axis=0, ddof=1)
        return Diagonal(
            widths.astype(self.widths.dtype),
            self.sizes,
            self.fluctuation + _SMOOTHING * (fluctuation - self.fluctuation),
            self.shared + _SMOOTHING * (len(widths) * float(overlap) - self.shared),
        )


def first_diagonal(position: np.ndarray, sizes: np.ndarray) -> Diagonal:
    """From draws of the prior, for sites of these sizes."""
    sizes = sizes[sizes > 0]
    return Diagonal(metric.prior_widths(position), sizes, 2 / sizes)
