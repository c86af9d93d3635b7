"""The quantiles of a predictive mixture, in every entry at once."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from bnnz._compile.blocks import join
from bnnz._results.mixture import JUST_BELOW

# relative to the smaller tail's probability, since a quantile of a skewed y can be far smaller than
# its standard deviation
_TOLERANCE = 2e-4
_RESOLUTION = 1e-7  # relative to the quantile itself. It ends the search at a jump of the cdf.
_PURE_SECANTS, _MOST_STEPS = 6, 400  # After _PURE_SECANTS steps, every second step is a bisection.
_EXPANSION = 16  # the factor by which the search widens until it brackets the quantile


def of_probabilities(mixture: Any, levels: tuple[float, ...]) -> np.ndarray:
    """The posterior quantiles of the class probabilities, with the levels on the first axis."""
    weights, (means, _) = join(list(mixture.weighted_moments()))
    means = np.ascontiguousarray(np.moveaxis(means, 0, -1))
    order = np.argsort(means)
    cumulative = np.cumsum(weights[order], axis=-1)
    places = np.stack([np.argmax(cumulative >= level, axis=-1) for level in levels], axis=-1)
    found = np.take_along_axis(means, np.take_along_axis(order, places, -1), -1)
    return np.moveaxis(found, -1, 0).astype(float)


def of_values(mixture: Any, levels: tuple[float, ...], has_point_mass: bool) -> np.ndarray:
    """The quantiles of y. Raises NotImplementedError if the likelihood has no cdf.

    The probit of the cdf is nearly linear, so the secant method needs about four steps on it,
    starting from the quantile of a normal with the same moments. SciPy's solvers cannot use that
    starting point, and for one row their overhead would dominate the time.
    """
    mean, between, within = mixture.moments()
    level = np.reshape(levels, (-1, *[1] * mean.ndim))
    score, centre = ndtri(level), np.nan_to_num(mean, posinf=0.0, neginf=0.0)
    spread = np.sqrt(between + within) + 1e-6 * np.abs(centre) + 1e-30
    # Cantelli's inequality brackets the quantile wherever the variance is finite.
    reach, odds = (
        np.nan_to_num(1.01 * spread, nan=np.inf, posinf=np.inf),
        (level / (1 - level)) ** 0.5,
    )
    bracket = _Bracket(centre - reach / odds, centre + reach * odds, mixture.discrete)
    spread = np.where(np.isfinite(spread), spread, 1.0)
    if has_point_mass:
        jump = -JUST_BELOW + 0 * centre, 0 * centre
        for values, probability in zip(jump, mixture.cdf(*jump), strict=True):
            bracket.narrow(values, probability >= level)

    found, last = np.full(bracket.low.shape, np.nan), None
    values = bracket.within(centre + score * spread, centre, spread)
    for number in range(_MOST_STEPS):
        probability = mixture.cdf(*values)
        bracket.narrow(values, probability >= level)
        is_close = np.abs(probability - level) <= _TOLERANCE * np.minimum(level, 1 - level)
        latest = np.where(bracket.is_closed, bracket.high, np.nan)
        latest = latest if mixture.discrete else np.where(is_close, values, latest)
        found = np.where(np.isnan(found), latest, found)
        if not (is_open := np.isnan(found) & ~np.isnan(probability)).any():
            break
        with np.errstate(all="ignore"):
            excess = ndtri(probability) - score
            slope = spread if last is None else (values - last[0]) / (excess - last[1])
            proposed, last = values - excess * slope, (values, excess)
        if number >= _PURE_SECANTS and number % 2:
            proposed = np.full_like(proposed, np.nan)
        values = np.where(is_open, bracket.within(proposed, centre, spread), values)
    return found + 0.0


class _Bracket:
    """The quantile is above `low`, and at most `high`. For counts both are whole numbers."""

    def __init__(self, low: np.ndarray, high: np.ndarray, is_discrete: bool) -> None:
        self.is_discrete = is_discrete
        self.low: np.ndarray = np.floor(low) if is_discrete else low
        self.high: np.ndarray = np.floor(high) if is_discrete else high

    @property
    def is_closed(self) -> np.ndarray:
        size = np.minimum(np.abs(self.low), np.abs(self.high))
        least = 1 if self.is_discrete else 2 * JUST_BELOW
        return self.high - self.low <= np.maximum(least, _RESOLUTION * size)

    def narrow(self, values: np.ndarray, is_above: np.ndarray) -> None:
        self.low = np.where(is_above, self.low, np.maximum(self.low, values))
        self.high = np.where(is_above, np.minimum(self.high, values), self.high)

    def within(self, proposed: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """The proposed values where they are inside, and otherwise the bracket's middle."""
        low, high = self.low, self.high
        with np.errstate(invalid="ignore"):
            up = low + _EXPANSION * (spread + np.abs(low - centre))
            down = high - _EXPANSION * (spread + np.abs(high - centre))
            middle = np.select([np.isinf(high), np.isinf(low)], [up, down], (low + high) / 2)
        values = np.where((low < proposed) & (proposed < high), proposed, middle)
        return np.maximum(np.floor(values), low + 1) if self.is_discrete else values
