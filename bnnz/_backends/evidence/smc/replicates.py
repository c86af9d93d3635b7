"""The replicates of tempered sequential Monte Carlo, which follow a pilot's plan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from bnnz._backends.base import Outcome, Round, host_seed
from bnnz._backends.evidence.pilot import Plan
from bnnz._backends.kernels import isokinetic, population
from bnnz._backends.kernels.population import Points
from bnnz._compile.blocks import join, take
from bnnz._diagnostics import evidence, mixing
from bnnz._target.target import Target, map_points

_RESAMPLE_BELOW = 0.5
KEPT_STAGES = 8
_REMEDY = "Raise target_ess toward 1, raise num_particles, or set a target_error."


class Replicate(NamedTuple):
    """A weighted population after `stage` stages. Those past the plan's last only move it."""

    points: Points
    weights: np.ndarray
    log_evidence: float
    first_variance: float  # of log Z, from the share of the prior that has any likelihood
    num_nans: int
    seed: int
    stage: int = 0
    variance: float = 0.0  # from the weights, if the moves mix as they did in the pilot
    acceptance: tuple[float, ...] = ()
    jump_distance: tuple[float, ...] = ()
    settling: tuple[np.ndarray, ...] = ()  # the log-likelihoods at beta = 1
    kept: tuple[Points, ...] = ()


class Replicates(Round[Replicate]):
    """One replicate for each count of particles."""

    def __init__(self, target: Target, plan: Plan, counts: Sequence[int]) -> None:
        self.target, self.plan, self.counts, self.num_replicates = target, plan, counts, len(counts)
        self.num_stages = plan.num_stages + max(KEPT_STAGES, plan.num_stages // 20)

    def start(self, replicate: int, key: jax.Array) -> Replicate:
        rng, count = np.random.default_rng(seed := host_seed(key)), self.counts[replicate]
        points, num_nans = population.draw_prior(self.target, rng, count)
        found, weights = (
            np.flatnonzero(np.isfinite(points.log_likelihood)),
            np.full(count, 1 / count),
        )
        if not len(found):
            return Replicate(points, weights, -math.inf, 0.0, num_nans, seed)
        points, share = (
            take(points, np.resize(rng.permutation(found), count)),
            len(found) / count,
        )
        return Replicate(points, weights, math.log(share), (1 / share - 1) / count, num_nans, seed)

    def advance(self, state: Replicate) -> Replicate:
        stage, last = state.stage + 1, self.plan.num_stages
        rng, knot = np.random.default_rng([state.seed, stage]), self.plan.knot(stage)
        if stage <= last:
            rise = self.plan.betas[stage] - self.plan.betas[stage - 1]
            state = _reweigh(state, rng, rise, knot.autocorrelation_time)
        beta = self.plan.betas[min(stage, last)]
        moved = isokinetic.move(self.target, rng, state.points, beta, knot.tuning)
        settling = (state.settling or (state.points.log_likelihood,)) if stage >= last else ()
        return state._replace(
            points=moved.points,
            num_nans=state.num_nans + moved.num_nans,
            stage=stage,
            acceptance=(*state.acceptance, float(moved.accepted.mean())),
            jump_distance=(*state.jump_distance, moved.jump_distance),
            settling=settling and (*settling, moved.points.log_likelihood),
            kept=(*state.kept, moved.points) if self.num_stages - stage < KEPT_STAGES else (),
        )

    def progress(self, state: Replicate) -> float:
        return 1.0 if state.log_evidence == -math.inf else state.stage / self.num_stages


def smc_outcome(target: Target, plan: Plan, states: Sequence[Replicate]) -> Outcome:
    """Pool the replicates: Z is the mean of theirs, and each one's points carry its share."""
    num_nans = sum(state.num_nans for state in states)
    alive = [state for state in states if state.kept]
    if not alive:
        raise population.nothing_found(sum(len(state.weights) for state in states), num_nans)
    replicates = np.array([state.log_evidence for state in states])
    log_evidence = float(logsumexp(replicates) - math.log(len(states)))
    shares = softmax([state.log_evidence for state in alive])
    by_replicate = [share * state.weights for share, state in zip(shares, alive, strict=True)]
    points = join([points for state in alive for points in state.kept])
    weights = np.concatenate([np.tile(own, KEPT_STAGES) for own in by_replicate]) / KEPT_STAGES
    log_likelihood = points.log_likelihood.astype(np.float64)
    spread = math.sqrt(np.mean([state.variance for state in alive]))
    variance = spread**2 + np.mean([state.first_variance for state in alive])
    ideal_error = math.sqrt(variance / len(states))
    acceptance = min(mixing.worst_tenth(state.acceptance) for state in states)
    jump_distance = mixing.worst_tenth(np.mean([state.jump_distance for state in alive], axis=0))
    drift = mixing.measure_drift(
        np.concatenate([state.settling for state in alive], axis=1), np.concatenate(by_replicate)
    )
    return Outcome(
        points=map_points(Target.values, target, points.position),
        log_likelihood=log_likelihood,
        weights=weights,
        log_evidence=log_evidence,
        log_evidence_error=max(ideal_error, evidence.scatter(replicates)),
        diagnostics={
            "kl_divergence": evidence.kl_divergence(log_likelihood, weights, log_evidence),
            # The last stages hold the same particles, which count once.
            "effective_sample_size": evidence.effective_size(weights) / KEPT_STAGES,
            "replicate_log_evidence": replicates,
            "num_stages": plan.num_stages,
            "acceptance": acceptance,
            "travel": jump_distance,
            "drift": drift.shift,
            "num_nans": num_nans,
        },
        checks=(
            evidence.check_replicates(replicates, ideal_error, _REMEDY),
            evidence.check_weights(spread, _REMEDY),
            mixing.check_drift(drift, _REMEDY),
            mixing.check_jump_distance(
                jump_distance, 0.1, "Raise num_leapfrog, or leave it to bnnz."
            ),
            mixing.check_acceptance(acceptance, "Try Nested(moves='slice')."),
            evidence.check_nans(num_nans),
            evidence.check_precision(log_likelihood, weights, points.position.dtype),
        ),
    )


def _reweigh(
    state: Replicate, rng: np.random.Generator, rise: float, autocorrelation_time: float
) -> Replicate:
    """Raise beta, and resample if the weights have grown too uneven."""
    log_likelihood, count = state.points.log_likelihood.astype(np.float64), len(state.weights)
    peak = log_likelihood.max()
    weights = state.weights * np.exp(rise * (log_likelihood - peak))
    total = weights.sum()
    weights /= total
    points, variance = state.points, autocorrelation_time * np.sum((weights - state.weights) ** 2)
    if 1 / (weights @ weights) < _RESAMPLE_BELOW * count or weights.min() == 0:
        points = take(points, population.resample(weights, count, rng))
        weights = np.full(count, 1 / count)
    return state._replace(
        points=points,
        weights=weights,
        log_evidence=state.log_evidence + rise * peak + math.log(total),
        variance=state.variance + variance,
    )
