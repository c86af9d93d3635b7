"""One iteration of a group of chains: two moves of the hyperparameters, and one of the rest.

All three are trajectories of the leapfrog in dynamics.py, in which the other coordinates have a
step of zero. They run in one loop, as do the steps of Adam that start a chain, so a fit compiles
its model's gradient once.

The weights move in centred coordinates under a diagonal metric, so a step costs O(D). The metric
follows the prior's scales, which is valid because those stand still meanwhile (Neal 1996).

BlackJAX's MCLMC has one fixed metric, tunes in one long call, and draws D normal numbers at every
step, which on a CPU costs as much as a network's gradient. So it does not serve here.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.cache import jit_chain
from bnnz._kernels import dynamics, population
from bnnz._kernels.dynamics import SPARE
from bnnz._target.target import Target

# A prior's scale above this many times its site's largest value says nothing of the site's spread.
_VAGUE = 100


class Moves(NamedTuple):
    """A sequence of trajectories. Each field has one entry for each, on its leading axis.

    The first three fields also have an axis of chains.

    Attributes:
        step_sizes: One for each coordinate. For Adam they are learning rates.
        threshold: The energy error below which the next trajectory starts from this one's end.
        is_non_centred: Whether weights keep their ratio to their scales, rather than their values.
        is_in_metric: Whether the step sizes are in the units of the `Geometry`'s metric.
    """

    velocity: Any
    step_sizes: Any
    threshold: Any
    num_steps: Any
    is_non_centred: Any
    is_in_metric: Any
    is_adam: Any


class Geometry(NamedTuple):
    """What the warm-up has learned of each coordinate of each chain.

    Attributes:
        centre: A typical position.
        size: The largest absolute value that the coordinate's site has there.
        curvature: The mean squared gradient.
    """

    centre: Any
    size: Any
    curvature: Any


class Moved(NamedTuple):
    """What the trajectories came to, in the layout of `Moves`. Positions are centred.

    Attributes:
        first_gradient, gradient: Those of the log density at the start and at the end.
        log_density: That at the end.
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
    scale: Any


def refreshed(velocity: np.ndarray, persistence: float, rng: np.random.Generator) -> np.ndarray:
    """Unit velocities, turned at random. Their spare dimensions hold what their length lacks."""
    count, dimension = velocity.shape
    whole = rng.standard_normal((count, dimension + SPARE), velocity.dtype)
    whole *= ((1 - persistence**2) / (dimension + SPARE)) ** 0.5
    whole[:, :dimension] += persistence * velocity
    whole[:, dimension] += persistence * np.sqrt(np.maximum(1 - np.sum(velocity**2, axis=1), 0))
    return whole[:, :dimension] / np.linalg.norm(whole, axis=1, keepdims=True)


def geometry_at(target: Target, centre: np.ndarray, curvature: np.ndarray) -> Geometry:
    """The geometry of chains at these positions, with these mean squared gradients."""
    sizes = target.site_sizes[target.site_sizes > 0]
    largest = np.maximum.reduceat(np.abs(centre), np.cumsum(sizes) - sizes, axis=1)
    return Geometry(centre, np.repeat(largest, sizes, axis=1), curvature)


@jit_chain()
def iterate(target: Target, position: jax.Array, geometry: Geometry, moves: Moves) -> Moved:
    """Make the moves in turn, from each row of `position`. The target must be centred."""
    has_hyperparameters = len(moves.num_steps) > 1

    def make(position: jax.Array, move: Moves) -> tuple[jax.Array, Moved]:
        own = target
        if has_hyperparameters:
            own = dataclasses.replace(target, is_non_centred=move.is_non_centred)
        # A scale may depend on a site that moves too. The metric must not, so it takes the centre.
        still = jnp.where(move.is_in_metric & (move.step_sizes > 0), geometry.centre, position)
        converted, scale = jax.vmap(partial(_converted, target, own))(still)
        steps = move.step_sizes * jnp.where(move.is_in_metric, _metric(geometry, scale), 1.0)
        steps = jnp.where(move.step_sizes > 0, steps, 0.0)
        rule = dynamics.either(
            move.is_adam,
            dynamics.adam(steps, move.num_steps),
            dynamics.leapfrog(move.velocity, steps, move.num_steps),
        )
        start = jnp.where(move.is_non_centred, converted, position)
        path = dynamics.follow(partial(population.differentiate, own), rule, start, move.num_steps)
        path = path._replace(state=path.state[1])
        end, _ = jax.vmap(partial(_converted, own, target))(path.end.position)
        error = dynamics.energy_error(path)
        error = jnp.where(jnp.isfinite(end + path.gradient).all(axis=1), error, jnp.inf)
        return population.select(error < move.threshold, end, position), Moved(
            position,
            end,
            path.state.velocity,
            path.first_gradient,
            path.gradient,
            path.end.log_prior + path.end.log_likelihood,
            error,
            path.state.squared_errors / move.num_steps,
            path.state.met_nan,
            scale,
        )

    return jax.lax.scan(make, position, moves)[1]


def _converted(old: Target, new: Target, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A position in the coordinates of the new target, and each coordinate's prior scale."""
    pieces, scales = old.recentred(old.split(position), new.power)
    return old.join(pieces), old.join(scales)


def _metric(geometry: Geometry, scale: jax.Array) -> jax.Array:
    """The geometric mean of a weight's prior scale and of its spread given all the others.

    That spread is about curvature^(-1/2). A network's weights move together, and so farther.
    """
    spread = jax.lax.rsqrt(geometry.curvature + scale**-2)
    return jnp.sqrt(spread * jnp.minimum(scale, _VAGUE * jnp.maximum(geometry.size, spread)))
