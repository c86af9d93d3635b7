"""Bounds on log Z, and an estimate, from the work of forward and reverse annealing.

A forward chain that starts where the likelihood is zero has a work of minus infinity. No reverse
chain can end there, so the reverse chains estimate Z divided by the prior probability that the
likelihood is nonzero.
"""

import math

import numpy as np
from scipy import optimize, stats
from scipy.special import expit, logsumexp

_GROUP = 8
_CONFIDENCE = 0.975


def bounds(forward: np.ndarray, reverse: np.ndarray) -> tuple[float, float]:
    """A lower and an upper bound, each of which holds with a confidence of 97.5%.

    By Jensen's inequality the log of a group's mean exp(work) is on average below log Z, and
    likewise above it in reverse. Groups are tighter than single chains, and ignore a stuck one.
    """
    log_share, share_error = _support(forward)
    lower, lower_margin = _group_mean(forward[np.isfinite(forward)], share_error)
    upper, upper_margin = _group_mean(-reverse, share_error)
    return log_share + lower - lower_margin, log_share - upper + upper_margin


def acceptance_ratio(forward: np.ndarray, reverse: np.ndarray) -> tuple[float, float, float]:
    """Bennett's (1976) estimate of log Z, its standard error, and the overlap that it rests on.

    The overlap counts the chains whose work could as well have come from the other direction.
    """
    log_share, share_error = _support(forward)
    forward = forward[np.isfinite(forward)]
    work, odds = np.concatenate([forward, reverse]), math.log(len(reverse) / len(forward))

    def is_reverse(log_evidence: float) -> np.ndarray:
        return expit(work - log_evidence + odds)

    estimate = optimize.brentq(
        lambda z: is_reverse(z).sum() - len(reverse), work.min() - 1, work.max() + 1, maxiter=1000
    )
    chance = is_reverse(estimate)
    information = max(float(chance @ (1 - chance)), 1e-12)
    variance = max(0.0, 1 / information - 1 / len(forward) - 1 / len(reverse))
    return estimate + log_share, math.sqrt(variance + share_error**2), 4 * information


def _support(forward: np.ndarray) -> tuple[float, float]:
    """The log prior probability that the likelihood is nonzero, and its standard error."""
    count = int(np.isfinite(forward).sum())
    return math.log(count / len(forward)), math.sqrt(1 / count - 1 / len(forward))


def _group_mean(work: np.ndarray, other_error: float) -> tuple[float, float]:
    """The mean over groups of the log of the mean exp(work), and its margin of error."""
    groups = np.array_split(work, min(len(work), max(4, len(work) // _GROUP)))
    values = np.array([logsumexp(group) - math.log(len(group)) for group in groups])
    error = math.hypot(values.std(ddof=1) / math.sqrt(len(values)), other_error)
    return float(values.mean()), float(stats.t.ppf(_CONFIDENCE, len(values) - 1)) * error
