"""A quick tempered run that plans the real ones: their stages, metrics and step sizes.

A run that adapts to its own particles is biased, by 0.6 nats upward for 64 particles that shape
their metric on a linear regression with 17 parameters. One that follows a fixed plan gives an
unbiased estimate of Z, however poor the plan.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Round, host_seed
from bnnz._backends.kernels import isokinetic, population
from bnnz._backends.kernels.isokinetic import Tuning
from bnnz._backends.kernels.metric import initial_whitener, updated_whitener, within_spread
from bnnz._backends.kernels.population import Points
from bnnz._compile.blocks import take
from bnnz._target.target import Target

# Islands are resampled apart, so that the metric does not come to fit a single mode. The first
# is left out of the metric and sets the step size, as a stranger to it like the real particles.
_ISLANDS, _SIZE = 4, 32
_SPREAD = 0.14  # the variance that a stage adds to a particle's log weight
_FEWEST_MOVES = 16  # to tune them, however weak the likelihood
_FIRST_STEP = 0.3  # in whitened units: accepted under most priors, and soon tuned
_RESAMPLE_BELOW = 0.5  # of an island's size, in effective particles
_LEAST_RISE = 1e-6  # of beta, so that the run ends even if one particle takes all the weight
# The autocorrelation time is summed over a window that fades by this factor a move, and so reaches
# back some 30 moves. One move's estimate is noisy, and enters with the weight `_SMOOTHING`.
_FADE, _SMOOTHING = 0.97, 0.2
# A time above this is the start of a longer one, which the pilot is too brief to see.
_LONG_AUTOCORRELATION = 4
# A trajectory's whitened length grows with the autocorrelation time: from one that crosses a
# standard normal, to one beyond which more stages serve better.
_LENGTH_PER_MOVE, _LENGTHS = 2, (2.5, 16.0)
# Above this dimension the islands that shape the metric sit well above the one that does not, which
# would pass for autocorrelation. So each is centred on its own mean.
_CENTRE_APART = 200
_DIMENSIONS_PER_STAGE = 400  # a metric is large, so one is kept for every D / this many stages


class Knot(NamedTuple):
    """One of the pilot's stages.

    `beta` is the inverse temperature of the likelihood, and `autocorrelation_time` the number of
    moves that it takes there to make an independent log-likelihood.
    """

    beta: float
    tuning: Tuning
    autocorrelation_time: float


class Plan:
    """The pilot's stages, divided so that each keeps `target_ess` of the effective sample size."""

    def __init__(self, knots: tuple[Knot, ...], target_ess: float) -> None:
        self.knots = knots
        count = math.ceil(len(knots) * math.sqrt(_SPREAD / -math.log(target_ess)))
        self._places = np.arange(count + 1) * len(knots) / count
        ends = [0.0, *(knot.beta for knot in knots)]
        self.betas = np.interp(self._places, np.arange(len(ends)), ends)
        self.num_stages = count

    def knot(self, stage: int) -> Knot:
        """The knot for the move at `betas[stage]`. After the last stage it is the last."""
        return self.knots[max(0, math.ceil(self._places[min(stage, self.num_stages)]) - 1)]


class _State(NamedTuple):
    points: Points
    weights: np.ndarray  # by island
    history: np.ndarray  # each particle's earlier log-likelihoods, standardised and fading
    whitener: np.ndarray
    step_size: float
    seed: int
    knots: tuple[Knot, ...] = ()
    num_moves: int = 0


