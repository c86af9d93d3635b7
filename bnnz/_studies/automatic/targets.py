"""Choose the likelihood of a regression: any point mass, and whether to model y's logarithm."""

import numpy as np

from bnnz._networks.mixture_density import MixtureDensity
from bnnz._studies.automatic import ridge

# A point mass holds this share of the rows, and this many times those of any other value.
_LEAST_SHARE, _LEAST_ROWS, _DOMINANCE = 0.05, 5, 4
_LEAST_LOG_SPREAD = 0.05  # below which the logarithm is nearly linear, and only loses digits
_ERRORS = 2  # standard errors, by which the logarithm must be better


def prepared(
    y: np.ndarray, inputs: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, MixtureDensity]:
    """y with its ties spread out, and its likelihood. `inputs` are those of the `rows`."""
    masses = [_point_mass(column[~np.isnan(column)]) for column in y.T]
    y = np.column_stack([_dequantised(*pair) for pair in zip(y.T, masses, strict=True)])
    logs = [_prefers_log(own, mass, inputs, rows) for own, mass in zip(y.T, masses, strict=True)]
    if len(logs) == 1:
        return y[:, 0], MixtureDensity(log=logs[0], point_mass=masses[0])
    return y, MixtureDensity(log=tuple(logs), point_mass=tuple(masses))


def _point_mass(column: np.ndarray) -> float | None:
    """A value that is far commoner than any other, or else a zero that bounds y from below."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 2:
        return float(values[0]) if len(values) else None
    second, first = np.sort(counts)[-2:]
    if first >= max(_LEAST_SHARE * len(column), _LEAST_ROWS, _DOMINANCE * second):
        return float(values[counts.argmax()])
    return 0.0 if values[0] == 0 and counts[0] > 1 else None


def _dequantised(column: np.ndarray, mass: float | None) -> np.ndarray:
    """Tied values, spread evenly over the interval that rounds to them, which keeps their mean.

    A flexible density would otherwise put a spike on each value of a rating or a count, and learn
    little else. The width of the interval is the least gap between two values.
    """
    column = column.astype(float)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(column)))
    rows = rows[np.argsort(column[rows], kind="stable")]
    values, starts, counts = np.unique(column[rows], return_index=True, return_counts=True)
    if len(values) > 1:
        ranks = np.arange(len(rows)) - np.repeat(starts, counts)
        places = (ranks + 0.5) / np.repeat(counts, counts)
        column[rows] += np.diff(values).min() * (places - 0.5) * (column[rows] != mass)
    return column


def _prefers_log(
    column: np.ndarray, mass: float | None, inputs: np.ndarray, rows: np.ndarray
) -> bool:
    """Whether ridge regression with Laplace noise predicts clearly better on the log scale.

    If a point mass bounds y from below, the logarithm is what keeps the other values above it.
    """
    excess = column - (mass or 0.0)
    if (excess < 0).any() or (is_positive := excess[rows] > 0).sum() < 2:
        return False
    y, inputs = excess[rows][is_positive], inputs[is_positive]
    y /= np.exp(np.log(y).mean())  # so that the logarithm's Jacobian is 1
    if np.log(y).std() < _LEAST_LOG_SPREAD:
        return False
    if mass is not None:
        return True
    raw, log = (ridge.squared_residuals(inputs, own[:, None]) ** 0.5 for own in (y, np.log(y)))
    gains = raw - log
    return bool(gains.mean() > _ERRORS * gains.std() / len(gains) ** 0.5)
