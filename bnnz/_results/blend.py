"""A weighted mixture of several models' predictions, which may each have their own units."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    """A weighted mixture of `Mixture`s, with the same interface, in the units of the first."""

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
        terms = [
            np.log(weight) + member.mixture.log_prob(member.own(y), seen) + gains
            for weight, member, gains in self._in_common_units(y, seen)
        ]
        return np.logaddexp.reduce(terms, axis=0)

    def weighted_log_probs(
        self, y: np.ndarray, seen: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for share, member, gains in self._in_common_units(y, seen):
            for weights, terms in member.mixture.weighted_log_probs(member.own(y), seen):
                yield share * weights, terms + gains

    def cdf(self, *ys: np.ndarray) -> np.ndarray:
        found = [member.mixture.cdf(*map(member.own, ys)) for member in self._members]
        return np.tensordot(self._weights, found, 1)

    def parts(self, size: int) -> Iterator["Blend"]:
        """Split the rows into parts, but only if all members split them in the same way."""
        parts: list[Any] = [member.mixture.parts(size) for member in self._members]
        firsts = [next(own) for own in parts]
        if len({first.shape for first in firsts}) > 1:
            yield self
            return
        for mixtures in itertools.chain([firsts], zip(*parts, strict=True)):
            part = copy.copy(self)
            pairs = zip(self._members, mixtures, strict=True)
            part._members = [member._replace(mixture=mixture) for member, mixture in pairs]
            part.shape = mixtures[0].shape
            yield part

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

    def _in_common_units(
        self, y: np.ndarray, seen: np.ndarray | None
    ) -> Iterator[tuple[float, _Member, np.ndarray]]:
        """Yield each member with its weight and each row's log Jacobian to the common units."""
        counted = self._encoding.is_continuous(y) * (1.0 if seen is None else seen)
        for weight, member in zip(self._weights, self._members, strict=True):
            yield weight, member, (-np.log(member.scale) * counted).reshape(len(y), -1).sum(axis=1)


def _units(encoding: Numbers | Labels) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(encoding, Labels):
        return np.zeros(()), np.ones(())
    zeros = np.zeros(encoding.row_shape)
    return encoding.decode(zeros), encoding.decode_spread(zeros + 1)
