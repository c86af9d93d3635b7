"""The replicates of tempered sequential Monte Carlo, which follow a pilot's plan both ways."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from bnnz._backends.base import Round, host_seed
from bnnz._backends.evidence.plan import Plan
from bnnz._backends.kernels import isokinetic, population
from bnnz._backends.kernels.population import Points
from bnnz._compile.blocks import join, take
from bnnz._target.target import Target

_RESAMPLE_BELOW = 0.5
# After the last stage the particles move on, for a share of the stages. Those of the last few are
# kept, or with few particles those of more.
_SETTLING, KEPT_STAGES, _KEPT_PER_REPLICATE = 0.05, 8, 256


class Replicate(NamedTuple):
    """A weighted population after `stage` stages. Those past the plan's last only move it.

    Attributes:
        log_evidence: The log of Z at the present beta over Z at the start.
        share_variance: That of the log of the share of the prior that has any likelihood.
        first_log_evidence: What log_evidence was after the first stage.
        variance: That of log_evidence, if the moves mix as they did in the pilot.
        seen_variance: The same, from how uneven the weights had grown at each resampling.
        settling: The log-likelihoods at beta = 1.
    """

    points: Points
    weights: np.ndarray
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


class Replicates(Round[Replicate]):
    """From the prior to the posterior: one replicate for each count of particles."""

    span = 0.7

    def __init__(self, target: Target, plan: Plan, counts: Sequence[int]) -> None:
        self.target, self.plan, self.counts, self.num_replicates = target, plan, counts, len(counts)
        num_settling = max(KEPT_STAGES, int(_SETTLING * plan.num_stages))
        self.num_stages = plan.num_stages + num_settling
        self.num_kept = np.clip(_KEPT_PER_REPLICATE // max(counts), KEPT_STAGES, num_settling)

    def start(self, replicate: int, key: jax.Array) -> Replicate:
        rng, count = np.random.default_rng(seed := host_seed(key)), self.counts[replicate]
        points, num_nans = self.drawn(rng, count)
        found = np.flatnonzero(np.isfinite(points.log_likelihood))
        weights = np.full(count, 1 / count)
        if not len(found):
            return Replicate(points, weights, -math.inf, num_nans, seed)
        points, share = take(points, np.resize(rng.permutation(found), count)), len(found) / count
        return Replicate(points, weights, math.log(share), num_nans, seed, (1 / share - 1) / count)

    def drawn(self, rng: np.random.Generator, count: int) -> tuple[Points, int]:
        """Points at beta = 0, and the number whose likelihood is NaN."""
        return population.draw_prior(self.target, rng, count)

    def advance(self, state: Replicate) -> Replicate:
        stage, last = state.stage + 1, self.plan.num_stages
        rng = np.random.default_rng([state.seed, stage])
        if stage <= last:
            state = _reweighed(state, rng, self.plan, stage, +1)
        before = state.settling or (state.points.log_likelihood,)
        state = _moved(self.target, state, rng, self.plan, min(stage, last))
        return state._replace(
            first_log_evidence=state.first_log_evidence if stage > 1 else state.log_evidence,
            settling=(*before, state.points.log_likelihood) if stage >= last else (),
            kept=(*state.kept, state.points) if self.num_stages - stage < self.num_kept else (),
        )

    def progress(self, state: Replicate) -> float:
        return (
            1.0
            if state.log_evidence == -math.inf
            else self.plan.share(state.stage, self.num_stages)
        )


class Reversed(Round[Replicate]):
    """From the forward replicates' posterior back to the first stage, which cannot be undone.

    That stage drops the part of the prior that has no likelihood, or next to none.
    """

    span = 0.7  # the run may yet be repeated

    def __init__(
        self, target: Target, plan: Plan, forward: Sequence[Replicate], count: int, size: int
    ) -> None:
        self.target, self.num_replicates, self.size = target, count, size
        self.plan = Plan(plan.knots, plan.target_ess, back=True)
        self.points, self.weights = pooled(forward)

    def start(self, replicate: int, key: jax.Array) -> Replicate:
        rng, count = np.random.default_rng(seed := host_seed(key)), self.size
        points = take(self.points, rng.choice(len(self.weights), count, p=self.weights))
        return Replicate(points, np.full(count, 1 / count), 0.0, 0, seed)

    def advance(self, state: Replicate) -> Replicate:
        stage = self.plan.num_stages - state.stage
        rng = np.random.default_rng([state.seed, stage])
        return _reweighed(
            _moved(self.target, state, rng, self.plan, stage), rng, self.plan, stage, -1
        )

    def progress(self, state: Replicate) -> float:
        last = self.plan.num_stages
        return 1 - self.plan.share(last - state.stage, last) if state.stage < last - 1 else 1.0


def pooled(states: Sequence[Replicate]) -> tuple[Points, np.ndarray]:
    """The kept points of forward replicates, and weights that give each its share of Z."""
    shares = softmax([state.log_evidence for state in states])
    weights = [
        share * state.weights / len(state.kept)
        for share, state in zip(shares, states, strict=True)
        for _ in state.kept
    ]
    return join([points for state in states for points in state.kept]), np.concatenate(weights)


def unevenness(weights: np.ndarray) -> float:
    """The variance of the log of a mean weight, from independent particles' shares of it."""
    return float(len(weights) * (weights @ weights) - 1) / (len(weights) - 1)


def _moved(
    target: Target, state: Replicate, rng: np.random.Generator, plan: Plan, stage: int
) -> Replicate:
    moved = isokinetic.move(target, rng, state.points, plan.betas[stage], plan.knot(stage).tuning)
    return state._replace(
        points=moved.points,
        num_nans=state.num_nans + moved.num_nans,
        stage=state.stage + 1,
        acceptance=(*state.acceptance, float(moved.accepted.mean())),
        jump_distance=(*state.jump_distance, moved.jump_distance),
    )


def _reweighed(
    state: Replicate, rng: np.random.Generator, plan: Plan, stage: int, direction: int
) -> Replicate:
    """Cross a stage, and resample if the weights have grown too uneven."""
    rise, count = direction * (plan.betas[stage] - plan.betas[stage - 1]), len(state.weights)
    gains = rise * state.points.log_likelihood.astype(np.float64)
    weights = state.weights * np.exp(gains - gains.max())
    total = weights.sum()
    weights /= total
    variance = plan.knot(stage).autocorrelation_time * np.sum((weights - state.weights) ** 2)
    state = state._replace(
        weights=weights,
        log_evidence=state.log_evidence + gains.max() + math.log(total),
        variance=state.variance + variance,
    )
    if 1 / (weights @ weights) >= _RESAMPLE_BELOW * count and weights.min() > 0:
        return state
    return state._replace(
        points=take(state.points, population.resample(weights, count, rng)),
        weights=np.full(count, 1 / count),
        seen_variance=state.seen_variance + unevenness(weights),
    )