class Pilot(Round[_State]):
    """Its state ends with `knots`. Up to `num_draws` of the prior are searched for a start."""

    num_replicates, span = 1, 0.1

    def __init__(self, target: Target, num_leapfrog: int | None, num_draws: int) -> None:
        self.target, self.num_leapfrog, self.num_draws = target, num_leapfrog, num_draws

    def start(self, replicate: int, key: jax.Array) -> _State:
        rng, count = np.random.default_rng(seed := host_seed(key)), _ISLANDS * _SIZE
        points, num_nans = population.draw_prior(self.target, rng, count)
        if np.isneginf(points.log_likelihood).any():
            points, num_nans = population.draw_prior(self.target, rng, max(count, self.num_draws))
        found = np.flatnonzero(np.isfinite(points.log_likelihood))
        if not len(found):
            raise population.nothing_found(len(points.position), num_nans)
        return _State(
            points=take(points, np.resize(found, count)),
            weights=np.full((_ISLANDS, _SIZE), 1 / _SIZE),
            history=np.zeros(count),
            whitener=initial_whitener(points.position),
            step_size=_FIRST_STEP,
            seed=seed,
        )

    def advance(self, state: _State) -> _State:
        rng = np.random.default_rng([state.seed, state.num_moves + 1])
        last = state.knots[-1] if state.knots else Knot(0.0, Tuning(state.whitener, 0, 0), 1.0)
        log_likelihood = state.points.log_likelihood.astype(np.float64)
        flat = state.weights.ravel() / _ISLANDS
        centred = log_likelihood - flat @ log_likelihood
        if self.target.dimension > _CENTRE_APART:
            means = np.sum(state.weights * log_likelihood.reshape(_ISLANDS, _SIZE), axis=1)
            centred = log_likelihood - np.repeat(means, _SIZE)
        scores = centred / (math.sqrt(flat @ centred**2) or 1.0)
        latest, before = 1 + 2 * flat @ (state.history * scores), last.autocorrelation_time
        time = max(1.0, before + _SMOOTHING * (latest - before))
        spread = _SPREAD / (time * max(1.0, time / _LONG_AUTOCORRELATION) ** 0.5)
        rise = _increment(log_likelihood, flat, spread, last.beta or 1.0)
        beta = min(1.0, last.beta + max(rise, _LEAST_RISE * last.beta))

        by_island = log_likelihood.reshape(_ISLANDS, _SIZE)
        weights = state.weights * np.exp(
            (beta - last.beta) * (by_island - by_island.max(1)[:, None])
        )
        weights /= weights.sum(axis=1, keepdims=True)
        rows = np.arange(flat.size).reshape(weights.shape)
        for island in np.flatnonzero(
            (np.sum(weights**2, axis=1) > 1 / (_RESAMPLE_BELOW * _SIZE)) | (weights.min(1) == 0)
        ):
            rows[island] = rows[island][population.resample(weights[island], _SIZE, rng)]
            weights[island] = 1 / _SIZE
        points, history = take((state.points, _FADE * (state.history + scores)), rows.ravel())

        length, dimension = (
            float(np.clip(_LENGTH_PER_MOVE * time, *_LENGTHS)),
            self.target.dimension,
        )
        num_steps = self.num_leapfrog or isokinetic.steps_for(length, state.step_size, dimension)
        tuning = Tuning(state.whitener, state.step_size, num_steps)
        moved = isokinetic.move(self.target, rng, points, beta, tuning)
        if state.num_moves % math.ceil(dimension / _DIMENSIONS_PER_STAGE):
            tuning = tuning._replace(whitener=last.tuning.whitener)
        whitener = updated_whitener(state.whitener, moved.force[_SIZE:][moved.accepted[_SIZE:]])
        return _State(
            points=moved.points,
            weights=weights,
            history=history,
            whitener=within_spread(whitener, moved.points.position[_SIZE:]),
            step_size=isokinetic.next_step_size(tuning, moved.accepted[:_SIZE]),
            seed=state.seed,
            knots=(*(knot for knot in state.knots if knot.beta < 1), Knot(beta, tuning, time)),
            num_moves=state.num_moves + 1,
        )

    def progress(self, state: _State) -> float:
        if not state.knots:
            return 0.0
        # Once the likelihood dominates, each stage raises beta by a steady factor.
        to_come = -math.log(state.knots[-1].beta) * math.sqrt(0.5 * self.target.dimension / _SPREAD)
        return state.num_moves / max(state.num_moves + to_come, _FEWEST_MOVES)


def _increment(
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
