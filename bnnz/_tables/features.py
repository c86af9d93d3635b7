"""A network's inputs, derived from a table's numbers by robust scaling and linear ramps."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy import stats

from bnnz._core.records import stored_as

_CLIP = 5.0  # standard deviations, which a robustly scaled input approaches and never passes
_LESS_SKEW = 0.5  # what a logarithm must take off a column's skewness, to be used
_RAMP_SIZE = 0.7  # so that a column's ramps together vary about as much as the column does
_MOST_ROWS = 20_000  # from which the quantiles and moments are estimated


@stored_as("Features")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """How to derive the inputs. Each array has one entry for each derived input on its last axis.

    Attributes:
        scaled: The places in a row of the numbers that are scaled robustly.
        scalings: For each, the origin a and width b of arcsinh((x - a) / b), and that function's
            mean and standard deviation in training.
        ramped: The place of the number that each ramp is a function of.
        ramps: For each, where it leaves 0, where it reaches 1, and its mean in training.
    """

    scaled: np.ndarray
    scalings: np.ndarray
    ramped: np.ndarray
    ramps: np.ndarray

    @classmethod
    def learn(
        cls, numbers: np.ndarray, is_amount: np.ndarray, robust: bool, num_ramps: int
    ) -> "Features":
        """From the training rows. Only the columns that hold amounts change, and not dummies."""
        table = numbers.reshape(len(numbers), -1)
        table = table[np.random.default_rng(0).permutation(len(table))[:_MOST_ROWS]].astype(float)
        amounts = np.flatnonzero(is_amount & (np.ptp(table, axis=0) > 0))
        scaled = amounts if robust else amounts[:0]
        ramps = [_ramps(table[:, place], num_ramps) for place in amounts]
        return cls(
            scaled,
            np.reshape([_scaling(table[:, place]) for place in scaled], (-1, 4)).T,
            np.repeat(amounts, [own.shape[1] for own in ramps]),
            np.hstack([np.zeros((3, 0)), *ramps]),
        )

    def of(self, numbers: Any, standardised: Any) -> Any:
        """The inputs, from rows of numbers in the user's units and the same rows standardised.

        The arrays may be NumPy's or JAX's.
        """
        xp, (origins, widths, means, sds) = numbers.__array_namespace__(), self.scalings
        scores = (xp.asinh((numbers[:, self.scaled] - origins) / widths) - means) / sds
        candidates = xp.concat([standardised, scores / (1 + (scores / _CLIP) ** 4) ** 0.25], axis=1)
        # A scaled number takes the place of its standardised one.
        count = standardised.shape[1]
        moves = xp.arange(count)[:, None] == self.scaled
        places = xp.arange(count) + moves @ (count + xp.arange(len(self.scaled)) - self.scaled)
        starts, stops, heights = self.ramps
        ramps = _ramp(numbers[:, self.ramped], starts, stops) - heights
        return xp.concat([candidates[:, places], _RAMP_SIZE * ramps], axis=1)


def _scaling(values: np.ndarray) -> tuple[float, float, float, float]:
    """Arcsinh is linear within a width of its origin, and logarithmic beyond."""
    origin, width = np.median(values), 2 * (stats.iqr(values) or np.ptp(values) / 2)
    if values.min() >= 0:
        least = np.quantile(values[values > 0], 0.05)
        unit = values / values.max()
        if abs(_skewness(np.arcsinh(values / least))) < _skewness(unit) - _LESS_SKEW:
            origin, width = 0.0, least
    transformed = np.arcsinh((values - origin) / width)
    return origin, width, transformed.mean(), transformed.std()


def _skewness(values: np.ndarray) -> float:
    return float(np.mean((values - values.mean()) ** 3) / (values.std() ** 3 or 1))


def _ramps(values: np.ndarray, count: int) -> np.ndarray:
    """One ramp between each two quantiles. A single ramp would only repeat its column."""
    knots = np.unique(np.quantile(values, np.linspace(0, 1, count + 1), method="nearest"))
    knots = knots if len(knots) > 2 else knots[:0]
    starts, stops = knots[:-1], knots[1:]
    return np.array([starts, stops, _ramp(values[:, None], starts, stops).mean(axis=0)])


def _ramp(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return ((values - starts) / (stops - starts)).clip(0, 1)
