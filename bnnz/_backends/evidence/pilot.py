"""A quick tempered run that plans the real ones: their stages, metrics and step sizes.

A run that adapts to its own particles is biased, by 0.6 nats upward for 64 particles that shape
their metric on a linear regression with 17 parameters. One that follows a fixed plan gives an
unbiased estimate of Z, however poor the plan.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from bnnz._adaptation.dense import Dense
from bnnz._adaptation.diagonal import Diagonal
from bnnz._adaptation.metric import Metric
from bnnz._adaptation.step_size import for_isokinetic
from bnnz._backends.base import Round, Rounds, host_seed
from bnnz._backends.evidence.annealing import are_uneven, equal_log_weights, reweighted
from bnnz._backends.evidence.plan import SPREAD, Knot
from bnnz._compile.blocks import take
from bnnz._kernels import isokinetic, population
from bnnz._kernels.isokinetic import Tuning
from bnnz._kernels.population import JITTER, Draw, Points
from bnnz._target.target import Target


class _Habits(NamedTuple):
    """How a pilot goes about its work, under one kind of metric.

    Attributes:
        islands: Their number and size. They are resampled apart, so that the metric does not come
            to fit a single mode.
        smoothing: The weight of one move's noisy estimate of the autocorrelation time.
        length_per_move, longest: A trajectory's whitened length grows with that time, up to one
            beyond which more stages serve better.
        jitter: The sd of the log step.
    """

    islands: tuple[int, int]
    smoothing: float
    length_per_move: float
    longest: float
    jitter: float


# A dense metric needs many gradients. The first island is left out of it and sets the step size, as
# a stranger to it like the real particles.
_DENSE = _Habits((4, 32), 0.2, 2.0, 16.0, JITTER)
# A wide network's particles differ more in stiffness, and the stiffest would stick without short
# steps now and then.
_DIAGONAL = _Habits((2, 16), 0.1, 1.2, 8.0, 0.5)
# Up to the first dimension a dense metric costs little, and beyond the second too much memory.
ALWAYS_DENSE, _NEVER_DENSE = 200, 2000
_LEAST_GAIN = 2  # from a dense metric, since its pilot has four times the particles
# Most weights of a wide layer are left to their prior, and its precision moves faster if they are
# rescaled with it. Fully non-centred, at 1, particles with large weights stick.
_WIDE_CENTRING = 0.75
_SHORTEST = 2.5  # a whitened length that crosses a standard normal
_FEWEST_MOVES = 16  # to tune them, however weak the likelihood
_FIRST_STEP = 0.3  # in whitened units: accepted under most priors, and soon tuned
_LEAST_RISE = 1e-6  # of beta, so that the run ends even if one particle takes all the weight
# The autocorrelation time is summed over a window that fades by this factor a move, and so reaches
# back some 30 moves.
_FADE = 0.97
# A time above this is the start of a longer one, which the pilot is too brief to see.
_LONG_AUTOCORRELATION = 4
# A time above this is that of particles held in separate modes, which finer stages do not free.
_FROZEN_AUTOCORRELATION = 16
# The pilot also misses the slow modes of a rough target, which make the time up to so much longer.
_MOST_HIDDEN = 3
# A dense metric is large, so the plan keeps one for every D / this many stages.
_DIMENSIONS_PER_STAGE = 400


def for_tempering(target: Target) -> Target:
    """The target in the coordinates that serve best between its prior and its posterior."""
    is_wide = target.dimension > ALWAYS_DENSE
    return dataclasses.replace(target, centring=_WIDE_CENTRING) if is_wide else target


def piloted(
    target: Target, draw: Draw, num_leapfrog: int | None, num_draws: int
) -> Rounds[tuple[Knot, ...]]:
    """A pilot's stages. In many dimensions its metric is diagonal, unless a dense one would pay."""
    is_dense = target.dimension <= ALWAYS_DENSE
    (state,) = yield Pilot(target, draw, num_leapfrog, num_draws, is_dense)
    if _dense_would_pay(target, state.metric):
        (state,) = yield Pilot(target, draw, num_leapfrog, num_draws, is_dense=True)
    return state.knots


class _State(NamedTuple):
    points: Points
    log_weights: np.ndarray  # by island
    history: np.ndarray  # each particle's earlier log-likelihoods, standardised and fading
    metric: Metric
    step_size: float
    seed: int
    knots: tuple[Knot, ...] = ()
    num_moves: int = 0


