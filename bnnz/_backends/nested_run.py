"""What `Nested` and `PolyChord` share: a run's progress, and its outcome."""

import math
from typing import Any

import numpy as np

from bnnz._backends.base import Outcome
from bnnz._diagnostics import evidence
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check

TOLERANCE = 1e-3  # a run stops when its live points hold this share of the evidence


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
    *,
    scatter: float,
    diagnostics: dict[str, Any],
    checks: tuple[Check, ...],
    remedy: str,
    dtype: np.dtype,
) -> Outcome:
    """Weigh a run's points. Its error is the shrinkage's, or the replicates' scatter if larger."""
    log_evidence, weights = contours.integrate()
    p_value = contours.insertion_p_value()
    return Outcome(
        points=points,
        log_likelihood=contours.death,
        weights=weights,
        log_evidence=log_evidence,
        log_evidence_error=max(contours.error(), scatter),
        contours=contours,
        diagnostics={
            "kl_divergence": evidence.kl_divergence(contours.death, weights, log_evidence),
            "effective_sample_size": evidence.effective_size(weights),
            "insertion_p_value": p_value,
            **diagnostics,
        },
        checks=(
            *checks,
            evidence.check_insertion(p_value, remedy),
            evidence.check_precision(contours.death, weights, dtype),
        ),
    )
