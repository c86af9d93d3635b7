"""Climb from many starts, and let the climbers settle into the basins that they reach."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from bnnz._adaptation.dense import Dense
from bnnz._adaptation.metric import robust_widths
from bnnz._adaptation.step_size import for_isokinetic
from bnnz._backends.base import Round, Rounds, host_seed
from bnnz._compile.blocks import join, take
from bnnz._compile.cache import jit_small
from bnnz._kernels import dynamics, isokinetic, population
from bnnz._kernels.isokinetic import Tuning
from bnnz._kernels.population import Points
from bnnz._target.target import Target

# Climbers: to see whether there is anything, then to find it all, and those that go on to settle.
_NUM_FIRST, _NUM_MORE, _NUM_SETTLED = 128, 896, 384
_NUM_OWN = 16  # of the first, which start at the run's own draws
_NUM_STEPS, _BLOCK = 800, 32
# Adam's rate, in the prior's widths. Starts near the prior's centre find other basins than its
# draws do, and only at the lower rate.
_FAR_RATE, _NEAR_RATE, _NEAR = 0.1, 0.03, 0.25
_HIGHER = 2.0  # nats, by which a peak must top those of the run's own draws to be worth a look
# A peak may be tall and hold nothing. From these inverse temperatures, climbers cool into a basin
# nearby that has more mass. Some basins would melt at the first.
_REHEATED = (0.6, 0.8)
_NUM_COOLING, _NUM_STILL, _LENGTH, _JITTER = 32, 12, 8.0, 0.5


class Settled(NamedTuple):
    """Climbers at the posterior's temperature.

    Attributes:
        log_likelihood: Each one's mean over its last moves.
        widths: For each coordinate, that of a basin when the others are held still.
        prior_widths: That of the prior.
    """

    position: np.ndarray
    log_likelihood: np.ndarray
    widths: np.ndarray
    prior_widths: np.ndarray


def searched(
    target: Target, draws: np.ndarray, size: int, is_rough: bool
) -> Rounds[Settled | None]:
    """None if no peak tops those under the run's `draws`, unless the run `is_rough`.

    They settle in blocks of `size`, for which the run has compiled its moves.
    """
    states = yield _Climb(target, _NUM_FIRST, draws[:_NUM_OWN])
    heights = _heights(join([state.ends for state in states]))
    # A normal's peak is D / 2 above its draws. One far higher may be a spike that they climbed.
    half = target.dimension / 2
    own, force = measured(target, draws[:size])
    usual = np.median(_heights(own)) + half + 2 * half**0.5
    if not is_rough and heights.max() < min(usual, np.median(heights[:_NUM_OWN]) + _HIGHER):
        return None
    states = states + (yield _Climb(target, _NUM_MORE, draws[:0]))
    points = take(join([state.ends for state in states]), slice(_NUM_OWN, None))
    best = np.argsort(-_heights(points))[:_NUM_SETTLED]
    blocks = [take(points, rows) for rows in best.reshape(size, -1).T]
    ends = yield _Settle(target, blocks, Dense.first(draws[:size]).narrowed(force))
    return Settled(
        np.concatenate([end.points.position for end in ends]),
        np.concatenate([np.mean(end.log_likelihood[-_NUM_STILL:], axis=0) for end in ends]),
        np.linalg.norm(ends[0].metric.whitener, axis=0),
        states[0].prior_widths,
    )


def climbed(target: Target, position: np.ndarray, rates: np.ndarray, num_steps: int) -> Points:
    """By Adam, with a rate for each coordinate, which falls to zero over the last third."""
    rows = position, np.broadcast_to(rates, position.shape).astype(position.dtype)
    return population.in_blocks(lambda part: _climb(target, *part, num_steps), target, rows, _BLOCK)


def measured(target: Target, position: np.ndarray) -> tuple[Points, np.ndarray]:
    """The densities and the gradient, by the code that a dense metric's moves have compiled."""
    return isokinetic.stand(target, position, np.eye(target.dimension, dtype=position.dtype))


def _heights(points: Points) -> np.ndarray:
    heights = points.log_prior + points.log_likelihood
    return np.where(np.isfinite(heights), heights, -np.inf)


class _Climbers(NamedTuple):
    position: np.ndarray
    rates: np.ndarray
    prior_widths: np.ndarray
    ends: Points | None = None


class _Climb(Round[_Climbers]):
    span = 0.2

    def __init__(self, target: Target, count: int, own: np.ndarray) -> None:
        self.target, self.num_replicates, self.own = target, count // _BLOCK, own

    def start(self, replicate: int, key: jax.Array) -> _Climbers:
        rng = np.random.default_rng(host_seed(key))
        position = population.draw_prior(self.target, rng, _BLOCK)[0].position.copy()
        widths, is_near = robust_widths(position), np.arange(_BLOCK) % 2 == 1
        offsets = _NEAR * widths * rng.normal(size=position[is_near].shape)
        position[is_near] = np.median(position, axis=0) + offsets
        if replicate == 0:
            position[: len(self.own)], is_near[: len(self.own)] = self.own, True
        rates = np.where(is_near, _NEAR_RATE, _FAR_RATE)[:, None] * widths
        return _Climbers(position, rates, widths)

    def advance(self, state: _Climbers) -> _Climbers:
        return state._replace(ends=climbed(self.target, state.position, state.rates, _NUM_STEPS))

    def progress(self, state: _Climbers) -> float:
        return float(state.ends is not None)


@jit_small()
def _climb(target: Target, position: jax.Array, rates: jax.Array, num_steps: jax.Array) -> Points:
    differentiate = partial(population.differentiate, target)
    return dynamics.follow(differentiate, dynamics.adam(rates, num_steps), position, num_steps).end


class _Walkers(NamedTuple):
    points: Points
    metric: Dense
    step_size: float
    first_beta: float
    seed: int
    log_likelihood: tuple[np.ndarray, ...] = ()


class _Settle(Round[_Walkers]):
    """Its moves adapt as they go, which does no harm: they only choose where to look."""

    span = 0.2

    def __init__(self, target: Target, blocks: list[Points], metric: Dense) -> None:
        self.target, self.blocks, self.num_replicates = target, blocks, len(blocks)
        self.metric = metric

    def start(self, replicate: int, key: jax.Array) -> _Walkers:
        beta = _REHEATED[replicate % len(_REHEATED)]
        return _Walkers(self.blocks[replicate], self.metric, 0.1, beta, host_seed(key))

    def advance(self, state: _Walkers) -> _Walkers:
        done = len(state.log_likelihood)
        rng = np.random.default_rng([state.seed, done])
        beta = float(np.interp(done, [0, _NUM_COOLING], [state.first_beta, 1]))
        num_steps = isokinetic.steps_for(_LENGTH, state.step_size, self.target.dimension)
        tuning = Tuning(state.metric.whitener, state.step_size, num_steps, _JITTER)
        moved = isokinetic.move(self.target, rng, state.points, beta, tuning)
        return state._replace(
            points=moved.points,
            metric=state.metric.updated(moved.gradient[moved.accepted]),
            step_size=for_isokinetic(tuning, moved.accepted),
            log_likelihood=(*state.log_likelihood, moved.points.log_likelihood),
        )

    def progress(self, state: _Walkers) -> float:
        return len(state.log_likelihood) / (_NUM_COOLING + _NUM_STILL)
