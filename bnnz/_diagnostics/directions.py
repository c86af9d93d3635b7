"""Bounds on the evidence, from replicates that annealed forward and others that annealed back.

A forward replicate's Z is unbiased, and so is a reverse one's 1/Z if it starts in the posterior.
So the log of the first errs low, and that of the second high (Grosse, Ghahramani and Adams 2015).
Reverse annealing has the heavier tails, and lacks any mode that the forward run missed. It bounds
and checks the estimate, but is no part of it.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bnnz._diagnostics.report import Check

_MARGIN = 2  # errors, beyond each direction's estimate
_CHANCE = 2  # errors, by which the reverse estimate often leads a sound one
_ERRORS, _ROUNDING = 3.5, 0.02  # by which the directions may differ, and nats on top of that
_WIDEST = 2.5  # nats, which no error can excuse


class Estimate(NamedTuple):
    """One direction's log Z, and its standard error."""

    value: float
    error: float


def log_mean(logs: np.ndarray) -> float:
    """The log of the mean of exp(logs)."""
    return float(logsumexp(logs) - math.log(len(logs)))


def widened_error(forward: Estimate, reverse: Estimate) -> float:
    """The forward error, and any of the reverse estimate's lead that chance does not explain."""
    noise = _CHANCE * math.hypot(forward.error, reverse.error)
    return math.hypot(forward.error, max(0.0, reverse.value - forward.value - noise))


def lag_error(forward: np.ndarray, reverse: np.ndarray, variances: tuple[float, float]) -> float:
    """The least error of the forward replicates' mean Z, given how far they lag the reverse ones.

    Each direction's typical log Z is off by half its variance, so their distance shows the spread
    that a few replicates can hide. `variances` are those of one replicate, by its weights. They
    set what chance allows, and share the rest between the directions.
    """
    if not sum(variances):
        return 0.0
    noise = variances[0] / len(forward) + variances[1] / len(reverse)
    chance = _CHANCE * math.sqrt(noise * math.pi / 2)  # medians are that much noisier than means
    lag = max(0.0, float(np.median(reverse) - np.median(forward)) - chance)
    variance, count = 2 * lag * variances[0] / sum(variances), len(forward)
    # The mean of lognormals is about lognormal (Fenton 1960).
    return math.sqrt(max(0.0, variance + math.log((1 + (count - 1) * math.exp(-variance)) / count)))


def bounds(forward: Estimate, reverse: Estimate) -> tuple[float, float]:
    """They never exclude the forward estimate, or its own margin."""
    upper = max(side.value + _MARGIN * side.error for side in (forward, reverse))
    return forward.value - _MARGIN * forward.error, upper


def check_directions(forward: Estimate, reverse: Estimate, remedy: str) -> Check:
    """Whether annealing back finds the evidence that annealing forward did."""
    gap, error = reverse.value - forward.value, math.hypot(forward.error, reverse.error)
    return Check(
        "directions",
        abs(gap) <= min(_ERRORS * error + _ROUNDING, _WIDEST),
        gap,
        f"Annealing back gives a log Z that differs by {gap:+.2f} ± {error:.2f}.",
        remedy,
    )
