"""Bounds on the evidence, from forward and reverse annealing.

A forward replicate's estimate of Z is unbiased. So is a reverse replicate's estimate of 1/Z, if it
starts in the posterior. The forward estimate of log Z is therefore biased downward, and the reverse
one upward (Grosse, Ghahramani and Adams 2015). Reverse annealing has heavier tails, and lacks any
mode that the forward run missed. It is used to bound and check the estimate, but does not
contribute to it.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bnnz._diagnostics.report import Check

_MARGIN = 2  # standard errors between each direction's estimate and its bound
_CHANCE = 2  # standard errors by which the reverse estimate often exceeds a correct one
# The directions may differ by `_ERRORS` standard errors plus `_ROUNDING` nats.
_ERRORS, _ROUNDING = 3.5, 0.02
_WIDEST = 2.5  # nats: a larger difference fails, whatever the standard errors


class Estimate(NamedTuple):
    """One direction's log Z, and its standard error."""

    value: float
    error: float


def log_mean(logs: np.ndarray) -> float:
    """The log of the mean of exp(logs)."""
    return float(logsumexp(logs) - math.log(len(logs)))


def log_mean_error(variance: float, count: int) -> float:
    """The standard error of `log_mean`, for this many normal logs of this variance.

    The mean of lognormals is about lognormal (Fenton 1960). At large variances its error is far
    above that of the mean log, since one term then dominates the sum.
    """
    return math.sqrt(max(0.0, variance + math.log((1 + (count - 1) * math.exp(-variance)) / count)))


def widened_error(forward: Estimate, reverse: Estimate) -> float:
    """The forward error, widened by any excess of the reverse estimate that is beyond chance."""
    noise = _CHANCE * math.hypot(forward.error, reverse.error)
    return math.hypot(forward.error, max(0.0, reverse.value - forward.value - noise))


def lag_error(forward: np.ndarray, reverse: np.ndarray, variances: tuple[float, float]) -> float:
    """The least error of the forward replicates' mean Z, given how far they lag the reverse ones.

    In each direction the typical log Z is biased by half its variance. The distance between the
    directions therefore reveals a variance that a few replicates can hide. `variances` are the
    forward and reverse variances of one replicate, as its weights imply. They determine how much of
    the distance chance explains, and how the rest is divided between the directions.
    """
    if not sum(variances):
        return 0.0
    noise = variances[0] / len(forward) + variances[1] / len(reverse)
    chance = _CHANCE * math.sqrt(noise * math.pi / 2)  # medians are that much noisier than means
    lag = max(0.0, float(np.median(reverse) - np.median(forward)) - chance)
    return log_mean_error(2 * lag * variances[0] / sum(variances), len(forward))


def bounds(forward: Estimate, reverse: Estimate) -> tuple[float, float]:
    """Return bounds on log Z, which always include the forward estimate and its margin."""
    upper = max(side.value + _MARGIN * side.error for side in (forward, reverse))
    return forward.value - _MARGIN * forward.error, upper


def check_directions(forward: Estimate, reverse: Estimate, remedy: str) -> Check:
    """Check that reverse annealing and forward annealing agree on the evidence."""
    gap, error = reverse.value - forward.value, math.hypot(forward.error, reverse.error)
    return Check(
        "directions",
        abs(gap) <= min(_ERRORS * error + _ROUNDING, _WIDEST),
        gap,
        "Reverse annealing, from the posterior to the prior, gives a log Z that differs from "
        f"the forward estimate by {gap:+.2f} ± {error:.2f}.",
        remedy,
    )
