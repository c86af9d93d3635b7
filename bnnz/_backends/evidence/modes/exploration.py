"""Optimise from draws of the prior to the posterior's peaks, and sample the modes around them.

The chains make the isokinetic moves that the run has compiled already. They adapt as they go, which
does no harm: they only choose where to look, and how to anneal afterwards.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from bnnz._adaptation.metric import robust_widths
from bnnz._adaptation.step_size import for_isokinetic
from bnnz._backends.base import Round, host_seed
from bnnz._backends.evidence.modes.student import Student
from bnnz._backends.evidence.pilot import ALWAYS_DENSE
from bnnz._compile.blocks import in_blocks, join, take
from bnnz._compile.cache import jit_small
from bnnz._kernels import dynamics, isokinetic, population
from bnnz._kernels.isokinetic import Moved, Tuning
from bnnz._kernels.population import Points
from bnnz._target.target import Target

SIZE = 64  # of every population here, so that one compiled move serves
# A population is chosen from as many draws of the prior as this much work allows. Early heights
# say little in many dimensions, where the best modes are the slowest to reach.
_WORK, _MOST_DRAWS = 2**24, 8192
# The steps in each run of Adam. Three quarters of the points drop out after each early round.
_EARLY_RUNS, _FINAL_RUNS = (8, 8), (800, *[10] * 10)
_UNSELECTED = SIZE // 4  # points that never drop out, to reach broad modes that fit less well
_RETREAT = 0.3  # the factor on a learning rate after a run that ended lower
# Starts near the prior's centre find other modes than its draws do. Half of the starts have this
# share of its spread, and the first of these learning rates, which are in the prior's widths.
_NEAR, _LEARNING_RATES = 0.25, (0.03, 0.1)
_MOST_STEPS = 40  # of a trajectory, which bounds the cost of a search that finds nothing
_FIRST_STEP = 0.05  # of the chains, in the prior's widths
_FULL_DIMENSION = 32  # below which chains need fewer moves
_WHITENED_STEP = 0.2  # a step that a fitted metric nearly always allows
_LONGEST, _JITTER = 10.0, 0.5  # a trajectory's whitened length, and the sd of its log step


def evaluated(target: Target, position: np.ndarray) -> Points:
    """The densities at any number of positions."""
    whitener = _whitener(np.ones_like(position[0]))
    return in_blocks(lambda rows: isokinetic.stand(target, rows, whitener)[0], position, SIZE)


def long_steps(target: Target, step_size: float) -> int:
    """The steps of a trajectory that can follow a ridge. In few dimensions, ridges are short."""
    length = min(_LONGEST, 2 + target.dimension / 4)
    return min(math.ceil(length / step_size), _MOST_STEPS)


class Ascent(NamedTuple):
    """The optimiser's points, each coordinate's learning rate, and the prior's widths."""

    points: Points
    learning_rates: np.ndarray
    widths: np.ndarray
    is_finished: bool = False


