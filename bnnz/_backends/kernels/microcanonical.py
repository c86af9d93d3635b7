"""One iteration of a group of chains: the hyperparameters move, and then the weights.

The weights follow the isokinetic dynamics of isokinetic.py, in centred coordinates, under a
diagonal metric, so a step costs O(D). The metric follows the prior's scales, which is valid
because those stand still during a trajectory (Neal 1996).

BlackJAX's MCLMC has one fixed metric, tunes in one long call, and draws D normal numbers at every
step, which on a CPU costs as much as a network's gradient. So it does not serve here.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.kernels import hyperparameters, population
from bnnz._backends.kernels.isokinetic import SPARE
from bnnz._compile.cache import jit_small
from bnnz._model.coordinates import CENTRED
from bnnz._target.target import Target

_VAGUE = 100  # times a site's size


class Trajectory(NamedTuple):
    """Where each chain set out once its hyperparameters had moved, and what followed.

    Attributes:
        first_gradient, gradient: Those of the log density at the start and at the end.
        log_density: About that at the end.
        energy_error: The change in energy along the whole trajectory.
        energy_variance: The mean square of that change over single steps.
        scale: Each coordinate's prior scale.
    """

    start: Any
    end: Any
    velocity: Any
    first_gradient: Any
    gradient: Any
    log_density: Any
    energy_error: Any
    energy_variance: Any
    met_nan: Any
    met: Any = None
    scale: Any = None


def refreshed(velocity: np.ndarray, persistence: float, rng: np.random.Generator) -> np.ndarray:
    """Unit velocities, turned at random. Their spare dimensions hold what their length lacks."""
    count, dimension = velocity.shape
    whole = rng.standard_normal((count, dimension + SPARE), velocity.dtype)
    whole *= ((1 - persistence**2) / (dimension + SPARE)) ** 0.5
    whole[:, :dimension] += persistence * velocity
    whole[:, dimension] += persistence * np.sqrt(np.maximum(1 - np.sum(velocity**2, axis=1), 0))
    return whole[:, :dimension] / np.linalg.norm(whole, axis=1, keepdims=True)


@jit_small("names")
def iterate(
    target: Target,
    names: tuple[str, ...],
    position: jax.Array,
    velocity: jax.Array,
    centre: jax.Array,
    curvature: jax.Array,
    step_size: jax.Array,
    num_steps: jax.Array,
    drawn: hyperparameters.Draw,
) -> Trajectory:
    """Move each row of `position`. `curvature` is each coordinate's mean squared gradient."""
    met = None
    if names:
        position, met = jax.vmap(partial(hyperparameters.update, target, names))(position, drawn)
    moves = hyperparameters.others(target, names)
    # A scale may depend on a site that moves too. The metric must not, so there it takes `centre`.
    still = jnp.where(moves, centre, position)
    scale = jax.vmap(lambda row: target.join(target.recentred(target.split(row), CENTRED)[1]))(
        still
    )
    # A weight's spread given all the others is about curvature^-1/2. A network's weights move
    # together, and farther, so the metric is the geometric mean of that and the prior's scale.
    # A vague prior says nothing of that, so the scale is kept near the site's own size.
    stiffness = curvature + scale**-2
    size = jnp.maximum(jax.vmap(partial(_sizes, target))(centre), jax.lax.rsqrt(stiffness))
    metric = jnp.sqrt(jnp.minimum(scale, _VAGUE * size)) * stiffness**-0.25
    metric = jnp.where(moves, metric * step_size[:, None], 0.0)
    return _integrate(target, position, velocity, metric, num_steps)._replace(met=met, scale=scale)


def _sizes(target: Target, position: jax.Array) -> jax.Array:
    """For each coordinate, the largest of its site."""
    pieces = target.split(position).items()
    return target.join({n: jnp.full(p.shape, jnp.max(jnp.abs(p), initial=0)) for n, p in pieces})


def _integrate(
    target: Target, position: jax.Array, velocity: jax.Array, metric: jax.Array, num_steps: Any
) -> Trajectory:
    """Leapfrog steps, in which the two half turns about each gradient are made as one.

    The turn is that of `isokinetic.turn`, by way of its scalars, which also give the energy half
    way through it.
    """
    freedom = target.dimension + SPARE - 1
    metric *= freedom**0.5

    def step(number: jax.Array, carry: tuple) -> tuple:
        position, velocity, first, _, owed, total, squares, met_nan = carry
        value, gradient = population.for_each(jax.value_and_grad(target.log_density), position)
        force = jax.lax.optimization_barrier(metric * gradient)
        size = jnp.sqrt(jnp.sum(force**2, axis=1)) + jnp.finfo(force.dtype).tiny ** 0.5
        along = jnp.sum(force * velocity, axis=1) / size
        before = jnp.where(number > 0, 0.5, 0.0) * size / freedom
        angle = before + jnp.where(number < num_steps, 0.5, 0.0) * size / freedom
        arriving, whole = (freedom * _log_stretch(a, along) for a in (before, angle))
        error = jnp.where(number > 0, owed - value + arriving, 0.0)
        decay = jnp.exp(-angle)
        norm = (1 + along) + (1 - along) * decay**2
        pull = -jnp.expm1(-angle) * (1 + decay + along * (1 - decay)) / (norm * size)
        pull, keep = jax.lax.optimization_barrier((pull, 2 * decay / norm))
        velocity = pull[:, None] * force + keep[:, None] * velocity
        position += jnp.where(number < num_steps, metric * velocity, 0.0)
        owed_before, owed = owed, value + (whole - arriving)
        first = jnp.where(number == 0, gradient, first)
        # A NaN counts where it first appears, and not where an infinity has led to it.
        met_nan |= jnp.isnan(value + size) & jnp.isfinite(total + owed_before) & ~jnp.isinf(value)
        return position, velocity, first, gradient, owed, total + error, squares + error**2, met_nan

    zeros = jnp.zeros(len(position), position.dtype)
    end, velocity, first, last, owed, total, squares, met_nan = jax.lax.fori_loop(
        0, num_steps + 1, step, (position, velocity, *[position] * 2, *[zeros] * 3, zeros > 0)
    )
    return Trajectory(
        position, end, velocity, first, last, owed, total, squares / num_steps, met_nan
    )


def _log_stretch(angle: jax.Array, along: jax.Array) -> jax.Array:
    """log(cosh + along sinh), with its digits at small angles."""
    return angle + jnp.log1p((1 - along) * jnp.expm1(-2 * angle) / 2)
