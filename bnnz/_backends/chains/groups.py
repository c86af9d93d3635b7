"""The course of microcanonical chains, which move in vectorised groups."""

import abc
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from bnnz._backends.base import OneRound, host_seed
from bnnz._backends.chains import checks
from bnnz._backends.chains.chunks import gradients_per_call
from bnnz._backends.kernels import hyperparameters, microcanonical, population
from bnnz._backends.kernels.curvature import Curvature
from bnnz._compile.cache import jit_small
from bnnz._compile.options import on_accelerator
from bnnz._diagnostics import thermometers
from bnnz._diagnostics.report import Check
from bnnz._target import origin
from bnnz._target.target import Target

_GROUP_WORK = 2**20  # weights times rows: beyond this, chains gain nothing from sharing operations
_FIRST_STEP = 1e-3
_LEAST_WEIGHT = 0.02  # of the latest gradient in the running means, which so span 50 trajectories
_LEARNING_RATE = 0.01  # Adam's
# With data in raw units, Adam ends far from any fit, where the dynamics would crawl. So it starts
# again while the gradient is this large for each row.
_FAR, _MOST_DESCENTS = 1000, 20
_MOST_PULL = 10  # sds from the posterior: a weight that only rests in its prior's tail has less
_POWERS = np.array([1, 2, 2])[:, None, None]


class Group(NamedTuple):
    """Arrays have the group's chains on their leading axis.

    Attributes:
        centre: Where the warm-up ended, for the metric and the configurational thermometer.
        draws: Each draw's positions, and its tensors' configurational temperatures.
        readings: For each trajectory after the warm-up, its `Reading`.
        sums: Over those, of the gradient, its square, and the prior's precision.
    """

    position: np.ndarray
    velocity: np.ndarray
    curvature: Curvature
    step_size: np.ndarray
    tuning: hyperparameters.Tuning
    centre: np.ndarray
    gradient: np.ndarray
    seed: int
    iteration: int = 0
    draws: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    readings: tuple[np.ndarray, ...] = ()
    sums: Any = 0.0


class Reading(NamedTuple):
    """What a trajectory came to. `figure` is the one that the step size is tuned by."""

    is_kept: Any
    is_divergent: Any
    met_nan: Any
    figure: Any


