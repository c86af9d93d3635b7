"""One iteration of batched nested sampling."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._adaptation import step_size as step_sizes
from bnnz._adaptation.dense import Dense
from bnnz._adaptation.diagonal import Diagonal
from bnnz._adaptation.metric import Metric
from bnnz._adaptation.scales import ScaleTuning
from bnnz._compile.blocks import join, take
from bnnz._kernels import hyperparameters, population, reflective, slicing
from bnnz._kernels.population import Points
from bnnz._kernels.reflective import Moved, Slopes
from bnnz._model.execution import random_key_data
from bnnz._target.target import Target

# Up to this dimension, or to the number of rows, a dense metric adds little to a gradient's cost.
_ALWAYS_DENSE = 200
_ONE_SD = 0.68  # the quantile of |z| that equals one sd, for a normal z
_SMOOTHING = 0.2  # the weight of one iteration in the tuning of the hyperparameters' moves


class Moves(NamedTuple):
    """The moves that make one new point. The `hyperparameters` also get moves of their own."""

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
    hyperparameter_tuning: ScaleTuning


class Dead(NamedTuple):
    """Points that have left the live set."""

    position: np.ndarray
    death: np.ndarray
    birth: np.ndarray


def batch_size(num_live: int) -> int:
    """The number of points that an iteration replaces.

    Compared with replacing one point at a time, replacing half gives a 20% larger error and needs
    28% fewer new points.
    """
    return num_live // 2


def first_live(target: Target, points: Points, moves: Moves) -> Live:
    """Make the first live set from draws from the prior.

    A move of zero length gives their gradients without a separate compilation. It also gives their
    log-likelihoods with the rounding that the moves have. Otherwise new points on a plateau could
    lie one last digit above the old ones.
    """
    birth, zeros = np.full_like(points.log_likelihood, np.nan), np.zeros_like(points.position)
    slopes, metric = (
        (Slopes(zeros, zeros), _first_metric(target, points)) if moves.gradient else (None, None)
    )
    tuning = ScaleTuning.first(hyperparameters.mask(target, moves.hyperparameters).sum())
    standing = Live(points, slopes, birth, metric, 0.0, tuning._replace(step_size=np.zeros(())))
    guides, once = slice(batch_size(len(birth))), moves._replace(num_moves=1, num_steps=1)
    moved = _move(target, np.random.default_rng(0), standing, slice(None), guides, -math.inf, once)
    step_size = 0.3 if moves.gradient else 1.0
    return Live(moved.points, moved.slopes, birth, metric, step_size, tuning)


def _first_metric(target: Target, points: Points) -> Metric:
    if target.dimension <= max(_ALWAYS_DENSE, len(target.x)):
        return Dense.first(points.position)
    return Diagonal.first(points.position, target.site_sizes)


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
    if live.slopes is None:
        step_size = step_sizes.for_slice(live.step_size, moved.acceptance.mean())
    else:
        shares = moved.acceptance.mean(), moved.inside.mean()
        step_size = step_sizes.for_reflective(live.step_size, *shares)
    points, slopes, birth = join([survivors, born])
    tuning = live.hyperparameter_tuning
    if moved.feedback is not None:
        typical = np.quantile(np.abs(moved.feedback.gradient), _ONE_SD, axis=0)
        feedback = hyperparameters.Feedback(moved.feedback.acceptance.mean(), typical)
        tuning = tuning.updated(feedback, _SMOOTHING)
    return Live(points, slopes, birth, live.metric, step_size, tuning), dead, moved


def _learned(live: Live, dying: np.ndarray, rise: float) -> Metric:
    """Update the metric from the dying points. A `rise` in log-likelihood halves the prior mass.

    The contour acts on these points much as likelihood^beta would, with beta = log(2) / rise.
    """
    slopes = take(live.slopes, dying)
    with np.errstate(all="ignore"):
        metric = live.metric.updated(slopes.prior, math.log(2) / rise * slopes.likelihood)
    # A dense metric is narrowed to within 10% of the spread, which few points cannot measure.
    is_narrowed = isinstance(metric, Diagonal) and metric is not live.metric
    return metric.within_spread(live.points.position[dying]) if is_narrowed else metric


def _move(
    target: Target,
    rng: np.random.Generator,
    live: Live,
    parents: Any,
    guides: Any,
    contour: float,
    moves: Moves,
) -> Moved:
    whitener = live.metric and live.metric.whitener
    steps = live.hyperparameter_tuning.steps.astype(live.points.position.dtype)

    def block(rows: tuple[jax.Array, tuple[Points, Slopes]]) -> Moved:
        key_data, start = rows
        if live.slopes is None:
            positions = live.points.position[guides]
            return slicing.slice_moves(
                target, key_data, start[0], contour, positions, live.step_size, moves.num_moves
            )
        return reflective.reflective_moves(
            target,
            moves.hyperparameters,
            key_data,
            start,
            contour,
            whitener,
            live.step_size,
            moves.num_moves,
            moves.num_steps,
            steps,
        )

    start = take((live.points, live.slopes), parents)
    key_data = random_key_data(rng, len(start[0].position))
    return population.in_blocks(block, target, (key_data, start), batch_size(len(live.birth)))
