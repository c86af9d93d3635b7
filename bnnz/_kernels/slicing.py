"""Slice moves on the prior inside a likelihood contour, which need no gradient.

Each move shrinks a randomly placed interval along a random direction (Neal 2003, Slice sampling,
section 4). Every chain begins its next move as soon as it has ended one. A batch of BlackJAX's
slice moves instead waits for its slowest chain in every move.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bnnz._compile.cache import jit_small
from bnnz._kernels.population import Points, evaluate, meets_nan, select
from bnnz._kernels.reflective import Moved
from bnnz._model.execution import as_key
from bnnz._target.target import Target

_PATIENCE = 30  # evaluations per move, after which a chain is left where it is


class _Slice(NamedTuple):
    direction: jax.Array
    level: jax.Array
    lower: jax.Array
    upper: jax.Array


@jit_small()
def slice_moves(
    target: Target,
    key_data: jax.Array,
    start: Points,
    contour: jax.Array,
    guides: jax.Array,
    width: jax.Array,
    num_moves: jax.Array,
) -> Moved:
    """Make `num_moves` slice moves from each point, above `contour`.

    Directions are differences between the positions `guides`, which should not include `start`.
    A little noise takes them out of the subspace that a few guides span.
    """
    count, dimension = start.position.shape
    key = as_key(key_data[0])
    blur = guides.std(axis=0) * (0.01 if len(guides) > 2 * dimension else 0.5)

    def open_slice(key: jax.Array, points: Points) -> _Slice:
        keys = jax.random.split(key, 4)
        pair = guides[jax.random.randint(keys[0], (2, count), 0, len(guides))]
        direction = pair[0] - pair[1] + blur * jax.random.normal(keys[1], (count, dimension))
        level = points.log_prior - jax.random.exponential(keys[2], (count,))
        upper = jax.random.uniform(keys[3], (count,))
        return _Slice(width * direction, level, upper - 1, upper)

    def unfinished(carry: tuple) -> jax.Array:
        index, _, _, done, _, _ = carry
        return (done.min() < num_moves) & (index <= _PATIENCE * num_moves)

    def attempt(carry: tuple) -> tuple:
        index, points, current, done, tries, num_nans = carry
        keys = jax.random.split(jax.random.fold_in(key, index))
        offset = jax.random.uniform(keys[0], (count,), minval=current.lower, maxval=current.upper)
        proposal = evaluate(target, points.position + offset[:, None] * current.direction)
        active = done < num_moves
        accept = (
            active & (proposal.log_likelihood > contour) & (proposal.log_prior >= current.level)
        )
        num_nans += meets_nan(proposal, points)
        points = select(accept, proposal, points)
        shrunk = current._replace(
            lower=jnp.where(offset < 0, offset, current.lower),
            upper=jnp.where(offset < 0, current.upper, offset),
        )
        current = select(accept, open_slice(keys[1], points), shrunk)
        return index + 1, points, current, done + accept, tries + active, num_nans

    first, zeros = open_slice(jax.random.fold_in(key, 0), start), jnp.zeros(count, int)
    _, points, _, done, tries, num_nans = jax.lax.while_loop(
        unfinished, attempt, (1, start, first, zeros, zeros, zeros)
    )
    spread = points.position.std(axis=0)
    jumps = jnp.where(spread > 0, (points.position - start.position) / spread, 0.0)
    return Moved(points, None, done / tries, done / tries, jnp.mean(jumps**2, axis=1) / 2, num_nans)
