"""Hamiltonian moves under the prior that bounce off a likelihood contour.

A leapfrog step that lands outside the contour reflects the momentum in the likelihood's gradient
there (Neal 2003, Slice sampling, section 7). That map is reversible and keeps volume, so
accepting on the prior's energy, if the end is inside, leaves the constrained prior invariant.

BlackJAX has no such move. Its slice move is compared with this one in benchmarks/evidence.py.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bnnz._backends.moves.metric import trajectory_noise
from bnnz._backends.population import Points, count_nans, select
from bnnz._target.target import Target

_ACCEPTANCE = 0.45
# A huge step bounces straight back to its own contour, and is accepted though it explores
# nothing. Half of such steps land inside, so more than half are required to.
_INSIDE = 0.6


class Slopes(NamedTuple):
    """The gradients of the log prior and of the log-likelihood at a population's points."""

    prior: jax.Array
    likelihood: jax.Array


class Moved(NamedTuple):
    """The end of a batch of constrained chains, and what it says about the step size."""

    points: Points
    slopes: Slopes | None
    acceptance: jax.Array
    step_factor: jax.Array
    num_nans: jax.Array


def differentiate(target: Target, position: jax.Array) -> tuple[Points, Slopes]:
    """The log densities and their gradients at each row of `position`."""
    prior, likelihood = (
        jax.vmap(jax.value_and_grad(lambda z, i=i: target.densities(z)[i]))(position)
        for i in (0, 1)
    )
    return Points(position, prior[0], likelihood[0]), Slopes(prior[1], likelihood[1])


def reflective_moves(
    target: Target,
    key: jax.Array,
    start: tuple[Points, Slopes],
    contour: jax.Array,
    whitener: jax.Array,
    step_size: jax.Array,
    num_moves: jax.Array,
    num_steps: jax.Array,
) -> Moved:
    """Run `num_moves` trajectories of `num_steps` steps from each point, above `contour`."""
    count, dimension = start[0].position.shape

    def move(index: jax.Array, carry: tuple) -> tuple:
        (origin, slopes), accepted, num_inside, num_nans = carry
        subkey = jax.random.fold_in(key, index)
        initial, step, log_uniform = trajectory_noise(subkey, step_size, count, dimension)

        def leapfrog(_: jax.Array, carry: tuple) -> tuple:
            (points, _), momentum, _, num_inside = carry
            points, slopes = differentiate(target, points.position + step * (momentum @ whitener))
            half_kick, normal = (
                step / 2 * (slopes.prior @ whitener.T),
                slopes.likelihood @ whitener.T,
            )
            momentum += half_kick
            inside = points.log_likelihood > contour
            along = jnp.sum(momentum * normal, axis=1) / jnp.sum(normal**2, axis=1)
            bounces = ~inside & jnp.isfinite(along)  # with no usable normal, fly straight on
            momentum -= jnp.where(bounces[:, None], 2 * along[:, None] * normal, 0.0)
            return (points, slopes), momentum + half_kick, half_kick, num_inside + inside

        half_kick = step / 2 * (slopes.prior @ whitener.T)
        end, momentum, half_kick, num_inside = jax.lax.fori_loop(
            0, num_steps, leapfrog, ((origin, slopes), initial + half_kick, half_kick, num_inside)
        )
        heat = jnp.sum((momentum - half_kick) ** 2 - initial**2, axis=1) / 2
        log_ratio = end[0].log_prior - origin.log_prior - heat
        accept = (end[0].log_likelihood > contour) & (log_ratio > log_uniform)
        return (
            select(accept, end, (origin, slopes)),
            accepted + accept.mean(dtype=accepted.dtype),
            num_inside,
            num_nans + count_nans(end[0], origin),
        )

    zero = jnp.zeros(())
    end, accepted, num_inside, num_nans = jax.lax.fori_loop(
        0, num_moves, move, (start, zero, jnp.zeros(count), jnp.zeros((), int))
    )
    acceptance, inside = accepted / num_moves, num_inside.mean() / (num_moves * num_steps)
    step_factor = jnp.exp(jnp.minimum(acceptance - _ACCEPTANCE, 2 * (inside - _INSIDE)))
    return Moved(end[0], end[1], acceptance, step_factor, num_nans)
