"""Isokinetic, or microcanonical, Hamiltonian Monte Carlo on a tempered posterior.

The gradient turns the velocity but cannot change its length (Robnik, Cohn-Gordon and Seljak 2025,
Metropolis adjusted microcanonical Hamiltonian Monte Carlo). One step size then serves a population
whose members meet very different curvatures, as those of a hierarchical network do.

BlackJAX has this dynamics too. Its integrator turns the velocity twice in each step, and needs
the gradient at the start, which changes with every temperature. Here a step is half a drift, one
turn and half a drift, and a move of 128 particles in 36 dimensions took 0.7 of the time.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.kernels import population
from bnnz._backends.kernels.metric import JITTER, times
from bnnz._backends.kernels.population import Points
from bnnz._compile.cache import jit_small
from bnnz._target.target import Target

_MAX_STEP = 1.5  # in whitened units: a longer step would cross a whole standard normal
# The acceptance rates to tune for. At a wall in the likelihood small steps gain acceptance only by
# going nowhere, so less is asked of a trajectory shorter than `_SHORT`.
_ACCEPTANCE, _SHORT_ACCEPTANCE, _SHORT = 0.82, 0.55, 2
# The log step follows the acceptance slowly, since that of 32 points is noisy. A shortfall beyond
# chance means a new wall, and is met at once.
_GAIN, _URGENT_GAIN, _CHANCE = 0.5, 3.0, 0.15
_LEAST_CAP = 40  # on a trajectory's steps: a cliff needs short ones in few dimensions too
# The dynamics needs two dimensions or more, so the velocity has spare ones that feel no force.
SPARE = 2


class Tuning(NamedTuple):
    """A step moves each whitened coordinate by about `step_size`, whose log has sd `jitter`."""

    whitener: np.ndarray
    step_size: float
    num_steps: int
    jitter: float = JITTER


class Moved(NamedTuple):
    """The end of a batch of moves.

    Attributes:
        force: A gradient met on the way, for the metric.
        jump_distance: The mean square, in the metric. Independent draws of a Gaussian make it 1.
    """

    points: Points
    accepted: np.ndarray
    force: np.ndarray
    jump_distance: float
    num_nans: int


def move(
    target: Target, rng: np.random.Generator, start: Points, beta: float, tuning: Tuning
) -> Moved:
    """One trajectory from each point, leaving prior * likelihood^beta invariant."""
    count, dimension = start.position.shape
    velocity = rng.standard_normal((count, dimension + SPARE), start.position.dtype)
    velocity = velocity[:, :dimension] / np.linalg.norm(velocity, axis=1, keepdims=True)
    jitter = np.exp(tuning.jitter * rng.standard_normal((count, 1), velocity.dtype))
    step = jitter * (tuning.step_size * (dimension + SPARE - 1) ** 0.5)
    end, kinetic_change, force, distance = population.in_blocks(
        lambda rows: _integrate(target, *rows, float(beta), tuning.whitener, tuning.num_steps),
        target,
        (start.position, velocity, step),
    )
    with np.errstate(all="ignore"):
        gain = end.log_prior - start.log_prior - kinetic_change
        gain += beta * (end.log_likelihood - start.log_likelihood)
    accepted = (gain > -rng.standard_exponential(count)) & np.isfinite(end.log_likelihood)
    undefined = population.meets_nan(end, start) | (accepted & np.isnan(force).any(axis=1))
    jump_distance = float(distance[accepted].sum()) / (2 * dimension * count)
    points = population.select(accepted, end, start)
    return Moved(points, accepted, force, jump_distance, int(undefined.sum()))


def stand(target: Target, position: np.ndarray, whitener: np.ndarray) -> tuple[Points, np.ndarray]:
    """The densities and the posterior's gradient at each row, by a move of no length.

    It shares the compiled code of moves under a whitener of this shape.
    """
    zeros = np.zeros_like(position)
    points, _, force, _ = population.in_blocks(
        lambda rows: _integrate(target, *rows, 1.0, whitener, 1),
        target,
        (position, zeros, zeros[:, :1]),
    )
    return points, force


def next_step_size(tuning: Tuning, accepted: np.ndarray) -> float:
    """A step size nearer to the one at which the right share of moves is accepted."""
    wanted = _ACCEPTANCE if tuning.num_steps * tuning.step_size >= _SHORT else _SHORT_ACCEPTANCE
    excess = accepted.mean() - wanted
    return min(
        tuning.step_size * math.exp(min(_GAIN * excess, _URGENT_GAIN * (excess + _CHANCE))),
        _MAX_STEP,
    )


def steps_for(length: float, step_size: float, dimension: int) -> int:
    """The steps of a trajectory that moves each whitened coordinate by about `length`."""
    return min(math.ceil(length / step_size), max(round(12 * dimension**0.5) + 4, _LEAST_CAP))


@jit_small()
def _integrate(
    target: Target,
    position: jax.Array,
    velocity: jax.Array,
    step: jax.Array,
    beta: jax.Array,
    whitener: jax.Array,
    num_steps: jax.Array,
) -> tuple[Points, jax.Array, jax.Array, jax.Array]:
    freedom = target.dimension + SPARE - 1

    def log_density(position: jax.Array) -> jax.Array:
        log_prior, log_likelihood = target.densities(position)
        return log_prior + beta * log_likelihood

    def advance(_: jax.Array, carry: tuple) -> tuple:
        shift, velocity, kinetic_change, _ = carry
        force = population.for_each(jax.grad(log_density), position + times(shift, whitener))
        velocity, gain = turn(velocity, times(force, whitener.T), step / freedom)
        return shift + step * velocity, velocity, kinetic_change + freedom * gain, force

    shift, velocity, kinetic_change, force = jax.lax.fori_loop(
        0, num_steps, advance, (step / 2 * velocity, velocity, jnp.zeros(len(step)), position)
    )
    shift -= step / 2 * velocity
    end = population.evaluate(target, position + times(shift, whitener))
    return end, kinetic_change, force, jnp.sum(shift**2, axis=1)


def turn(velocity: jax.Array, force: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Turn a unit velocity toward a constant force, exactly. Also gives the log of its rescaling.

    Any force field gives a valid move, so one that is NaN or infinite is taken as zero.
    """
    size = jnp.sqrt(jnp.sum(force**2, axis=1, keepdims=True))
    usable = jnp.isfinite(size) & (size > 0)
    direction = jnp.where(usable, force / size, 0.0)
    angle = jnp.where(usable, time * size, 0.0)
    along = jnp.sum(velocity * direction, axis=1, keepdims=True)
    decay = jnp.exp(-angle)
    norm = (1 + along) + (1 - along) * decay**2  # 2 e^-angle (cosh + along sinh)
    turned = (1 - decay) * (1 + decay + along * (1 - decay)) * direction + 2 * decay * velocity
    return turned / norm, (angle + jnp.log(norm / 2))[:, 0]
