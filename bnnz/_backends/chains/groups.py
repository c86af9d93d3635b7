"""Run microcanonical chains, which advance in vectorised groups."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from bnnz._adaptation.curvature import Curvature
from bnnz._adaptation.scales import ScaleTuning, fluctuation
from bnnz._adaptation.step_size import Goal, adapted
from bnnz._backends.base import OneRound, host_seed
from bnnz._backends.chains import checks
from bnnz._backends.chains.chunks import gradients_per_call
from bnnz._compile.blocks import take
from bnnz._diagnostics import thermometers
from bnnz._diagnostics.report import Check
from bnnz._kernels import hyperparameters, microcanonical, population
from bnnz._kernels.isokinetic import random_velocity
from bnnz._kernels.microcanonical import Geometry, Moved, Moves
from bnnz._target import origin
from bnnz._target.target import Target

_FIRST_STEP = 1e-3
_LEAST_WEIGHT = 0.02  # of the latest gradient in the running means, which so span 50 trajectories
_LEARNING_RATE = 0.01  # Adam's
# With unstandardised data, Adam can end far from any good fit, where the dynamics would be very
# slow. So Adam is restarted while the gradient, or the gain of its last run, exceeds `_FAR` per
# row.
_FAR, _MOST_DESCENTS = 1000, 20
# The largest mean gradient, in posterior sds. A weight that merely lies in its prior's tail stays
# below it.
_MOST_PULL = 10
_POWERS = np.array([1, 2, 2])[:, None, None]


class Group(NamedTuple):
    """Arrays have the group's chains on their leading axis.

    Attributes:
        geometry: What the warm-up learned, for the metric and the configurational temperature.
        draws: Each draw's positions, and its tensors' configurational temperatures.
        readings: For each trajectory after the warm-up, its `Reading`.
        sums: The sums over those trajectories of the gradient, its square and the prior's
            precision.
        scale_gradient: The hyperparameters' gradients at the start of their last moves.
    """

    position: np.ndarray
    velocity: np.ndarray
    curvature: Curvature
    step_size: np.ndarray
    tuning: ScaleTuning
    geometry: Geometry
    gradient: np.ndarray
    seed: int
    iteration: int = 0
    draws: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    readings: tuple[np.ndarray, ...] = ()
    sums: Any = 0.0
    scale_gradient: Any = 0.0


class Reading(NamedTuple):
    """The result of one trajectory. `figure` is the statistic that tunes the step size."""

    is_kept: Any
    is_divergent: Any
    met_nan: Any
    figure: Any


class ChainGroups(OneRound[Group]):
    """A warm-up that tunes each chain's step and metric, and then draws with both frozen.

    Args:
        warmup, sampling: The number of steps in each trajectory of that phase.
        thinning: The number of trajectories from one draw to the next.
    """

    def __init__(
        self,
        target: Target,
        num_chains: int,
        warmup: Sequence[int],
        sampling: Sequence[int],
        thinning: int,
        num_optimizer_steps: int,
    ) -> None:
        self.with_start, self.num_optimizer_steps = target.centred(), num_optimizer_steps
        # A start would cause a recompilation.
        self.target = dataclasses.replace(self.with_start, start=None)
        self.is_hyperparameter = hyperparameters.mask(target, hyperparameters.find(target))
        steps = hyperparameters.NUM_CENTRED_STEPS, hyperparameters.NUM_NON_CENTRED_STEPS
        self.hyperparameter_steps = steps if self.is_hyperparameter.any() else ()
        self.size = population.group_size(target, num_chains)
        self.num_replicates, self.thinning = num_chains // self.size, thinning
        self.lengths, self.num_warmup = np.array([*warmup, *sampling], int), len(warmup)
        self.num_gradients = self.lengths + 1 + sum(n + 1 for n in self.hyperparameter_steps)
        self.work = np.cumsum([0, *self.num_gradients])
        self.per_call = min(gradients_per_call(target, len(target.x)) // self.size, 1024)

    @abc.abstractmethod
    def persistence(self, num_steps: int) -> float:
        """The fraction of the velocity that is kept from one trajectory to the next."""

    @abc.abstractmethod
    def judge(self, moved: Moved, rng: np.random.Generator) -> Reading:
        """Decide which chains keep their trajectories."""

    @abc.abstractmethod
    def goal(self, reading: Reading) -> Goal:
        """What the warm-up tunes each chain's step for."""

    def step_factor(self, rng: np.random.Generator) -> Any:
        """A random factor on each chain's step."""
        return 1.0

    def frozen_step(self, step_size: np.ndarray, reading: Reading) -> np.ndarray:
        """Each chain's step after a trajectory that follows the warm-up."""
        return step_size

    def target_at(self, iteration: int) -> Target:
        """The target of an iteration of the warm-up."""
        return self.target

    def start(self, replicate: int, key: jax.Array) -> Group:
        position = np.array(
            [
                origin.first_position(
                    self.with_start.for_chain(replicate * self.size + number),
                    jax.random.fold_in(key, number),
                    self._is_usable,
                )
                for number in range(self.size)
            ]
        )
        for _ in range(_MOST_DESCENTS if self.num_optimizer_steps else 0):
            moved = self._optimise(position, self.num_optimizer_steps)
            position = population.select(np.isfinite(moved.energy_error), moved.end, position)
            slope = np.abs(moved.gradient[:, ~self.is_hyperparameter]).max()
            far = _FAR * len(self.target.x) / self.target.dynamics_temperature
            if not (slope > far or np.max(-moved.energy_error) > far):
                break
        zeros = np.zeros_like(position)
        return Group(
            position=position,
            velocity=zeros,
            curvature=Curvature(zeros),
            step_size=np.full(self.size, _FIRST_STEP),
            tuning=ScaleTuning.first(
                self.is_hyperparameter.sum(), (len(self.hyperparameter_steps), self.size)
            ),
            geometry=microcanonical.geometry_at(self.target, position, zeros),
            gradient=zeros,
            seed=host_seed(key),
        )

    def advance(self, state: Group) -> Group:
        stop = min(self.work[state.iteration] + max(1, self.per_call), self.work[-1])
        rng = np.random.default_rng([state.seed, state.iteration])
        with np.errstate(all="ignore"):
            while self.work[state.iteration] < stop:
                state = self._iterate(state, rng)
        return state

    def progress(self, state: Group) -> float:
        return float(self.work[state.iteration] / self.work[-1])

    def gather(self, states: Sequence[Group]) -> tuple[np.ndarray, pd.DataFrame, Reading]:
        """Collect the draws, their temperatures and the trajectories' readings, chain by chain."""
        positions, temperatures = (
            np.concatenate([np.stack([draw[i] for draw in s.draws], axis=1) for s in states])
            for i in range(2)
        )
        table = thermometers.tabulate(
            checks.tensor_sizes(self.target),
            np.full(positions.shape[1], self.target.dynamics_temperature),
            np.full(positions.shape[1], True),
            np.full(temperatures.shape, np.nan),
            temperatures,
        )
        readings = np.concatenate([np.stack(s.readings, axis=2) for s in states], axis=1)
        return positions, table, Reading(*readings)

    def check_balance(self, states: Sequence[Group]) -> Check:
        """Check that each coordinate's gradient has mean zero along each chain, as it should."""
        sums = np.concatenate([state.sums for state in states], axis=1)
        mean, square, precision = sums / len(states[0].readings)
        pulls = np.nan_to_num(abs(mean) / np.sqrt(np.maximum(square - mean**2, 0) + precision))
        place, worst = int(pulls.max(axis=0).argmax()), float(pulls.max())
        site = next(latent for latent in self.target.program.latents if place < latent.stop)
        return Check(
            "balance",
            worst <= _MOST_PULL,
            worst,
            "The mean gradient along a chain should be near zero. The largest, at site "
            f"{site.name!r}, is {worst:.2g} times its typical fluctuation.",
            "A chain has not reached the posterior. Raise num_warmup, or pass initial values to "
            "fit as start. If x and y are not on a scale near 1, try standardize=True first.",
        )

    def figures(self, states: Sequence[Group], readings: Reading) -> dict[str, Any]:
        """Return the diagnostics that all microcanonical runs report."""
        return {
            "num_divergences": int(readings.is_divergent.sum()),
            "num_nans": int(readings.met_nan.sum()),
            "step_size": np.concatenate([state.step_size for state in states]),
            "num_gradients": len(readings.figure)
            * int(self.num_gradients[self.num_warmup :].sum()),
        }

    def _still(self, position: np.ndarray) -> Moves:
        """Return an iteration's moves with zero length, for the caller to fill in."""
        count = len(self.hyperparameter_steps) + 1
        return Moves(
            velocity=np.zeros((count, *position.shape), position.dtype),
            step_sizes=np.zeros((count, *position.shape), position.dtype),
            threshold=np.zeros((count, self.size), position.dtype),
            num_steps=np.zeros(count, np.int32),
            is_non_centred=np.zeros(count, bool),
            is_in_metric=np.zeros(count, bool),
            is_adam=np.zeros(count, bool),
        )

    def _optimise(self, position: np.ndarray, num_steps: int) -> Moved:
        """Run Adam on the weights. Hyperparameters stay fixed: their mode is in a funnel's neck."""
        moves = self._still(position)
        moves.step_sizes[-1] = _LEARNING_RATE * ~self.is_hyperparameter
        moves.num_steps[-1], moves.is_adam[-1] = num_steps, True
        unused = Geometry(position, position, position)
        moved = microcanonical.iterate(self.target, position, unused, moves)
        return take(jax.device_get(moved), -1)

    def _is_usable(self, position: jax.Array) -> bool:
        moved = self._optimise(np.tile(np.asarray(position), (self.size, 1)), 0)
        return bool(np.isfinite(moved.energy_error).all())

    def _moves(self, state: Group, rng: np.random.Generator) -> Moves:
        """The hyperparameters' centred and non-centred moves, if any, and then the main one."""
        moves, length = self._still(state.position), int(self.lengths[state.iteration])
        moves.num_steps[:] = *self.hyperparameter_steps, length
        moves.is_non_centred[1:-1] = moves.is_in_metric[-1] = True

        # A hyperparameter's non-centred curvature changes with it, so its step varies at random.
        noise = rng.standard_normal((*state.tuning.step_size.shape, 1))
        jitter = np.exp(population.JITTER * noise)
        moves.step_sizes[:-1, :, self.is_hyperparameter] = state.tuning.steps * jitter
        moves.velocity[:-1] = random_velocity(moves.velocity[:-1].shape, state.position.dtype, rng)
        moves.threshold[:-1] = rng.standard_exponential(state.tuning.step_size.shape)

        persistence = self.persistence(length) if state.iteration else 0.0
        moves.velocity[-1] = microcanonical.refreshed(state.velocity, persistence, rng)
        step_size = state.step_size * self.step_factor(rng)
        moves.step_sizes[-1] = step_size[:, None] * ~self.is_hyperparameter
        return moves

    def _iterate(self, state: Group, rng: np.random.Generator) -> Group:
        number, moves = state.iteration, self._moves(state, rng)
        is_warming = number < self.num_warmup
        target = self.target_at(number) if is_warming else self.target
        every = microcanonical.iterate(target, state.position, state.geometry, moves)
        every = Moved(*map(np.asarray, every))
        moved = Moved(*(part[-1] for part in every))
        reading = self.judge(moved, rng)
        position, velocity, gradient = population.select(
            reading.is_kept,
            (moved.end, moved.velocity, moved.gradient),
            (moved.start, -moves.velocity[-1], moved.first_gradient),
        )
        state = state._replace(
            position=position, velocity=velocity, gradient=gradient, iteration=number + 1
        )
        if is_warming:
            return self._retuned(state, reading, every)
        state = state._replace(
            sums=state.sums + np.array([gradient, gradient, 1 / moved.scale], float) ** _POWERS,
            step_size=self.frozen_step(state.step_size, reading),
            readings=(*state.readings, np.array(reading, np.float32)),
        )
        if (state.iteration - self.num_warmup) % self.thinning:
            return state
        return state._replace(draws=(*state.draws, (position, self._temperatures(state))))

    def _retuned(self, state: Group, reading: Reading, every: Moved) -> Group:
        weight = max(_LEAST_WEIGHT, 2 / (state.iteration + 1))
        gain = min(1.0, 10 * weight) * math.sqrt(
            min(1.0, 4 - 3.9 * state.iteration / self.num_warmup)
        )
        curvature = state.curvature.adding(state.gradient, weight)
        scale_gradient = every.first_gradient[:-1, :, self.is_hyperparameter]
        feedback = hyperparameters.Feedback(
            np.exp(-np.maximum(every.energy_error[:-1], 0)),
            fluctuation(scale_gradient, state.scale_gradient),
        )
        return state._replace(
            curvature=curvature,
            scale_gradient=scale_gradient,
            step_size=adapted(state.step_size, self.goal(reading)._replace(gain=gain)),
            tuning=state.tuning.updated(feedback, weight),
            geometry=microcanonical.geometry_at(self.target, state.position, curvature.mean),
        )

    def _temperatures(self, state: Group) -> np.ndarray:
        terms = (
            -self.target.dynamics_temperature
            * (state.position - state.geometry.centre)
            * state.gradient
        )
        sites = self.target.program.latents
        return np.stack([terms[:, site.start : site.stop].mean(axis=1) for site in sites], axis=1)
