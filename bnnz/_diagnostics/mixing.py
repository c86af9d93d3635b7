"""Checks that the MCMC moves of an evidence run mixed well enough."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from bnnz._diagnostics.report import Check

# The checks that judge the moves of an evidence run.
CHECKS = (
    "replicates",
    "directions",
    "weights",
    "drift",
    "frozen",
    "insertion",
    "travel",
    "acceptance",
    "origin",
)
# The limit on the rank correlation. On Boston housing, networks with a known evidence reach 0.5,
# and one whose estimate is far too low has 0.7.
_MOST_FROZEN = 0.6


class Drift(NamedTuple):
    """How far further moves shifted the mean log-likelihood, and that figure's standard error."""

    shift: float
    error: float


def measure_drift(traces: np.ndarray, weights: np.ndarray, first_error: float = 0.0) -> Drift:
    """Compare the later half of the log-likelihoods `traces[move, point]` with the first row.

    `first_error` is a known error in the mean of the first row, which all the points share.
    """
    changes = traces[len(traces) // 2 :].mean(axis=0, dtype=np.float64) - traces[0]
    shift = float(weights @ changes)
    return Drift(shift, math.hypot(first_error, *(weights * (changes - shift))))


def check_drift(drift: Drift, remedy: str) -> Check:
    """Check that further exact MCMC moves leave the run's posterior unchanged."""
    finding = (
        "Further MCMC moves, which should leave the posterior unchanged, shift the mean "
        f"log-likelihood by {drift.shift:+.2f} ± {drift.error:.2f}."
    )
    return Check("drift", abs(drift.shift) <= 3.5 * drift.error + 0.1, drift.shift, finding, remedy)


def frozen_share(traces: np.ndarray, weights: np.ndarray) -> float:
    """The rank correlation of `traces[move, point]`, at lags of half their length or more."""
    ranks = rankdata(traces).reshape(traces.shape)
    ranks -= ranks.mean(axis=0) @ weights
    products = (ranks * weights) @ ranks.T
    far = products[np.triu_indices(len(traces), len(traces) // 2)]
    return float(far.mean() / variance) if (variance := products.diagonal().mean()) > 0.1 else 0.0


def check_frozen(share: float, remedy: str) -> Check:
    """Check that the particles still move between better and worse fits at the posterior.

    If they do not, the evidence depends on the best modes that some particle happened to enter, and
    every replicate may have missed a better one.
    """
    finding = (
        "At the posterior, the particles' log-likelihoods have a long-lag rank autocorrelation "
        f"of {share:.2f}."
    )
    if share > _MOST_FROZEN:
        finding += " The particles are stuck in separate modes, so log Z may be far too low."
    return Check("frozen", share <= _MOST_FROZEN, share, finding, remedy)


def check_jump_distance(distance: float, least: float, remedy: str) -> Check:
    """Whether the moves went far enough, in the tenth of the run where they did worst."""
    finding = (
        f"In the worst tenth of the run, the squared jump distance was {distance:.2g} times the "
        "squared distance between independent draws."
    )
    return Check("travel", distance >= least, distance, finding, remedy)


def check_acceptance(acceptance: float, remedy: str) -> Check:
    """Whether the moves went anywhere, in the tenth of the run where they did worst."""
    finding = f"In the worst tenth of the run, {acceptance:.0%} of the moves were accepted."
    return Check("acceptance", acceptance >= 0.1, acceptance, finding, remedy)


def worst_tenth(trace: Sequence[float] | np.ndarray) -> float:
    """The lowest mean over ten consecutive parts of a trace. An empty trace gives 1."""
    parts = np.array_split(np.asarray(trace), np.clip(len(trace) // 5, 1, 10))
    return float(min(np.mean(part) for part in parts)) if len(trace) else 1.0


def has_failed(checks: Sequence[Check], names: Sequence[str] = CHECKS) -> bool:
    """Whether any check of these names failed."""
    return any(not check.ok and check.name in names for check in checks)
