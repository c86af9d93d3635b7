"""One iteration of batched nested sampling, compiled whole."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bnnz._backends.compilation import jit_loop, jit_once
from bnnz._backends.moves.metric import updated_whitener
from bnnz._backends.moves.reflective import Slopes, differentiate, reflective_moves
from bnnz._backends.moves.slicing import slice_moves
from bnnz._backends.population import Points, take
from bnnz._target.target import Target


class Live(NamedTuple):
    """The live points and the moves' tuning. Slice moves have no slopes and no whitener."""

    points: Points
    slopes: Slopes | None
    birth: Any
    whitener: Any
    step_size: Any
    key: jax.Array


class Dead(NamedTuple):
    """Points that have left the live set."""

    position: Any
    death: Any
    birth: Any


def batch_size(num_live: int) -> int:
    """How many points an iteration replaces. Up to a quarter costs next to nothing in error."""
    return max(1, num_live // 4)


@jit_once()
def slopes_at(target: Target, position: jax.Array) -> Slopes:
    """The gradients with which gradient moves start."""
    return differentiate(target, position)[1]


@jit_loop()
def iterate(
    target: Target, live: Live, num_moves: jax.Array, num_steps: jax.Array
) -> tuple[Live, Dead, jax.Array, jax.Array]:
    """Replace the lowest points with draws from the prior above the highest of them.

    At least one live point must lie strictly above that contour. Chains start from such points
    only, so a plateau drains without being refilled, and its mass follows from the number of
    points on it (Fowlie, Handley and Su 2021, arXiv:2010.13884).

    Returns:
        The new live set, the dead points, the share of moves accepted and the number of NaNs met.
    """
    count = len(live.birth)
    batch = batch_size(count)
    key, parent_key, move_key = jax.random.split(live.key, 3)
    ranked = jnp.argsort(live.points.log_likelihood)
    dying = ranked[:batch]
    levels = live.points.log_likelihood[ranked]
    contour = levels[batch - 1]

    above = live.points.log_likelihood > contour
    shuffled = jnp.argsort(jax.random.uniform(parent_key, (count,)) - above)
    parents = shuffled[jnp.arange(batch) % above.sum()]

    whitener = live.whitener
    if whitener is None:
        start, guides = take(live.points, parents), live.points.position[shuffled[batch:]]
        moved = slice_moves(target, move_key, start, contour, guides, live.step_size, num_moves)
    else:
        # The metric learns from the dying points, which are independent of the chains' starts.
        # The contour acts on them much as likelihood^power would.
        power = math.log(2) / (levels[(count + batch) // 2] - contour)
        slopes = take(live.slopes, dying)
        whitener = updated_whitener(whitener, slopes.prior, power * slopes.likelihood)
        start = take((live.points, live.slopes), parents)
        moved = reflective_moves(
            target, move_key, start, contour, whitener, live.step_size, num_moves, num_steps
        )

    dead = Dead(live.points.position[dying], levels[:batch], live.birth[dying])
    points, slopes, birth = jax.tree.map(
        lambda old, new: old.at[dying].set(new),
        (live.points, live.slopes, live.birth),
        (moved.points, moved.slopes, contour),
    )
    live = Live(points, slopes, birth, whitener, live.step_size * moved.step_factor, key)
    return live, dead, moved.acceptance, moved.num_nans
