"""What `Nested` and `PolyChord` share: a run's progress, and its outcome."""

import math
from typing import Any

import numpy as np

from bnnz._backends.base import Outcome
from bnnz._compile.blocks import take
from bnnz._diagnostics import evidence
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target

TOLERANCE = 1e-3  # a run stops when its live points hold this share of the evidence
REMEDY = "Raise num_moves or num_live, and compare with backend='smc'."

_INCOMPLETE = Check(
    "modes",
    False,
    1.0,
    "Some modes were estimated separately from the nested sampling run, and reweighting leaves "
    "them out.",
    "Fit the model again at this temperature instead of reweighting.",
)


def estimate_progress(live: np.ndarray, depth: float, log_share: float, dimension: int) -> float:
    """Guess the share of a run that is done, as if the posterior were Gaussian.

    Args:
        live: The live points' log-likelihoods.
        depth: Minus the log of the prior mass that they enclose.
        log_share: The log of their evidence over that of the dead points.
    """
    lower, upper = np.quantile(np.maximum(live, -1e300), [0.25, 0.625])
    to_peak = 0.4 * dimension * math.log(max((upper - lower) / math.log(2), 1.0))
    tail = np.clip(np.nan_to_num(log_share) - math.log(TOLERANCE), 0.1, 7 + 2 * dimension**0.5)
    return float(depth / (depth + to_peak + tail))


def nested_outcome(
    points: dict[str, np.ndarray],
    contours: Contours,
    diagnostics: dict[str, Any],
    checks: tuple[Check, ...],
    remedy: str,
) -> Outcome:
    """Compute a run's posterior weights, and add the shared diagnostics and checks."""
    p_value = contours.insertion_p_value()
    diagnostics = {**diagnostics, "insertion_p_value": p_value}
    return _weigh(
        points, contours, diagnostics, (*checks, evidence.check_insertion(p_value, remedy))
    )


def reweigh(outcome: Outcome, contours: Contours) -> Outcome:
    """The outcome of the same run, with its contours at another likelihood temperature."""
    lasting = {k: v for k, v in outcome.diagnostics.items() if not k.endswith("log_evidence")}
    # A failed comparison with float64 stays failed. The check of floating-point spacing is made
    # again.
    assert outcome.weights is not None
    dtype = next(iter(outcome.points.values())).dtype
    resolved = evidence.check_precision(outcome.log_likelihood, outcome.weights, dtype).ok
    rounded = [c for c in outcome.checks if c.name == "precision" and resolved and not c.ok]
    incomplete = [_INCOMPLETE] if has_added_modes(outcome) else []
    outcome = _weigh(own_points(outcome), contours, lasting, outcome.checks)
    size = evidence.check_effective_size(outcome.diagnostics["effective_sample_size"])
    return outcome.adding([size, *rounded, *incomplete])


def has_added_modes(outcome: Outcome) -> bool:
    """Whether some modes were estimated apart from the nested run, and so have no contours."""
    return outcome.contours is not None and len(outcome.log_likelihood) > len(
        outcome.contours.death
    )


def own_points(outcome: Outcome) -> dict[str, np.ndarray]:
    """The points that have contours."""
    assert outcome.contours is not None
    return take(outcome.points, slice(len(outcome.contours.death)))


def _weigh(
    points: dict[str, np.ndarray],
    contours: Contours,
    diagnostics: dict[str, Any],
    checks: tuple[Check, ...],
) -> Outcome:
    """Compute all that depends on the weights. The error is at least the replicates' scatter."""
    log_evidence, weights = contours.integrate()
    error = contours.error()
    diagnostics = diagnostics | {
        "kl_divergence": evidence.kl_divergence(contours.death, weights, log_evidence),
        "effective_sample_size": evidence.effective_size(weights),
    }
    fresh = [
        evidence.check_depth(contours.unexplored(weights)),
        evidence.check_precision(contours.death, weights, next(iter(points.values())).dtype),
    ]
    replicates = np.array([run.integrate()[0] for run in contours.replicates()])
    if len(replicates):
        diagnostics["replicate_log_evidence"] = replicates
        fresh.append(evidence.check_replicates(replicates, error, REMEDY))
        shortfall = evidence.shortfall(replicates, log_evidence, error)
        error = max(error, math.hypot(evidence.scatter(replicates), shortfall))
    return Outcome(
        points=points,
        log_likelihood=contours.death,
        weights=weights,
        log_evidence=log_evidence,
        log_evidence_error=error,
        contours=contours,
        diagnostics=diagnostics,
        checks=checks,
    ).adding(fresh)


def dead_bytes(target: Target, num_live: int) -> float:
    """The least bytes of a run's points: it reaches a depth of 7 nats, and keeps three copies."""
    return -math.log(TOLERANCE) * num_live * (3 * target.point_bytes + 64)


def split_effort(factor: int) -> tuple[int, int]:
    """Split an effort into factors on the live points and on the moves.

    Only more live points reduce the error of a run that mixes well.
    """
    slower = 2 if factor > 2 else 1
    return factor // slower, slower