class Pilot(Round[_State]):
    """Its state ends with `knots`. Up to `num_draws` of the prior are searched for a start."""

    num_replicates, span = 1, 0.1

    def __init__(
        self, target: Target, draw: Draw, num_leapfrog: int | None, num_draws: int, is_dense: bool
    ) -> None:
        self.target, self.num_leapfrog, self.num_draws = target, num_leapfrog, num_draws
        self.is_dense, self.habits = is_dense, _DENSE if is_dense else _DIAGONAL
        self.draw, self.islands = draw, self.habits.islands

    def start(self, replicate: int, key: jax.Array) -> _State:
        rng, count = np.random.default_rng(seed := host_seed(key)), math.prod(self.islands)
        points, num_nans = self.draw(rng, count)
        if np.isneginf(points.log_likelihood).any():
            points, num_nans = self.draw(rng, max(count, self.num_draws))
        found = np.flatnonzero(np.isfinite(points.log_likelihood))
        if not len(found):
            raise population.nothing_found(len(points.position), num_nans)
        drawn = points.position
        return _State(
            points=take(points, np.resize(found, count)),
            log_weights=np.tile(equal_log_weights(self.islands[1]), (self.islands[0], 1)),
            history=np.zeros(count),
            metric=Dense.first(drawn)
            if self.is_dense
            else Diagonal.first(drawn, self.target.site_sizes),
            step_size=_FIRST_STEP,
            seed=seed,
        )

    def advance(self, state: _State) -> _State:
        rng = np.random.default_rng([state.seed, state.num_moves + 1])
        last = state.knots[-1] if state.knots else None
        old_beta, before = (last.beta, last.autocorrelation_time) if last else (0.0, 1.0)
        scores = self._standardised(state)
        weights = np.exp(state.log_weights).ravel() / self.islands[0]
        latest = 1 + 2 * weights @ (state.history * scores)
        time = max(1.0, before + self.habits.smoothing * (latest - before))
        log_likelihood = state.points.log_likelihood.astype(np.float64)
        rise = increment(log_likelihood, weights, _spread(time, state.metric), old_beta or 1.0)
        beta = min(1.0, old_beta + max(rise, _LEAST_RISE * old_beta))

        log_weights = np.empty(self.islands)
        rows = np.arange(weights.size).reshape(self.islands)
        for island, own in enumerate(rows):
            log_ratios = (beta - old_beta) * log_likelihood[own]
            log_weights[island], _ = reweighted(state.log_weights[island], log_ratios)
            if are_uneven(shares := np.exp(log_weights[island])):
                rows[island] = own[population.resample(shares, len(own), rng)]
                log_weights[island] = equal_log_weights(len(own))
        points, history = take((state.points, _FADE * (state.history + scores)), rows.ravel())

        length = float(np.clip(self.habits.length_per_move * time, _SHORTEST, self.habits.longest))
        dimension = self.target.dimension
        num_steps = self.num_leapfrog or isokinetic.steps_for(length, state.step_size, dimension)
        tuning = Tuning(state.metric.whitener, state.step_size, num_steps, self.habits.jitter)
        moved = isokinetic.move(self.target, rng, points, beta, tuning)
        num_held_out = self.islands[1] if self.is_dense else 0
        learned = take(moved, slice(num_held_out, None))
        metric = state.metric.updated(learned.gradient[learned.accepted])
        if metric is not state.metric:  # or else the points may be copies that have not moved
            metric = metric.within_spread(learned.points.position)
        judges = moved.accepted[: num_held_out or None]
        period = math.ceil(dimension / _DIMENSIONS_PER_STAGE)
        if self.is_dense and last and state.num_moves % period:
            tuning = tuning._replace(whitener=last.tuning.whitener)
        return _State(
            points=moved.points,
            log_weights=log_weights,
            history=history,
            metric=metric,
            step_size=for_isokinetic(tuning, judges),
            seed=state.seed,
            knots=(*(knot for knot in state.knots if knot.beta < 1), Knot(beta, tuning, time)),
            num_moves=state.num_moves + 1,
        )

    def _standardised(self, state: _State) -> np.ndarray:
        """The particles' log-likelihoods, with a weighted mean of 0 and variance of 1."""
        log_likelihood = state.points.log_likelihood.astype(np.float64).reshape(self.islands)
        weights = np.exp(state.log_weights)
        means = np.sum(weights * log_likelihood, axis=1, keepdims=True)
        # In many dimensions, the islands that shape a dense metric sit well above the one that does
        # not, which would pass for autocorrelation.
        is_apart = self.is_dense and self.target.dimension > ALWAYS_DENSE
        centred = log_likelihood - (means if is_apart else means.mean())
        return centred.ravel() / (math.sqrt(np.sum(weights * centred**2) / len(means)) or 1.0)

    def progress(self, state: _State) -> float:
        if not state.knots:
            return 0.0
        if _dense_would_pay(self.target, state.metric):
            return 1.0
        # Once the likelihood dominates, each stage raises beta by a steady factor.
        informed = min(self.target.dimension, self.target.y.size)
        to_come = -math.log(state.knots[-1].beta) * math.sqrt(0.5 * informed / SPREAD)
        return state.num_moves / max(state.num_moves + to_come, _FEWEST_MOVES)


def _spread(autocorrelation_time: float, metric: Metric) -> float:
    """The variance that the next stage may add to a log weight: less where the moves mix slowly."""
    time = min(autocorrelation_time, _FROZEN_AUTOCORRELATION)
    hidden = min(metric.roughness, _MOST_HIDDEN) if isinstance(metric, Diagonal) else 1.0
    return SPREAD / (hidden * time * max(1.0, time / _LONG_AUTOCORRELATION) ** 0.5)


def _dense_would_pay(target: Target, metric: Metric) -> bool:
    """Whether it would lengthen the step by more than its products add to a gradient's cost."""
    if not isinstance(metric, Diagonal) or target.dimension > _NEVER_DENSE:
        return False
    return metric.shared**0.5 > _LEAST_GAIN * (1 + target.dimension / len(target.x))


def increment(
    log_likelihood: np.ndarray, weights: np.ndarray, spread: float, guess: float
) -> float:
    """The rise of beta whose conditional effective sample size is exp(-spread).

    It is bracketed by doubling and halving, since the first can be 1e-20.
    """
    below_peak = log_likelihood - log_likelihood.max()

    def fits(increment: float) -> bool:
        ratios = np.exp(increment * below_peak)
        return (weights @ ratios) ** 2 >= math.exp(-spread) * (weights @ ratios**2)

    while guess < 1 and fits(2 * guess):
        guess *= 2
    while not fits(guess):
        guess /= 2
    for factor in (2**0.5, 2**0.25, 2**0.125):
        guess *= factor if fits(guess * factor) else 1
    return guess
