"""What the replicates of sequential Monte Carlo come to, and its checks."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from bnnz._backends.base import Outcome
from bnnz._backends.evidence.annealing import Replicate, unevenness
from bnnz._backends.evidence.plan import Plan
from bnnz._backends.evidence.smc.replicates import pooled
from bnnz._diagnostics import directions, evidence, mixing
from bnnz._diagnostics.directions import Estimate
from bnnz._target.target import Target, map_points

MIXING_CHECKS = ("replicates", "directions", "weights", "drift", "frozen")
# In so few, particles reach every mode before the modes part, so they may well stay in them.
_FEW_DIMENSIONS = 30
_REMEDY = "Raise target_ess toward 1, raise num_particles, or set a target_error."
_SLOWER = (
    "Read it as a lower bound, or divide 1 - target_ess by ten, which takes three times as long."
)


def smc_outcome(
    target: Target, plan: Plan, forward: Sequence[Replicate], reverse: Sequence[Replicate]
) -> Outcome:
    """The answer is that of the forward replicates. The reverse ones bound it, and check it."""
    alive = [state for state in forward if state.kept]
    num_nans = sum(state.num_nans for state in (*forward, *reverse))
    variance, replicates = (
        replicate_variance(alive),
        np.array([state.log_evidence for state in forward]),
    )
    share_variance = float(np.mean([state.share_variance for state in alive]))
    ideal_error = math.sqrt((variance + share_variance) / len(forward))
    there = Estimate(
        directions.log_mean(replicates), max(ideal_error, evidence.scatter(replicates))
    )

    first = np.array([state.first_log_evidence for state in forward])
    first_error = max(evidence.scatter(first), math.sqrt(share_variance / len(forward)))
    undone, back_variance = (
        -np.array([state.log_evidence for state in reverse]),
        replicate_variance(reverse),
    )
    returned = directions.log_mean(first) + undone
    rest_error = max(evidence.scatter(returned), math.sqrt(back_variance / len(reverse)))
    back = Estimate(-directions.log_mean(-returned), math.hypot(first_error, rest_error))
    lower, upper = directions.bounds(there, back)
    found = [s for s in alive if s.log_evidence >= replicates.max() - evidence.FLOOR_DEPTH]
    done = np.array([state.log_evidence - state.first_log_evidence for state in found])
    least_error = directions.lag_error(done, undone, (variance, back_variance))

    points, weights = pooled(forward)
    log_likelihood = points.log_likelihood.astype(np.float64)
    acceptance = min(mixing.worst_tenth(state.acceptance) for state in forward)
    jump_distance = mixing.worst_tenth(np.mean([state.jump_distance for state in alive], axis=0))
    shares = softmax([state.log_evidence for state in alive])
    by_particle = np.concatenate([a * s.weights for a, s in zip(shares, alive, strict=True)])
    traces = np.concatenate([s.settling for s in alive], axis=1)
    drift = mixing.measure_drift(traces, by_particle)
    frozen = []
    if target.dimension > _FEW_DIMENSIONS:
        evenly = np.concatenate([s.weights for s in alive]) / len(alive)
        frozen.append(mixing.check_frozen(mixing.frozen_share(traces, evenly), _SLOWER))
    return Outcome(
        points=map_points(Target.values, target, points.position),
        log_likelihood=log_likelihood,
        weights=weights,
        log_evidence=there.value,
        log_evidence_error=max(directions.widened_error(there, back), least_error),
        diagnostics={
            "kl_divergence": evidence.kl_divergence(log_likelihood, weights, there.value),
            # The kept stages hold the same particles, which count once.
            "effective_sample_size": evidence.effective_size(by_particle),
            "replicate_log_evidence": replicates,
            "forward_error": there.error,
            "reverse_log_evidence": returned,
            "lower_log_evidence": lower,
            "upper_log_evidence": upper,
            "num_stages": plan.num_stages,
            "acceptance": acceptance,
            "travel": jump_distance,
            "drift": drift.shift,
            "num_nans": num_nans,
        },
        checks=(
            evidence.check_replicates(replicates, ideal_error, _REMEDY),
            directions.check_directions(there, back, _REMEDY),
            evidence.check_weights(variance**0.5, plan.target_ess, _REMEDY),
            mixing.check_drift(drift, _REMEDY),
            *frozen,
            mixing.check_jump_distance(
                jump_distance, 0.1, "Raise num_leapfrog, or leave it to bnnz."
            ),
            mixing.check_acceptance(acceptance, "Try Nested(moves='slice')."),
            evidence.check_nans(num_nans),
            evidence.check_precision(log_likelihood, weights, points.position.dtype),
        ),
    )


def replicate_variance(states: Sequence[Replicate]) -> float:
    """That of one replicate's log Z: as the pilot foresaw it, or as the weights showed it."""
    both = [(s.variance, s.seen_variance + unevenness(s.weights)) for s in states]
    return float(np.mean(both, axis=0).max())