class ChainGroups(OneRound[Group]):
    """A warm-up that tunes each chain's step and metric, and then draws with both frozen.

    Args:
        warmup, sampling: The steps of each trajectory.
        thinning: The trajectories from one draw to the next.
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
        self.target, self.num_optimizer_steps = target.centred(), num_optimizer_steps
        self.names = hyperparameters.find(target)
        most = _GROUP_WORK // (target.dimension * len(target.x))
        # There are two groups or more where the chains divide, so that they fill two cores.
        most = num_chains if on_accelerator() else max(1, min(most, num_chains // 2))
        self.size = max(n for n in range(1, most + 1) if num_chains % n == 0)
        self.num_replicates, self.thinning = num_chains // self.size, thinning
        self.lengths, self.num_warmup = np.array([*warmup, *sampling], int), len(warmup)
        self.work = np.cumsum([0, *(self.lengths + 1)])
        self.per_call = min(gradients_per_call(target, len(target.x)) // self.size, 1024)

    @abc.abstractmethod
    def persistence(self, num_steps: int) -> float:
        """The share of the velocity that outlasts a trajectory."""

    @abc.abstractmethod
    def judge(self, moved: microcanonical.Trajectory, rng: np.random.Generator) -> Reading:
        """Which chains keep their trajectories."""

    @abc.abstractmethod
    def log_step_change(self, reading: Reading) -> np.ndarray:
        """What would bring each chain's figure to its target."""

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
                origin.first_position(self.target.for_chain(replicate * self.size + number), own)
                for number, own in enumerate(jax.random.split(key, self.size))
            ]
        )
        for _ in range(_MOST_DESCENTS if (count := self.num_optimizer_steps) else 0):
            better, slope = jax.device_get(_optimise(self.target, self.names, position, count))
            position = population.select(np.isfinite(better).all(axis=1), better, position)
            if not slope > _FAR * len(self.target.x) / self.target.dynamics_temperature:
                break
        zeros = np.zeros_like(position)
        size = np.sum(~hyperparameters.others(self.target, self.names))
        tuning = hyperparameters.first_tuning(self.size, size)
        steps = np.full(self.size, _FIRST_STEP)
        return Group(
            position, zeros, Curvature(zeros), steps, tuning, position, zeros, host_seed(key)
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
        """The draws, their thermometers and the trajectories' readings, all chain by chain."""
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
        """Whether each coordinate's gradient averages out along each chain, as it must."""
        sums = np.concatenate([state.sums for state in states], axis=1)
        mean, square, precision = sums / len(states[0].readings)
        pulls = np.nan_to_num(abs(mean) / np.sqrt(np.maximum(square - mean**2, 0) + precision))
        place, worst = int(pulls.max(axis=0).argmax()), float(pulls.max())
        site = next(latent for latent in self.target.program.latents if place < latent.stop)
        return Check(
            "balance",
            worst <= _MOST_PULL,
            worst,
            f"The largest mean gradient, of site {site.name!r}, is {worst:.2g} times its spread.",
            "A chain is stuck short of the posterior. Bring x and y to a scale near 1, as "
            "standardize=True does at no cost, or give first values in start.",
        )

    def figures(self, states: Sequence[Group], readings: Reading) -> dict[str, Any]:
        """The diagnostics that any such run has."""
        extra = 1 + bool(self.names) * hyperparameters.NUM_LIKELIHOODS
        return {
            "num_divergences": int(readings.is_divergent.sum()),
            "num_nans": int(readings.met_nan.sum()),
            "step_size": np.concatenate([state.step_size for state in states]),
            "num_gradients": len(readings.figure)
            * int(np.sum(self.lengths[self.num_warmup :] + extra)),
        }

    def _iterate(self, state: Group, rng: np.random.Generator) -> Group:
        number, dtype = state.iteration, state.position.dtype
        length, is_warming = int(self.lengths[number]), number < self.num_warmup
        persistence = self.persistence(length) if number else 0.0
        velocity = microcanonical.refreshed(state.velocity, persistence, rng)
        drawn = hyperparameters.draw(state.tuning, rng)
        moved = microcanonical.iterate(
            self.target_at(number) if is_warming else self.target,
            self.names,
            state.position,
            velocity,
            state.centre,
            state.curvature.mean,
            (state.step_size * self.step_factor(rng)).astype(dtype),
            length,
            hyperparameters.Draw(*(part.astype(dtype) for part in drawn)),
        )
        moved = jax.tree.map(np.asarray, moved)
        reading = self.judge(moved, rng)
        position, velocity, gradient = population.select(
            reading.is_kept,
            (moved.end, moved.velocity, moved.gradient),
            (moved.start, -velocity, moved.first_gradient),
        )
        state = state._replace(
            position=position, velocity=velocity, gradient=gradient, iteration=number + 1
        )
        if is_warming:
            return self._retuned(state, reading, moved.met)
        state = state._replace(
            sums=state.sums + np.array([gradient, gradient, 1 / moved.scale], float) ** _POWERS,
            step_size=self.frozen_step(state.step_size, reading),
            readings=(*state.readings, np.array(reading, np.float32)),
        )
        if (state.iteration - self.num_warmup) % self.thinning:
            return state
        return state._replace(draws=(*state.draws, (position, self._temperatures(state))))

    def _retuned(self, state: Group, reading: Reading, met: hyperparameters.Met | None) -> Group:
        weight = max(_LEAST_WEIGHT, 2 / (state.iteration + 1))
        gain = min(1.0, 10 * weight) * math.sqrt(
            min(1.0, 4 - 3.9 * state.iteration / self.num_warmup)
        )
        return state._replace(
            curvature=state.curvature.adding(state.gradient, weight),
            step_size=state.step_size * np.exp(gain * self.log_step_change(reading)),
            tuning=hyperparameters.retuned(state.tuning, met, weight) if met else state.tuning,
            centre=state.position,
        )

    def _temperatures(self, state: Group) -> np.ndarray:
        terms = -self.target.dynamics_temperature * (state.position - state.centre) * state.gradient
        sites = self.target.program.latents
        return np.stack([terms[:, site.start : site.stop].mean(axis=1) for site in sites], axis=1)


@jit_small("names")
def _optimise(
    target: Target, names: tuple[str, ...], position: jax.Array, num_steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adam on the weights, and its largest recent gradient.

    The hyperparameters stay, since their mode lies in a funnel's neck.
    """
    adam = optax.adam(_LEARNING_RATE)
    moves = hyperparameters.others(target, names)
    gradients = partial(population.for_each, jax.grad(target.log_density))

    def step(number: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        position, moments = carry
        updates, moments = adam.update(-gradients(position), moments)
        return position + moves * jnp.minimum(1, 2 - 2 * number / num_steps) * updates, moments

    position, moments = jax.lax.fori_loop(0, num_steps, step, (position, adam.init(position)))
    return position, jnp.max(jnp.abs(moves * moments[0].mu))
