"""A diagonal metric, learned from gradients during a run, under which a step costs O(D).

Each coordinate is scaled so that its gradient has unit variance. However, the gradients of a
layer's weights are correlated along a few directions, which differ from chain to chain and limit
the step size. A scalar, such as a precision, has no such directions and can take longer steps. Each
site is therefore also scaled by the cube root of its gradient's effective degrees of freedom per
coordinate. This is a compromise: the fourth root would divide the energy error among the sites in
proportion to their sizes, and the square root would give them all the same stability limit.
"""

from typing import NamedTuple

import numpy as np

from bnnz._adaptation.metric import LEAST_MOMENT, robust_widths, without_outliers

# A batch of n gradients gets the weight n / (n + lag). There is one lag for the scale of a site,
# and one for the relative scale of an axis within it.
_SITE_LAG, _AXIS_LAG = 48, 1000
_SMOOTHING = 0.1  # the weight of one batch in the running means
# The largest width, as a multiple of the points' sd, which a few dozen points give only roughly.
_MOST_WIDTH = 2


class Diagonal(NamedTuple):
    """A `Metric` that scales each coordinate.

    Attributes:
        widths: The scales under which each coordinate's gradient has unit variance.
        sizes: The number of coordinates in each site.
        fluctuation: The relative variance of each site's squared gradient, which is 2 divided by
            its degrees of freedom.
        shared: The mean square eigenvalue of the correlations that all the points have in common.
    """

    widths: np.ndarray
    sizes: np.ndarray
    fluctuation: np.ndarray
    shared: float = 1.0

    @classmethod
    def first(cls, position: np.ndarray, sizes: np.ndarray) -> "Diagonal":
        """Return a first metric, from the spread of these points, for sites of these sizes."""
        sizes = sizes[sizes > 0]
        return cls(robust_widths(position), sizes, 2 / sizes)

    @property
    def whitener(self) -> np.ndarray:
        freedom = np.clip(2 / self.fluctuation, 1, self.sizes)
        factors = np.repeat((freedom / self.sizes) ** (1 / 3), self.sizes)
        return (self.widths * factors / np.mean(factors**2) ** 0.5).astype(self.widths.dtype)

    @property
    def roughness(self) -> float:
        """The stiffness at one point relative to that of the population. It is 1 for a Gaussian."""
        own = np.average(self.sizes * self.fluctuation / 2, weights=self.sizes)
        return max(1.0, float(own) / max(1.0, self.shared)) ** 0.5

    def updated(self, *gradients: np.ndarray) -> "Diagonal":
        """Update from gradients. A second term gets alternating signs, so that the squares add."""
        signs = np.resize([-1.0, 1.0], (len(gradients[0]), 1))
        with np.errstate(all="ignore"):
            total = gradients[0].astype(float) + signs * sum(gradients[1:])
            whitened = without_outliers(total * self.widths)
        if (count := len(whitened)) < 2:
            return self
        squares = whitened**2
        by_site = np.add.reduceat(squares, np.cumsum(self.sizes) - self.sizes, axis=1) / self.sizes
        levels = by_site.mean(axis=0) + np.finfo(float).tiny
        shares = squares.mean(axis=0) / np.repeat(levels, self.sizes)
        moments = np.repeat(
            np.maximum(levels, LEAST_MOMENT) ** (count / (count + _SITE_LAG)), self.sizes
        ) * (1 + count / (count + _AXIS_LAG) * (shares - 1))
        widths = self.widths * moments**-0.5

        directions = whitened / np.linalg.norm(whitened, axis=1, keepdims=True)
        overlap = (np.sum((directions @ directions.T) ** 2) - count) / (count * (count - 1))
        fluctuation = np.var(by_site / levels, axis=0, ddof=1)
        return Diagonal(
            widths.astype(self.widths.dtype),
            self.sizes,
            self.fluctuation + _SMOOTHING * (fluctuation - self.fluctuation),
            self.shared + _SMOOTHING * (len(widths) * float(overlap) - self.shared),
        )

    def within_spread(self, position: np.ndarray) -> "Diagonal":
        """Cap the width of every coordinate at a multiple of the points' standard deviation."""
        spread = position.std(axis=0)
        widths = np.where(spread > 0, np.minimum(self.widths, _MOST_WIDTH * spread), self.widths)
        return self._replace(widths=widths.astype(self.widths.dtype))
