"""Anneal from one network's posterior to that of the network with one hidden unit fewer.

Let s_j be the sum of squares of unit j's outgoing coordinates. The posterior is multiplied by the
mean over the units of exp(-kappa s_j / 2), and kappa rises until one unit has no effect. That unit
is then dropped, with an importance weight. The product of the weights is an unbiased estimate of
the ratio of the two evidences.

Taking the mean lets each particle give up its own least useful unit. Before each move, one unit is
drawn in proportion to its term and put in the last place, where kappa is simply added to its
precision.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._adaptation.diagonal import Diagonal
from bnnz._adaptation.step_size import for_isokinetic
from bnnz._backends.base import Round, host_seed
from bnnz._backends.evidence.annealing import Stage
from bnnz._compile.blocks import in_blocks
from bnnz._kernels import isokinetic
from bnnz._kernels.isokinetic import Tuning
from bnnz._kernels.population import Points
from bnnz._target.target import Target, Values, map_points
from bnnz._target.units import Units, units_of

BLOCK = 32  # particles in every move, so that each network compiles one
_LENGTH, _JITTER = 5.0, 0.5  # a trajectory's whitened length, and the sd of its log step
_FIRST_STEP = 0.2
# The last kappa, over the sum of a unit's outgoing curvatures. Dropping the unit then changes the
# log-likelihood by about 0.3.
_LAST_KAPPA = 10.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tilted(Target):
    """A target whose prior has `kappa` added to the precision of each coordinate."""

    kappa: Any = None

    def densities(self, position: Any) -> tuple[jax.Array, jax.Array]:
        log_prior, log_likelihood = super().densities(position)
        return log_prior - jnp.sum(self.kappa * position**2) / 2, log_likelihood


def tilted(target: Target, kappa: Any = 0.0) -> Target:
    """Return the target as a `_Tilted`, which is the only form that gets compiled."""
    return _Tilted(**vars(target), kappa=np.full(target.dimension, kappa, jnp.result_type(float)))


class Tuner(NamedTuple):
    """Particles that tune the moves. They play no part in any estimate."""

    position: np.ndarray
    metric: Diagonal
    step_size: float = _FIRST_STEP
    seed: int = 0
    num_moves: int = 0

    @property
    def tuning(self) -> Tuning:
        num_steps = isokinetic.steps_for(_LENGTH, self.step_size, self.position.shape[1])
        return Tuning(self.metric.whitener, self.step_size, num_steps, _JITTER)


class Tune(Round[Tuner]):
    """A round that tunes the moves by making `num_moves` of them at a posterior."""

    num_replicates, span = 1, 0.0

    def __init__(self, target: Target, first: Tuner, num_moves: int) -> None:
        self.target, self.first, self.num_moves = tilted(target), first, num_moves

    def start(self, replicate: int, key: jax.Array) -> Tuner:
        return self.first._replace(seed=host_seed(key), num_moves=0)

    def advance(self, state: Tuner) -> Tuner:
        rng = np.random.default_rng([state.seed, state.num_moves])
        start, _ = isokinetic.stand(self.target, state.position, state.metric.whitener)
        moved = isokinetic.move(self.target, rng, start, 1.0, state.tuning)
        return state._replace(
            position=moved.points.position,
            metric=state.metric.updated(moved.gradient[moved.accepted]),
            step_size=for_isokinetic(state.tuning, moved.accepted),
            num_moves=state.num_moves + 1,
        )

    def progress(self, state: Tuner) -> float:
        return state.num_moves / self.num_moves


class Removal:
    """The removal of one unit from the `wide` target, which leaves the `narrow` one."""

    def __init__(self, wide: Target, narrow: Target) -> None:
        self.wide, self.narrow = wide, narrow
        pairs = zip(units_of(wide), units_of(narrow), strict=True)
        self.units: Units = next(a for a, b in pairs if len(a.incoming) > len(b.incoming))
        self.kept = np.delete(np.arange(wide.dimension), self.units.coordinates[-1])

    def narrowed(self, tuner: Tuner) -> Tuner:
        """The tuning particles, each without its least useful unit."""
        position = self._put_last(tuner.position, self._squares(tuner.position).argmin(axis=1))
        sizes = self.narrow.site_sizes
        metric = tuner.metric._replace(widths=tuner.metric.widths[self.kept], sizes=sizes)
        return tuner._replace(position=position[:, self.kept], metric=metric)

    def path(self, tuner: Tuner, narrow_tuning: Tuning, num_stages: int) -> list[Stage]:
        """Return the stages from the wide posterior, whose tuner is given, to the narrow one."""
        tuning, outgoing = tuner.tuning, self.units.outgoing
        # Until kappa nears the reciprocal of the least of the squares, it changes little.
        first = 1 / np.median(self._squares(tuner.position).min(axis=1)) / 4
        last = _LAST_KAPPA * np.mean(np.sum(tuner.metric.widths[outgoing] ** -2.0, axis=1))
        first = min(first, last / 4)
        kappas = first * np.expm1(np.linspace(0, math.log1p(last / first), num_stages + 1))
        is_tilted = np.isin(np.arange(self.wide.dimension), outgoing[-1])
        path = [Stage(tilted(self.wide), 1.0)]
        for old, new in zip(kappas[:-1].tolist(), kappas[1:].tolist(), strict=True):
            whitener = (tuning.whitener**-2 + new * is_tilted) ** -0.5
            own = tuning._replace(whitener=whitener.astype(tuning.whitener.dtype))
            target = tilted(self.wide, new * is_tilted)
            path.append(Stage(target, 1.0, own, enter=partial(self._tilt, old, new)))
        drop = partial(self._drop, float(kappas[-1]))
        return [*path, Stage(tilted(self.narrow), 1.0, narrow_tuning, enter=drop)]

    def _tilt(
        self, old: float, new: float, points: Points, rng: np.random.Generator
    ) -> tuple[Points, np.ndarray]:
        squares = self._squares(points.position)
        terms = -new * squares / 2
        log_ratios = np.logaddexp.reduce(terms, 1) - np.logaddexp.reduce(-old * squares / 2, 1)
        chosen = np.argmax(terms + rng.gumbel(size=terms.shape), axis=1)
        return points._replace(position=self._put_last(points.position, chosen)), log_ratios

    def _drop(
        self, kappa: float, points: Points, _: np.random.Generator
    ) -> tuple[Points, np.ndarray]:
        """The narrow network is given a spare unit, so that the two share a space.

        Its outgoing coordinates are normal with the precision kappa, and the others have their
        prior. Those densities integrate to 1, and cancel against the wide network's.
        """
        spare = np.concatenate([self.units.incoming[-1], self.units.scales[-1]])
        log_priors = map_points(values_and_log_priors, self.wide, points.position)[LOG_PRIORS]
        narrow = evaluated(self.narrow, points.position[:, self.kept])
        log_ratios = narrow.log_prior - np.delete(log_priors, spare, axis=1).sum(
            axis=1, dtype=float
        )
        log_ratios += narrow.log_likelihood - points.log_likelihood
        log_ratios += self.units.outgoing.shape[1] * math.log(kappa / (2 * math.pi)) / 2
        return narrow, log_ratios

    def _squares(self, position: np.ndarray) -> np.ndarray:
        return np.sum(position[:, self.units.outgoing] ** 2, axis=2, dtype=float)

    def _put_last(self, position: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        width = len(self.units.outgoing)
        order = np.tile(np.arange(width), (len(position), 1))
        order[np.arange(len(position)), chosen], order[:, -1] = width - 1, chosen
        return self.units.permuted(position, order)


LOG_PRIORS = "log prior of each coordinate"


def values_and_log_priors(target: Target, position: jax.Array) -> Values:
    """The sites' values, and `LOG_PRIORS`. As one function they are compiled once."""
    return target.values(position) | {LOG_PRIORS: target.coordinate_log_priors(position)}


def evaluated(target: Target, position: np.ndarray) -> Points:
    """The densities at any number of positions."""
    stand = partial(isokinetic.stand, tilted(target), whitener=np.ones_like(position[0]))
    return in_blocks(lambda rows: stand(rows)[0], position, BLOCK)
