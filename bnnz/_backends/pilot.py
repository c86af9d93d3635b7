"""A quick tempered run that plans the real ones: their powers, metrics and step sizes.

A run that adapts to its own particles is biased, by 0.6 nats upward for 64 particles that shape
their metric on a linear regression with 17 parameters. One that follows a fixed plan gives an
unbiased estimate of Z, however poor the plan.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from bnnz._backends import population
from bnnz._backends.base import Round, host_seed
from bnnz._backends.moves import isokinetic
from bnnz._backends.moves.isokinetic import Tuning
from bnnz._backends.moves.metric import initial_whitener, updated_whitener
from bnnz._backends.population import Points
from bnnz._target.target import Target

# Islands are resampled apart, so that the metric does not come to fit a single mode. The first
# is left out of the metric and sets the step size, as a stranger to it like the real particles.
_ISLANDS, _SIZE = 4, 32
_SPREAD = 0.14  # the variance that a stage adds to a particle's log weight
_FEWEST_MOVES = 16  # to tune them, however weak the likelihood
_FADE = 0.97
_LENGTHS = (2.5, 16.0)


class Knot(NamedTuple):
    """One of the pilot's stages.

    `memory` is the number of moves that it takes there to make an independent log-likelihood.
    """

    power: float
    tuning: Tuning
    memory: float


class Plan:
    """The pilot's stages, divided so that each keeps `target_ess` of the effective sample size."""

    def __init__(self, knots: tuple[Knot, ...], target_ess: float) -> None:
        self.knots = knots
        count = math.ceil(len(knots) * math.sqrt(_SPREAD / -math.log(target_ess)))
        self._places = np.arange(count + 1) * len(knots) / count
        ends = [0.0, *(knot.power for knot in knots)]
        self.powers = np.interp(self._places, np.arange(len(ends)), ends)
        self.num_stages = count

    def knot(self, stage: int) -> Knot:
        """The knot for the move at `powers[stage]`. After the last stage it is the last."""
        return self.knots[max(0, math.ceil(self._places[min(stage, self.num_stages)]) - 1)]


class _State(NamedTuple):
    points: Points
    weights: np.ndarray  # by island
    trail: np.ndarray  # each particle's earlier log-likelihoods, standardised and fading
    whitener: np.ndarray
    step_size: float
    seed: int
    knots: tuple[Knot, ...] = ()
    num_moves: int = 0


class Pilot(Round[_State]):
    """Its one lane ends with `knots`. Up to `num_draws` of the prior are searched for a start."""

    num_lanes, span = 1, 0.1

    def __init__(self, target: Target, num_leapfrog: int | None, num_draws: int) -> None:
        self.target, self.num_leapfrog, self.num_draws = target, num_leapfrog, num_draws

    def start(self, lane: int, key: jax.Array) -> _State:
        rng, count = np.random.default_rng(seed := host_seed(key)), _ISLANDS * _SIZE
        points, num_nans = population.draw_prior(self.target, rng, count)
        if np.isneginf(points.log_likelihood).any():
            points, num_nans = population.draw_prior(self.target, rng, max(count, self.num_draws))
        found = np.flatnonzero(np.isfinite(points.log_likelihood))
        if not len(found):
            raise population.nothing_found(len(points.position), num_nans)
        return _State(
            points=population.take(points, np.resize(found, count)),
            weights=np.full((_ISLANDS, _SIZE), 1 / _SIZE),
            trail=np.zeros(count),
            whitener=initial_whitener(points.position),
            step_size=0.3,
            seed=seed,
        )

    def advance(self, state: _State) -> _State:
        rng = np.random.default_rng([state.seed, state.num_moves + 1])
        last = state.knots[-1] if state.knots else Knot(0.0, Tuning(state.whitener, 0, 0), 1.0)
        log_likelihood = state.points.log_likelihood.astype(np.float64)
        flat = state.weights.ravel() / _ISLANDS
        centred = log_likelihood - flat @ log_likelihood
        if self.target.dimension > 200:
            # Here the islands that shape the metric sit well above the one that does not, which
            # would pass for a long memory.
            means = np.sum(state.weights * log_likelihood.reshape(_ISLANDS, _SIZE), axis=1)
            centred = log_likelihood - np.repeat(means, _SIZE)
        scores = centred / (math.sqrt(flat @ centred**2) or 1.0)
        memory = max(1.0, last.memory + 0.2 * (1 + 2 * flat @ (state.trail * scores) - last.memory))
        # A long memory is the start of a longer one, which the pilot is too brief to see.
        spread = _SPREAD / (memory * max(1.0, memory / 4) ** 0.5)
        rise = _increment(log_likelihood, flat, spread, last.power or 1.0)
        power = min(1.0, last.power + max(rise, 1e-6 * last.power))

        by_island = log_likelihood.reshape(_ISLANDS, _SIZE)
        weights = state.weights * np.exp(
            (power - last.power) * (by_island - by_island.max(1)[:, None])
        )
        weights /= weights.sum(axis=1, keepdims=True)
        rows = np.arange(flat.size).reshape(weights.shape)
        for island in np.flatnonzero(
            (np.sum(weights**2, axis=1) > 2 / _SIZE) | (weights.min(1) == 0)
        ):
            rows[island] = rows[island][population.resample(weights[island], _SIZE, rng)]
            weights[island] = 1 / _SIZE
        points, trail = population.take(
            (state.points, _FADE * (state.trail + scores)), rows.ravel()
        )

        length, dimension = float(np.clip(2 * memory, *_LENGTHS)), self.target.dimension
        num_steps = self.num_leapfrog or isokinetic.steps_for(length, state.step_size, dimension)
        tuning = Tuning(state.whitener, state.step_size, num_steps)
        moved = isokinetic.move(self.target, rng, points, power, tuning)
        if state.num_moves % math.ceil(dimension / 400):  # too large to keep from every stage
            tuning = tuning._replace(whitener=last.tuning.whitener)
        return _State(
            points=moved.points,
            weights=weights,
            trail=trail,
            whitener=updated_whitener(state.whitener, moved.force[_SIZE:][moved.accepted[_SIZE:]]),
            step_size=isokinetic.next_step_size(tuning, moved.accepted[:_SIZE]),
            seed=state.seed,
            knots=(*(knot for knot in state.knots if knot.power < 1), Knot(power, tuning, memory)),
            num_moves=state.num_moves + 1,
        )

    def progress(self, state: _State) -> float:
        if not state.knots:
            return 0.0
        # Once the likelihood dominates, each stage raises the power by a steady factor.
        to_come = -math.log(state.knots[-1].power) * math.sqrt(
            0.5 * self.target.dimension / _SPREAD
        )
        return state.num_moves / max(state.num_moves + to_come, _FEWEST_MOVES)


def _increment(
    log_likelihood: np.ndarray, weights: np.ndarray, spread: float, guess: float
) -> float:
    """The rise of the power whose conditional effective sample size is exp(-spread).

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
