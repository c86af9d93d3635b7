"""A weighted mixture of several models' predictions, which may each have their own units."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bnnz._results.mixture import Mixture
from bnnz._tables.encoding import Numbers
from bnnz._tables.labels import Labels


class _Member(NamedTuple):
    """A value in the member's units is `shift + scale * value` in the common ones."""

    mixture: "Mixture | Blend"
    shift: np.ndarray
    scale: np.ndarray

    @property
    def is_common(self) -> bool:
        """Whether its units are the common ones, as they are for counts and classes."""
        return bool(np.all(self.shift == 0) and np.all(self.scale == 1))

    def own(self, y: np.ndarray) -> np.ndarray:
        return y if self.is_common else (y - self.shift) / self.scale


class Blend:
    """The averages of a `Mixture`, over several of them, in the units of the first."""

    def __init__(
        self,
        mixtures: Sequence["Mixture | Blend"],
        encodings: Sequence[Numbers | Labels],
        weights: np.ndarray,
    ) -> None:
        self.shape: tuple[int, ...] = mixtures[0].shape
        self.discrete: bool = mixtures[0].discrete
        self.num_points: int = sum(mixture.num_points for mixture in mixtures)
        shifts, scales = zip(*map(_units, encodings), strict=True)
        self._members = [
            _Member(mixture, (shift - shifts[0]) / scales[0], scale / scales[0])
            for mixture, shift, scale in zip(mixtures, shifts, scales, strict=True)
        ]
        self._weights, self._encoding = weights / weights.sum(), encodings[0]

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Disagreement between the members adds to the variance of the mean."""
        parts = []
        for mixture, shift, scale in self._members:
            mean, between, within = mixture.moments()
            parts.append((shift + scale * mean, scale**2 * between, scale**2 * within))
        mean, between, within = np.tensordot(self._weights, parts, 1)
        apart = np.tensordot(self._weights, [(part[0] - mean) ** 2 for part in parts], 1)
        return mean, between + apart, within

    def log_prob(self, y: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        terms, counted = [], self._encoding.is_continuous(y) * (1.0 if seen is None else seen)
        for weight, member in zip(self._weights, self._members, strict=True):
            gains = -np.log(member.scale) * counted
            own = member.mixture.log_prob(member.own(y), seen)
            terms.append(np.log(weight) + own + gains.reshape(len(y), -1).sum(axis=1))
        return np.logaddexp.reduce(terms, axis=0)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return np.tensordot(self._weights, [m.mixture.cdf(m.own(y)) for m in self._members], 1)

    def bounds(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        return self._members[0].mixture.bounds(y)

    def sample(self, count: int, seed: int, noise: bool = True) -> np.ndarray:
        rng, parts = np.random.default_rng(seed), []
        for member, share in zip(self._members, rng.multinomial(count, self._weights), strict=True):
            if share:
                draws = member.mixture.sample(int(share), int(rng.integers(2**32)), noise)
                parts.append(draws if member.is_common else member.shift + member.scale * draws)
        return rng.permutation(np.concatenate(parts))

    def some_means(self, count: int) -> np.ndarray:
        shares = np.diff(np.round(count * np.cumsum(self._weights)), prepend=0).astype(int)
        return np.concatenate(
            [
                member.shift + member.scale * member.mixture.some_means(share)
                for member, share in zip(self._members, shares, strict=True)
                if share
            ]
        )

    def weighted_moments(self) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        for share, (mixture, shift, scale) in zip(self._weights, self._members, strict=True):
            for weights, (means, variances) in mixture.weighted_moments():
                yield share * weights, (shift + scale * means, scale**2 * variances)


def _units(encoding: Numbers | Labels) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(encoding, Labels):
        return np.zeros(()), np.ones(())
    zeros = np.zeros(encoding.row_shape)
    return encoding.decode(zeros), encoding.decode_spread(zeros + 1)
