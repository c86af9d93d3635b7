"""Recalibration of a mixture's predictive variance or class probabilities."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from bnnz._core.records import stored_as
from bnnz._results.blend import Blend

LEAST_PROBABILITY = float(np.finfo(np.float32).tiny)

Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


@stored_as("Spread")
@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """A recalibration that rescales each output about its predictive mean.

    Attributes:
        factor: The factor on each output's predictive standard deviation.
        reach: The largest predictive variance that is rescaled, in the first member's units. Any
            excess is uncertainty about rows unlike the training rows, and is left unchanged.
    """

    factor: np.ndarray
    reach: np.ndarray

    def __call__(self, blend: Blend) -> "Stretched":
        return Stretched(blend, self)

    def __str__(self) -> str:
        ends = dict.fromkeys(f"{end:.2f}" for end in (self.factor.min(), self.factor.max()))
        return f"spread times {' to '.join(ends)}"


@stored_as("Sharpness")
@dataclasses.dataclass(frozen=True)
class Sharpness:
    """A recalibration that multiplies each draw's odds by the mixture's odds to `power - 1`.

    Where the draws agree, this raises the odds to `power`. Draws that are confident of different
    classes still disagree afterwards, which would be hidden by taking a power of their mean.
    """

    power: float

    def __call__(self, blend: Blend) -> "Sharpened":
        return Sharpened(blend, self.power)

    def __str__(self) -> str:
        return f"odds to the power {self.power:.2f}"


Calibration = Spread | Sharpness


class _Corrected:
    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self.shape, self.discrete, self.num_points = blend.shape, blend.discrete, blend.num_points

    def bounds(self, y: np.ndarray) -> None:
        """Return None, because the automatic estimators have no censored rows."""

    def parts(self, size: int) -> Iterator[Self]:
        yield self


class Stretched(_Corrected):
    """A `Blend` that is recalibrated by a `Spread`."""

    def __init__(self, blend: Blend, spread: Spread) -> None:
        super().__init__(blend)
        self._mean, self._between, self._within = blend.moments()
        total = self._between + self._within
        vouched = spread.reach / np.maximum(total, spread.reach)
        self._factor = np.sqrt(1 + (spread.factor**2 - 1) * np.nan_to_num(vouched))

    def moments(self) -> Moments:
        return self._mean, self._factor**2 * self._between, self._factor**2 * self._within

    def log_prob(self, y: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        gains = -np.log(self._factor) * (1 if seen is None else seen)
        plain = self._blend.log_prob(self._plain(y), seen)
        return plain + gains.reshape(len(y), -1).sum(axis=1)

    def weighted_log_probs(
        self, y: np.ndarray, seen: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        gains = -np.log(self._factor).reshape(len(y), -1).sum(axis=1)
        blocks = self._blend.weighted_log_probs(self._plain(y), seen)
        return ((weights, terms + gains) for weights, terms in blocks)

    def cdf(self, *ys: np.ndarray) -> np.ndarray:
        return self._blend.cdf(*map(self._plain, ys))

    def sample(self, count: int, seed: int, noise: bool = True) -> np.ndarray:
        return self._stretch(self._blend.sample(count, seed, noise))

    def some_means(self, count: int) -> np.ndarray:
        return self._stretch(self._blend.some_means(count))

    def _stretch(self, y: np.ndarray) -> np.ndarray:
        return self._mean + self._factor * (y - self._mean)

    def _plain(self, y: np.ndarray) -> np.ndarray:
        return self._mean + (y - self._mean) / self._factor


class Sharpened(_Corrected):
    """A `Blend` of class probabilities that is recalibrated by a `Sharpness`."""

    def __init__(self, blend: Blend, power: float) -> None:
        super().__init__(blend)
        self._odds = np.maximum(blend.moments()[0], LEAST_PROBABILITY) ** (power - 1)

    def moments(self) -> Moments:
        mean, square = self._powers
        return mean, np.maximum(square - mean**2, 0), np.maximum(mean - square, 0)

    def log_prob(self, y: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        seen = np.ones(len(y), bool) if seen is None else seen.ravel()
        labels = np.where(seen, y.ravel(), 0).astype(int)
        return seen * np.log(self._powers[0][np.arange(len(y)), labels])

    def weighted_moments(self) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        return ((weights, (draws, draws * (1 - draws))) for weights, draws in self._draws())

    def sample(self, count: int, seed: int, noise: bool = True) -> np.ndarray:
        draws = self._moved(self._blend.sample(count, seed, noise=False))
        if not noise:
            return draws
        levels = np.random.default_rng([seed, 1]).random((*draws.shape[:2], 1))
        return np.sum(draws.cumsum(axis=2)[..., :-1] < levels, axis=2).reshape(count, *self.shape)

    def some_means(self, count: int) -> np.ndarray:
        return self._moved(self._blend.some_means(count))

    @cached_property
    def _powers(self) -> np.ndarray:
        """The mean of the probabilities, and of their squares."""
        sums = (np.tensordot(w, np.stack([p, p**2], axis=1), 1) for w, p in self._draws())
        return sum(sums, np.zeros(()))

    def _draws(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((w, self._moved(draws)) for w, (draws, _) in self._blend.weighted_moments())

    def _moved(self, draws: np.ndarray) -> np.ndarray:
        odds = np.maximum(draws, LEAST_PROBABILITY) * self._odds
        return odds / odds.sum(axis=-1, keepdims=True)
