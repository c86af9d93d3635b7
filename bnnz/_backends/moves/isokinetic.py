"""Hamiltonian Monte Carlo at constant speed, on a tempered posterior.

The gradient turns the velocity but cannot change its length (Robnik, Cohn-Gordon and Seljak 2025,
Metropolis adjusted microcanonical Hamiltonian Monte Carlo). One step size then serves a population
whose members meet very different curvatures, as those of a hierarchical network do.

BlackJAX has this dynamics too. Its integrator turns the velocity twice in each step, and needs
the gradient at the start, which changes with every temperature. Here a step is half a drift, one
turn and half a drift, and a move of 128 particles in 36 dimensions took 0.7 of the time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bnnz._backends.moves.metric import trajectory_noise
from bnnz._backends.population import Points, count_nans, evaluate, select
from bnnz._target.target import Target

ACCEPTANCE = 0.75
# The dynamics needs two dimensions or more, so the velocity has spare ones that feel no force.
_SPARE = 2


class Moved(NamedTuple):
    """The end of a batch of moves. `force` is a gradient met on the way, for the metric."""

    points: Points
    force: jax.Array
    acceptance: jax.Array
    num_nans: jax.Array


def isokinetic_move(
    target: Target,
    key: jax.Array,
    start: Points,
    power: jax.Array,
    whitener: jax.Array,
    step_size: jax.Array,
    num_steps: jax.Array,
) -> Moved:
    """One trajectory from each point, leaving prior * likelihood^power invariant."""
    count, dimension = start.position.shape
    freedom = dimension + _SPARE - 1
    velocity, step, log_uniform = trajectory_noise(
        key, step_size * freedom**0.5, count, freedom + 1
    )
    velocity = (velocity / jnp.linalg.norm(velocity, axis=1, keepdims=True))[:, :dimension]

    def log_density(position: jax.Array) -> jax.Array:
        log_prior, log_likelihood = target.densities(position)
        return log_prior + power * log_likelihood

    def advance(index: jax.Array, carry: tuple) -> tuple:
        position, velocity, heat, _ = carry
        position += jnp.where(index == 0, step / 2, step) * (velocity @ whitener)
        force = jax.vmap(jax.grad(log_density))(position)
        velocity, gain = _turn(velocity, force @ whitener.T, step / freedom)
        return position, velocity, heat + freedom * gain, force

    position, velocity, heat, force = jax.lax.fori_loop(
        0, num_steps, advance, (start.position, velocity, jnp.zeros(count), start.position)
    )
    end = evaluate(target, position + step / 2 * (velocity @ whitener))
    log_ratio = (
        end.log_prior - start.log_prior + power * (end.log_likelihood - start.log_likelihood) - heat
    )
    accept = log_ratio > log_uniform
    no_gradient = jnp.sum(accept & jnp.isnan(force).any(axis=1))
    return Moved(
        select(accept, end, start),
        jnp.where(accept[:, None], force, jnp.nan),
        accept,
        count_nans(end, start) + no_gradient,
    )


def _turn(velocity: jax.Array, force: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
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
