"""A multivariate Student-t distribution, fitted to draws of a mode and their gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

_FREEDOM = 30  # its tails must outlast the mode's
_DRAWS_PER_DIMENSION = 3  # with fewer, correlations would be mostly noise, and are left out
_RIDGE = 1e-5  # keeps a covariance matrix invertible


class Student(NamedTuple):
    """The distribution of `centre + scores @ root`, for spherical Student-t scores.

    A `root` of one axis is the diagonal of a matrix.
    """

    centre: Any
    root: Any

    @classmethod
    def fitted(cls, position: np.ndarray, gradient: np.ndarray) -> "Student":
        """Its covariance is the geometric mean of the draws' and of the inverse of the gradients'.

        For a normal mode that is exact, however poorly the draws have mixed (the choice of the
        nutpie sampler).
        """
        spread, slope = position.std(axis=0, dtype=float), gradient.std(axis=0, dtype=float)
        with np.errstate(all="ignore"):  # a flat coordinate has no gradient to go by
            widths = np.minimum(np.sqrt(spread / slope), spread)
        root = widths = np.where(widths > 0, widths, 1.0)
        if len(position) >= _DRAWS_PER_DIMENSION * len(widths):
            outer, inner = _covariance(position / widths), _covariance(gradient * widths)
            half = _power(outer, 0.5)
            # No direction is wider than twice the draws, which a flat one would otherwise be.
            mean = half @ _power(half @ inner @ half, -0.5, least=0.25**2) @ half
            root = _power(mean, 0.5) * widths
        return cls(position.mean(axis=0), root.astype(position.dtype))

    @property
    def log_volume(self) -> float:
        """The log determinant of the map from scores to positions."""
        root = self.root.astype(float)
        return float(np.linalg.slogdet(root)[1] if root.ndim == 2 else np.log(root).sum())

    @property
    def widths(self) -> np.ndarray:
        """The scale of each coordinate."""
        return np.linalg.norm(self.root, axis=0) if self.root.ndim == 2 else self.root

    def placed(self, scores: np.ndarray) -> np.ndarray:
        """The positions that have these scores."""
        return self.centre + (scores @ self.root if self.root.ndim == 2 else scores * self.root)

    def squared_distance(self, position: np.ndarray) -> np.ndarray:
        """Each position's squared Mahalanobis distance from the centre."""
        offsets, root = (position - self.centre).astype(float), self.root.astype(float)
        scores = np.linalg.solve(root.T, offsets.T).T if root.ndim == 2 else offsets / root
        return np.sum(scores**2, axis=1)

    def log_density(self, squared_distance: np.ndarray) -> np.ndarray:
        """That of positions at these squared distances."""
        return log_spherical(squared_distance, len(self.centre)) - self.log_volume

    def draw_scores(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random scores, one point to a row."""
        scores = rng.standard_normal((count, len(self.centre)))
        scores /= np.sqrt(rng.chisquare(_FREEDOM, (count, 1)) / _FREEDOM)
        return scores.astype(self.centre.dtype)


def log_spherical(squared_length: Any, dimension: int) -> Any:
    """The log density of scores, in NumPy or in JAX."""
    power, log1p = (_FREEDOM + dimension) / 2, squared_length.__array_namespace__().log1p
    constant = math.lgamma(power) - math.lgamma(_FREEDOM / 2)
    constant -= dimension / 2 * math.log(_FREEDOM * math.pi)
    return constant - power * log1p(squared_length / _FREEDOM)


def _covariance(rows: np.ndarray) -> np.ndarray:
    return np.atleast_2d(np.cov(rows.T)) + _RIDGE * np.eye(rows.shape[1])


def _power(matrix: np.ndarray, power: float, least: float = _RIDGE**2) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    return axes * np.maximum(values, least) ** power @ axes.T
