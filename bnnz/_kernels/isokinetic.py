"""Isokinetic Hamiltonian Monte Carlo, with an accept step, for a population under one metric."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.cache import jit_small
from bnnz._kernels import dynamics, population
from bnnz._kernels.population import JITTER, Points
from bnnz._target.target import Target

_LEAST_CAP = 40  # on a trajectory's steps: a cliff needs short ones in few dimensions too


class Tuning(NamedTuple):
    """A step moves each whitened coordinate by about `step_size`, whose log has sd `jitter`."""

    whitener: np.ndarray
    step_size: float
    num_steps: int
    jitter: float = JITTER


class Moved(NamedTuple):
    """The end of a batch of moves, with one row of everything for each point.

    Attributes:
        gradient: That of the log density at the end of the trajectory.
        jump_distance: The mean square, in the metric. Independent draws of a Gaussian make it 1.
    """

    points: Points
    accepted: np.ndarray
    gradient: np.ndarray
    jump_distance: np.ndarray
    met_nan: np.ndarray


def random_velocity(
    shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator
) -> np.ndarray:
    """Uniform directions along the last axis, without their spare dimensions."""
    whole = rng.standard_normal((*shape[:-1], shape[-1] + dynamics.SPARE), dtype)
    return whole[..., : shape[-1]] / np.linalg.norm(whole, axis=-1, keepdims=True)


def move(
    target: Target, rng: np.random.Generator, start: Points, beta: float, tuning: Tuning
) -> Moved:
    """One trajectory from each point, leaving prior * likelihood^beta invariant."""
    count, dtype = len(start.position), start.position.dtype
    velocity = random_velocity(start.position.shape, dtype, rng)
    steps = float(tuning.step_size) * np.exp(tuning.jitter * rng.standard_normal((count, 1), dtype))
    end, gradient, error, distance = population.in_blocks(
        lambda rows: _propose(target, *rows, float(beta), tuning.whitener, tuning.num_steps),
        target,
        (start.position, velocity, steps),
    )
    accepted = error < rng.standard_exponential(count)
    met_nan = population.meets_nan(end, start) | (accepted & np.isnan(gradient).any(axis=1))
    points = population.select(accepted, end, start)
    return Moved(points, accepted, gradient, np.where(accepted, distance, 0.0), met_nan)


def stand(target: Target, position: np.ndarray, whitener: np.ndarray) -> tuple[Points, np.ndarray]:
    """The densities and the posterior's gradient at each row, by a move of no steps.

    It shares the compiled code of moves under a whitener of this shape.
    """
    zeros = np.zeros_like(position)
    return population.in_blocks(
        lambda rows: _propose(target, *rows, 1.0, whitener, 0)[:2],
        target,
        (position, zeros, zeros[:, :1]),
    )


def steps_for(length: float, step_size: float, dimension: int) -> int:
    """The steps of a trajectory that moves each whitened coordinate by about `length`."""
    return min(math.ceil(length / step_size), max(round(12 * dimension**0.5) + 4, _LEAST_CAP))


@jit_small()
def _propose(
    target: Target,
    position: jax.Array,
    velocity: jax.Array,
    step_sizes: jax.Array,
    beta: jax.Array,
    whitener: jax.Array,
    num_steps: jax.Array,
) -> tuple[Points, jax.Array, jax.Array, jax.Array]:
    path = dynamics.follow(
        partial(population.differentiate, target, beta=beta),
        dynamics.leapfrog(velocity, step_sizes, num_steps, beta, whitener),
        position,
        num_steps,
    )
    distance = jnp.mean(path.state.shift**2, axis=1) / 2
    return path.end, path.gradient, dynamics.energy_error(path, beta), distance
