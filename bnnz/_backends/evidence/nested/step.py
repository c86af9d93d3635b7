"""One iteration of batched nested sampling."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.kernels import hyperparameters, population, reflective, slicing
from bnnz._backends.kernels.diagonal import Diagonal, first_diagonal
from bnnz._backends.kernels.metric import initial_whitener, updated_whitener
from bnnz._backends.kernels.population import Points
from bnnz._backends.kernels.reflective import Moved, Slopes
from bnnz._compile.blocks import join, take
from bnnz._model.execution import random_words
from bnnz._target.target import Target

# Up to this dimension, or to the number of rows, a dense metric adds little to a gradient's cost.
_ALWAYS_DENSE = 200
_ONE_SD = 0.68  # the quantile of a normal variable's size
_SMOOTHING = 0.2  # the weight of one iteration in the tuning of the hyperparameters' moves


class Moves(NamedTuple):
    """What makes one new point. `hyperparameters` are the sites that also have their own moves."""

    gradient: bool
    hyperparameters: tuple[str, ...] = ()
    num_moves: int = 1
    num_steps: int = 1


class Live(NamedTuple):
    """The live points and the moves' tuning. Slice moves have no slopes and no metric."""

    points: Points
    slopes: Any
    birth: np.ndarray
    metric: Any
    step_size: float
    hyperparameter_tuning: hyperparameters.Tuning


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


def first_live(target: Target, points: Points, moves: Moves) -> Live:
    """The live set that draws from the prior make.

    A move of no length gives their slopes, with no compilation of its own. It also gives their
    log-likelihoods as the moves round them. Otherwise new points could land on a plateau, a last
    digit above its old ones.
    """
    birth, zeros = np.full_like(points.log_likelihood, np.nan), np.zeros_like(points.position)
    slopes, metric = (
        (Slopes(zeros, zeros), _first_metric(target, points)) if moves.gradient else (None, None)
    )
    size = np.sum(~hyperparameters.others(target, moves.hyperparameters))
    tuning = hyperparameters.first_shared_tuning(size)
    standing = Live(points, slopes, birth, metric, 0.0, tuning._replace(step_size=np.zeros(())))
    guides, once = slice(batch_size(len(birth))), moves._replace(num_moves=1, num_steps=1)
    moved = _move(target, np.random.default_rng(0), standing, slice(None), guides, -math.inf, once)
    step_size = 0.3 if moves.gradient else 1.0
    return Live(moved.points, moved.slopes, birth, metric, step_size, tuning)


def _first_metric(target: Target, points: Points) -> np.ndarray | Diagonal:
    if target.dimension <= max(_ALWAYS_DENSE, len(target.x)):
        return initial_whitener(points.position)
    return first_diagonal(points.position, target.site_sizes)


def iterate(
    target: Target, rng: np.random.Generator, live: Live, moves: Moves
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
        live = live._replace(metric=_learned(live, dying, levels[(count + batch) // 2] - contour))
    moved = _move(target, rng, live, parents, dying, contour, moves)

    dead = Dead(live.points.position[dying], levels[:batch], live.birth[dying])
    survivors = take((live.points, live.slopes, live.birth), ranked[batch:])
    born = moved.points, moved.slopes, np.full_like(dead.birth, contour)
    factor = (slicing if live.slopes is None else reflective).step_factor(moved)
    points, slopes, birth = join([survivors, born])
    tuning = live.hyperparameter_tuning
    if moved.met is not None:
        typical = np.quantile(np.abs(moved.met.gradient), _ONE_SD, axis=0)
        met = hyperparameters.Met(moved.met.acceptance.mean(), typical)
        tuning = hyperparameters.retuned(tuning, met, _SMOOTHING)
    return Live(points, slopes, birth, live.metric, live.step_size * factor, tuning), dead, moved


def _learned(live: Live, dying: np.ndarray, rise: float) -> np.ndarray | Diagonal:
    """The metric after these points, if so much more log-likelihood would halve the prior mass.

    The contour then acts on them much as likelihood^beta would.
    """
    slopes = take(live.slopes, dying)
    with np.errstate(all="ignore"):
        pull = math.log(2) / rise * slopes.likelihood
        if not isinstance(live.metric, Diagonal):
            return updated_whitener(live.metric, slopes.prior, pull)
        pull[::2] *= -1  # so that the two forces add in square, as they do in the dense metric
        return live.metric.updated(slopes.prior + pull, live.points.position[dying])


def _move(
    target: Target,
    rng: np.random.Generator,
    live: Live,
    parents: Any,
    guides: Any,
    contour: float,
    moves: Moves,
) -> Moved:
    whitener = live.metric.whitener if isinstance(live.metric, Diagonal) else live.metric
    steps = hyperparameters.steps(live.hyperparameter_tuning).astype(live.points.position.dtype)

    def block(rows: tuple[jax.Array, tuple[Points, Slopes]]) -> Moved:
        words, start = rows
        if live.slopes is None:
            positions = live.points.position[guides]
            return slicing.slice_moves(
                target, words, start[0], contour, positions, live.step_size, moves.num_moves
            )
        return reflective.reflective_moves(
            target,
            moves.hyperparameters,
            words,
            start,
            contour,
            whitener,
            live.step_size,
            moves.num_moves,
            moves.num_steps,
            steps,
        )

    start = take((live.points, live.slopes), parents)
    words = random_words(rng, len(start[0].position))
    return population.in_blocks(block, target, (words, start), batch_size(len(live.birth)))
