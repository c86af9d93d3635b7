"""The one annealing loop: weighted particles follow a path of distributions, fixed in advance.

A path may lead from the prior to the posterior, or back, or between any other distributions on one
space. With resampling the loop is sequential Monte Carlo, and without it annealed importance
sampling. Either way, exp(log_evidence) is an unbiased estimate of the ratio of the last
distribution's normalising constant to the first's.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bnnz._backends.base import GroupedRound, host_seed
from bnnz._compile.blocks import join, take
from bnnz._kernels import isokinetic, population
from bnnz._kernels.isokinetic import Moved, Tuning
from bnnz._kernels.population import Points
from bnnz._target.target import Target

_RESAMPLE_BELOW = 0.5  # of a population's size, in effective particles

# Draws from a path's first distribution, and the number of them whose likelihood is NaN.
Start = Callable[[np.random.Generator], tuple[Points, int]]


class Stage(NamedTuple):
    """The distribution prior * likelihood^beta of a target, and what is done on reaching it.

    Attributes:
        tuning: The tuning of the move that follows the reweighting, or None for no move.
        autocorrelation_time: The number of moves that it takes at this stage to get an independent
            weight.
        is_kept: Whether the moved particles are among the run's draws.
        enter: For a stage on another space, or with moves of its own, the function that maps the
            previous stage's points to this one. It also returns their log importance weights.
    """

    target: Target
    beta: float
    tuning: Tuning | None = None
    autocorrelation_time: float = 1.0
    is_kept: bool = False
    enter: Callable[[Points, np.random.Generator], tuple[Points, np.ndarray]] | None = None


class Replicate(NamedTuple):
    """A weighted population at stage number `stage` of its path.

    Attributes:
        log_weights: Their exponentials sum to 1.
        log_evidence: The log of the present normalising constant over the first.
        share_variance: The variance of the log of the fraction of initial draws with nonzero
            likelihood.
        first_log_evidence: What log_evidence was at stage 1.
        variance: The variance of log_evidence, if the moves mix as they did in the pilot.
        seen_variance: The same variance, estimated from the spread of the weights at each
            resampling.
        settling: The log-likelihoods before and after each move at beta = 1.
    """

    points: Points
    log_weights: np.ndarray
    log_evidence: float
    num_nans: int
    seed: int
    share_variance: float = 0.0
    stage: int = 0
    first_log_evidence: float = -math.inf
    variance: float = 0.0
    seen_variance: float = 0.0
    acceptance: tuple[float, ...] = ()
    jump_distance: tuple[float, ...] = ()
    settling: tuple[np.ndarray, ...] = ()
    kept: tuple[Points, ...] = ()

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weights)


class Annealing(GroupedRound[Replicate]):
    """One replicate for each of the `starts`. Those of a group move as one array."""

    def __init__(
        self,
        path: Sequence[Stage],
        starts: Sequence[Start],
        *,
        span: float,
        group_size: int = 1,
        resamples: bool = True,
    ) -> None:
        self.path, self.starts, self.resamples = path, starts, resamples
        self.num_replicates, self.span, self.group_size = len(starts), span, group_size
        costs = (1 + (stage.tuning.num_steps if stage.tuning else 0) for stage in path[1:])
        self._work = np.cumsum([0, *costs])

    def start(self, replicate: int, key: jax.Array) -> Replicate:
        rng = np.random.default_rng(seed := host_seed(key))
        points, num_nans = self.starts[replicate](rng)
        count, found = len(points.position), np.flatnonzero(np.isfinite(points.log_likelihood))
        state = Replicate(points, equal_log_weights(count), 0.0, num_nans, seed)
        if not len(found):
            return state._replace(log_evidence=-math.inf)
        if not self.resamples:
            return state
        share = len(found) / count
        return state._replace(
            points=take(points, np.resize(rng.permutation(found), count)),
            log_evidence=math.log(share),
            share_variance=(1 / share - 1) / count,
        )

    def advance_group(self, states: Sequence[Replicate]) -> list[Replicate]:
        number = states[0].stage + 1
        rng, stage = np.random.default_rng([states[0].seed, number]), self.path[number]
        states = [self._arrived(state, rng) for state in states]
        if stage.tuning is None:
            return states
        points = join([state.points for state in states])
        moved = isokinetic.move(stage.target, rng, points, stage.beta, stage.tuning)
        ends = np.cumsum([len(state.log_weights) for state in states])
        return [
            _after_move(state, stage, take(moved, slice(end - len(state.log_weights), end)))
            for state, end in zip(states, ends, strict=True)
        ]

    def progress(self, state: Replicate) -> float:
        is_empty = state.log_evidence == -math.inf
        return 1.0 if is_empty else float(self._work[state.stage] / self._work[-1])

    def _arrived(self, state: Replicate, rng: np.random.Generator) -> Replicate:
        """Reweight for the next stage, and resample if the weights have become too uneven."""
        stage = self.path[state.stage + 1]
        if stage.enter is None:
            points, log_ratios = _crossed(state.points, self.path[state.stage], stage)
        else:
            points, log_ratios = stage.enter(state.points, rng)
        log_ratios = np.where(np.isfinite(log_ratios), log_ratios, -np.inf)
        log_weights, gain = reweighted(state.log_weights, log_ratios)
        change = np.sum((np.exp(log_weights) - state.weights) ** 2)
        state = state._replace(
            points=points,
            log_weights=log_weights,
            log_evidence=state.log_evidence + gain,
            first_log_evidence=state.first_log_evidence
            if state.stage
            else state.log_evidence + gain,
            variance=state.variance + stage.autocorrelation_time * change,
            stage=state.stage + 1,
        )
        if not (self.resamples and are_uneven(state.weights)):
            return state
        count = len(log_weights)
        return state._replace(
            points=take(points, population.resample(state.weights, count, rng)),
            log_weights=equal_log_weights(count),
            seen_variance=state.seen_variance + unevenness(state.weights),
        )


def equal_log_weights(count: int) -> np.ndarray:
    """The log weights of a population that has just been drawn or resampled."""
    return np.full(count, -math.log(count))


def reweighted(log_weights: np.ndarray, log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights times the ratios, normalised, and the log of their sum before that."""
    largest = log_ratios[log_weights > -np.inf].max()
    if largest == -np.inf:
        return log_weights, -math.inf
    # The ratios can be so large that adding a log weight to them first would round it away.
    log_weights = log_weights + (log_ratios - largest)
    total = np.logaddexp.reduce(log_weights)
    return log_weights - total, float(largest + total)


