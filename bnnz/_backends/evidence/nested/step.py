"""One iteration of batched nested sampling."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.kernels import population, reflective, slicing
from bnnz._backends.kernels.metric import initial_whitener, updated_whitener
from bnnz._backends.kernels.population import Points
from bnnz._backends.kernels.reflective import Moved, Slopes
from bnnz._compile.blocks import join, take
from bnnz._model.execution import random_words
from bnnz._target.target import Target


class Live(NamedTuple):
    """The live points and the moves' tuning. Slice moves have no slopes and no whitener."""

    points: Points
    slopes: Any
    birth: np.ndarray
    whitener: Any
    step_size: float


class Dead(NamedTuple):
    """Points that have left the live set."""

    position: np.ndarray
    death: np.ndarray
    birth: np.ndarray


def batch_size(num_live: int) -> int:
    """How many points an iteration replaces.

    A half gives an error 20% above that of one at a time, for 28% fewer new points.
    """
    return num_live // 2


def first_live(target: Target, points: Points, gradient: bool) -> Live:
    """The live set that draws from the prior make.

    A move of no length gives their slopes, with no compilation of its own. It also gives their
    log-likelihoods as the moves round them. Otherwise new points could land on a plateau, a last
    digit above its old ones.
    """
    birth, zeros = np.full_like(points.log_likelihood, np.nan), np.zeros_like(points.position)
    whitener = initial_whitener(points.position) if gradient else None
    standing = Live(points, Slopes(zeros, zeros) if gradient else None, birth, whitener, 0.0)
    guides = slice(batch_size(len(birth)))
    moved = _move(target, np.random.default_rng(0), standing, slice(None), guides, -math.inf, 1, 1)
    return Live(moved.points, moved.slopes, birth, whitener, 0.3 if gradient else 1.0)


def iterate(
    target: Target, rng: np.random.Generator, live: Live, num_moves: int, num_steps: int
) -> tuple[Live, Dead, Moved]:
    """Replace the lowest points with draws from the prior above the highest of them.

    At least one live point must lie strictly above that contour. Chains start from such points
    only, so a plateau drains without being refilled, and its mass follows from the number of
    points on it (Fowlie, Handley and Su 2021, arXiv:2010.13884).
    """
    count = len(live.birth)
    batch = batch_size(count)
    ranked = np.argsort(live.points.log_likelihood, kind="stable")
    dying, levels = ranked[:batch], live.points.log_likelihood[ranked]
    contour = float(levels[batch - 1])
    parents = np.resize(rng.permutation(ranked[levels > contour]), batch)

    # The moves learn from the dying points, which are independent of the chains' starts.
    if live.slopes is not None:
        # The contour acts on them much as likelihood^beta would.
        with np.errstate(all="ignore"):
            beta = math.log(2) / (levels[(count + batch) // 2] - contour)
            slopes = take(live.slopes, dying)
            forces = slopes.prior, beta * slopes.likelihood
        live = live._replace(whitener=updated_whitener(live.whitener, *forces))
    moved = _move(target, rng, live, parents, dying, contour, num_moves, num_steps)

    dead = Dead(live.points.position[dying], levels[:batch], live.birth[dying])
    survivors = take((live.points, live.slopes, live.birth), ranked[batch:])
    born = moved.points, moved.slopes, np.full_like(dead.birth, contour)
    factor = (slicing if live.slopes is None else reflective).step_factor(moved)
    points, slopes, birth = join([survivors, born])
    return Live(points, slopes, birth, live.whitener, live.step_size * factor), dead, moved


def _move(
    target: Target,
    rng: np.random.Generator,
    live: Live,
    parents: Any,
    guides: Any,
    contour: float,
    num_moves: int,
    num_steps: int,
) -> Moved:
    def block(rows: tuple[jax.Array, tuple[Points, Slopes]]) -> Moved:
        words, start = rows
        if live.slopes is None:
            positions = live.points.position[guides]
            return slicing.slice_moves(
                target, words, start[0], contour, positions, live.step_size, num_moves
            )
        return reflective.reflective_moves(
            target, words, start, contour, live.whitener, live.step_size, num_moves, num_steps
        )

    start = take((live.points, live.slopes), parents)
    words = random_words(rng, len(start[0].position))
    return population.in_blocks(block, target, (words, start), batch_size(len(live.birth)))
