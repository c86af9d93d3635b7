"""Hamiltonian moves under the prior that bounce off a likelihood contour.

A leapfrog step that lands outside the contour reflects the momentum in the likelihood's gradient
there (Neal 2003, Slice sampling, section 7). That map is reversible and keeps volume, so
accepting on the prior's energy, if the end is inside, leaves the constrained prior invariant.

Hyperparameters also move between trajectories, given their weights. The likelihood then stays as it
is, so no contour hinders them.

BlackJAX has no such move. Its slice move is compared with this one in benchmarks/evidence.py.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bnnz._compile.cache import jit_small
from bnnz._kernels import hyperparameters
from bnnz._kernels.dynamics import SPARE
from bnnz._kernels.population import JITTER, Points, for_each, meets_nan, select, times
from bnnz._model.execution import as_key
from bnnz._target.target import Target


class Slopes(NamedTuple):
    """The gradients of the log prior and of the log-likelihood at a population's points."""

    prior: Any
    likelihood: Any


class Moved(NamedTuple):
    """The ends of constrained chains, with one row of everything for each.

    Attributes:
        acceptance: The share of proposals accepted.
        inside: The share of evaluations that fell inside the contour.
        jump_distance: The mean squared distance from the start, as a share of what independent
            draws would make it.
        feedback: What the last move of the hyperparameters found, if they have one.
    """

    points: Points
    slopes: Slopes | None
    acceptance: Any
    inside: Any
    jump_distance: Any
    num_nans: Any
    feedback: hyperparameters.Feedback | None = None


@jit_small("names")
def reflective_moves(
    target: Target,
    names: tuple[str, ...],
    key_data: jax.Array,
    start: tuple[Points, Slopes],
    contour: jax.Array,
    whitener: jax.Array,
    step_size: jax.Array,
    num_moves: jax.Array,
    num_steps: jax.Array,
    hyperparameter_steps: jax.Array,
) -> Moved:
    """Run `num_moves` trajectories of `num_steps` steps from each point, above `contour`.

    The hyperparameters of these `names` make a move of their own before each.
    """
    (count, dimension), size = start[0].position.shape, len(hyperparameter_steps)

    def rescale(before: tuple[Points, Slopes], noise: jax.Array) -> tuple:
        step = hyperparameter_steps * jnp.exp(JITTER * noise[:, :1])
        velocity = noise[:, 3:-SPARE] / jnp.linalg.norm(noise[:, 3:], axis=1, keepdims=True)
        position, feedback = hyperparameters.given_weights(
            target, names, before[0].position, velocity, step, _exponential(noise)
        )
        after = _differentiate(target, position)
        is_inside = after[0].log_likelihood > contour  # only rounding can make it false
        return select(is_inside, after, before), feedback

    def move(index: jax.Array, carry: tuple) -> tuple:
        (origin, slopes), moved_by, accepted, num_inside, num_nans, feedback = carry
        # One draw serves all, behind a barrier, since XLA compiles a generator for every use.
        shape = count, dimension + 3 + (size + 3 + SPARE if names else 0)
        noise = jax.random.normal(jax.random.fold_in(as_key(key_data[0]), index), shape)
        noise, spare = jnp.split(jax.lax.optimization_barrier(noise), [dimension + 3], axis=1)
        if names:
            (origin, slopes), feedback = rescale((origin, slopes), spare)
        initial, step = noise[:, 3:], step_size * jnp.exp(JITTER * noise[:, :1])

        def leapfrog(_: jax.Array, carry: tuple) -> tuple:
            _, shift, momentum, _, num_inside = carry
            shift += step * momentum
            points, slopes = _differentiate(target, origin.position + times(shift, whitener))
            half_kick = step / 2 * times(slopes.prior, whitener.T)
            normal = times(slopes.likelihood, whitener.T)
            momentum += half_kick
            inside = points.log_likelihood > contour
            along = jnp.sum(momentum * normal, axis=1) / jnp.sum(normal**2, axis=1)
            bounces = ~inside & jnp.isfinite(along)  # with no usable normal, fly straight on
            momentum -= jnp.where(bounces[:, None], 2 * along[:, None] * normal, 0.0)
            return (points, slopes), shift, momentum + half_kick, half_kick, num_inside + inside

        half_kick = step / 2 * times(slopes.prior, whitener.T)
        first = (
            (origin, slopes),
            jnp.zeros_like(initial),
            initial + half_kick,
            half_kick,
            num_inside,
        )
        end, shift, momentum, half_kick, num_inside = jax.lax.fori_loop(
            0, num_steps, leapfrog, first
        )
        kinetic_change = jnp.sum((momentum - half_kick) ** 2 - initial**2, axis=1) / 2
        log_ratio = end[0].log_prior - origin.log_prior - kinetic_change
        accept = (end[0].log_likelihood > contour) & (log_ratio > -_exponential(noise))
        return (
            *select(accept, (end, moved_by + shift), ((origin, slopes), moved_by)),
            accepted + accept,
            num_inside,
            num_nans + meets_nan(end[0], origin),
            feedback,
        )

    zeros = jnp.zeros(count)
    feedback = hyperparameters.Feedback(zeros, jnp.zeros((count, size))) if names else None
    (points, slopes), moved_by, accepted, num_inside, num_nans, feedback = jax.lax.fori_loop(
        0, num_moves, move, (start, jnp.zeros((count, dimension)), zeros, zeros, zeros, feedback)
    )
    jump_distance = jnp.mean(moved_by**2, axis=1) / 2
    inside = num_inside / (num_moves * num_steps)
    return Moved(points, slopes, accepted / num_moves, inside, jump_distance, num_nans, feedback)


def _exponential(noise: jax.Array) -> jax.Array:
    return (noise[:, 1] ** 2 + noise[:, 2] ** 2) / 2


def _differentiate(target: Target, position: jax.Array) -> tuple[Points, Slopes]:
    def both(row: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        return [jax.value_and_grad(lambda z, i=i: target.densities(z)[i])(row) for i in (0, 1)]

    prior, likelihood = for_each(both, position)
    return Points(position, prior[0], likelihood[0]), Slopes(prior[1], likelihood[1])