def are_uneven(weights: np.ndarray) -> bool:
    """Whether it is time to resample."""
    return bool(1 / (weights @ weights) < _RESAMPLE_BELOW * len(weights) or weights.min() == 0)


def unevenness(weights: np.ndarray) -> float:
    """The variance of the log of a mean weight, from independent particles' shares of it."""
    return float(len(weights) * (weights @ weights) - 1) / (len(weights) - 1)


def _crossed(points: Points, old: Stage, new: Stage) -> tuple[Points, np.ndarray]:
    """The points under the new stage's target, and the log of its density over the old one's."""
    log_likelihood, log_ratios = points.log_likelihood.astype(float), np.zeros(len(points.position))
    with np.errstate(invalid="ignore"):
        # Only terms that change are taken, since one that does not may have rounded to infinity.
        if new.beta != old.beta:
            log_ratios += (new.beta - old.beta) * log_likelihood
        if new.target is not old.target:
            whitener = new.tuning.whitener if new.tuning else np.ones_like(points.position[0])
            log_prior = points.log_prior.astype(float)
            points, _ = isokinetic.stand(new.target, points.position, whitener)
            log_ratios += points.log_prior - log_prior
            log_ratios += new.beta * (points.log_likelihood - log_likelihood)
    return points, log_ratios


def _after_move(state: Replicate, stage: Stage, moved: Moved) -> Replicate:
    settling = (*(state.settling or [state.points.log_likelihood]), moved.points.log_likelihood)
    return state._replace(
        points=moved.points,
        num_nans=state.num_nans + int(moved.met_nan.sum()),
        acceptance=(*state.acceptance, float(moved.accepted.mean())),
        jump_distance=(*state.jump_distance, float(moved.jump_distance.mean())),
        settling=settling if stage.beta == 1 else state.settling,
        kept=(*state.kept, moved.points) if stage.is_kept else state.kept,
    )