class Optimise(Round[Ascent]):
    """Populations that start at the prior, and ascend by Adam to the posterior's peaks.

    Long steps cross a network's ridges, but they jump out of a narrow peak. So a point keeps only
    the runs of Adam that end higher than they began, and lowers its learning rate after any other.
    """

    span = 0.1

    def __init__(self, target: Target, num_populations: int) -> None:
        self.target, self.num_replicates = target, num_populations
        affordable = _WORK / (len(target.x) * target.program.footprint * target.dimension)
        self.num_draws = int(np.clip(affordable, SIZE, _MOST_DRAWS)) // SIZE * SIZE

    def start(self, replicate: int, key: jax.Array) -> Ascent:
        rng = np.random.default_rng(host_seed(key))
        position = population.draw_prior(self.target, rng, self.num_draws)[0].position.copy()
        widths, centre = robust_widths(position), np.median(position, axis=0)
        position[::2] = centre + _NEAR * (position[::2] - centre)
        rates = np.tile(np.outer(_LEARNING_RATES, widths), (self.num_draws // 2, 1))
        return Ascent(evaluated(self.target, position), rates.astype(position.dtype), widths)

    def advance(self, state: Ascent) -> Ascent:
        count = len(state.learning_rates)
        for num_steps in _FINAL_RUNS if count == SIZE else _EARLY_RUNS:
            state = self._ascended(state, num_steps)
        if count == SIZE:
            return state._replace(is_finished=True)
        ranked = _UNSELECTED + np.argsort(-state.points.log_likelihood[_UNSELECTED:])
        best = np.r_[:_UNSELECTED, ranked][: max(1, count // 4 // SIZE) * SIZE]
        return Ascent(take(state.points, best), state.learning_rates[best], state.widths)

    def progress(self, state: Ascent) -> float:
        return float(state.is_finished)

    def _ascended(self, state: Ascent, num_steps: int) -> Ascent:
        rows = state.points.position, state.learning_rates
        ends = in_blocks(lambda part: _ascend(self.target, *part, num_steps), rows, SIZE)
        is_higher = _heights(ends) > _heights(state.points)
        return state._replace(
            points=population.select(is_higher, ends, state.points),
            learning_rates=population.select(is_higher, rows[1], _RETREAT * rows[1]),
        )


@jit_small()
def _ascend(target: Target, position: jax.Array, rates: jax.Array, num_steps: jax.Array) -> Points:
    rule = dynamics.adam(rates, num_steps)
    return dynamics.follow(partial(population.differentiate, target), rule, position, num_steps).end


class Chains(NamedTuple):
    """A population of chains, and their moves since the metric was last estimated."""

    points: Points
    whitener: np.ndarray
    step_size: float
    seed: int
    moves: tuple[Moved, ...] = ()
    num_moves: int = 0


class Sample(Round[Chains]):
    """Chains from each of the `starts`, under a metric that begins as `whitener`.

    It is estimated again after each of the `windows` of moves. Chains that start at one point share
    a mode, and so its metric. Those that `are_apart` share only the typical size of a gradient.
    """

    span = 0.1

    def __init__(
        self,
        target: Target,
        starts: list[Points],
        whitener: np.ndarray,
        windows: tuple[int, ...],
        *,
        are_apart: bool = False,
    ) -> None:
        self.target, self.starts, self.are_apart = target, starts, are_apart
        self.whitener = whitener if whitener.ndim == 2 else _whitener(whitener)
        self.widths = np.diag(whitener) if whitener.ndim == 2 else whitener
        self.num_replicates = len(starts)
        share = np.clip(target.dimension / _FULL_DIMENSION, 0.5, 1)
        self.ends = np.cumsum(np.ceil(share * np.array(windows)))

    def start(self, replicate: int, key: jax.Array) -> Chains:
        return Chains(self.starts[replicate], self.whitener, _FIRST_STEP, host_seed(key))

    def advance(self, state: Chains) -> Chains:
        rng = np.random.default_rng([state.seed, state.num_moves])
        if state.num_moves in self.ends:
            state = self._with_new_metric(state)
        num_steps = long_steps(self.target, state.step_size)
        tuning = Tuning(state.whitener, state.step_size, num_steps, _JITTER)
        moved = isokinetic.move(self.target, rng, state.points, 1.0, tuning)
        return state._replace(
            points=moved.points,
            step_size=for_isokinetic(tuning, moved.accepted),
            moves=(*state.moves, moved),
            num_moves=state.num_moves + 1,
        )

    def progress(self, state: Chains) -> float:
        return float(state.num_moves / self.ends[-1])

    def _with_new_metric(self, state: Chains) -> Chains:
        if self.are_apart:
            slopes = np.median(np.abs(join(state.moves).gradient), axis=0)
            with np.errstate(divide="ignore"):
                whitener = _whitener(np.fmin(self.widths, 1 / slopes))
        elif student := fitted_to(state.moves):
            whitener = student.root if student.root.ndim == 2 else _whitener(student.root)
        else:
            return state._replace(moves=())
        step_size = max(state.step_size, _WHITENED_STEP)
        return state._replace(whitener=whitener, step_size=step_size, moves=())


def fitted_to(moves: tuple[Moved, ...]) -> Student | None:
    """The Student-t of the points that these moves reached, or None if too few were accepted."""
    every: Moved = join(moves)
    is_usable = every.accepted & np.isfinite(every.gradient).all(axis=1)
    if is_usable.sum() < SIZE // 4:
        return None
    return Student.fitted(every.points.position[is_usable], every.gradient[is_usable])


def _whitener(widths: np.ndarray) -> np.ndarray:
    """A diagonal metric, in the shape for which a pilot has compiled its moves."""
    return np.diag(widths) if len(widths) <= ALWAYS_DENSE else widths


def _heights(points: Points) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        heights = points.log_prior + points.log_likelihood
    return np.where(np.isfinite(heights), heights, -math.inf)
