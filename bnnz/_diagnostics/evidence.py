"""Diagnostics and checks that the evidence backends share."""

import numpy as np
from scipy import stats
from scipy.special import softmax

from bnnz._diagnostics.directions import log_mean
from bnnz._diagnostics.report import Check

# A replicate this many nats below the best has found only a floor of the likelihood.
FLOOR_DEPTH = 1000
_FALSE_ALARMS = 1e-3
_USE_FLOAT64 = "Use float64: call jax.config.update('jax_enable_x64', True) before fitting."
# The largest sd of one replicate's log Z, in nats, that its weights may imply. The limit is lower
# for coarse stages, whose weights have long tails and so understate the sd.
_MOST_SPREAD, _MOST_COARSE_SPREAD, _COARSE_BELOW = 1.25, 0.5, 0.97
_LEAST_SHIFT = 0.02  # nats, which change no model's weight by more than 2%
# Nats: even as a smooth tilt of the posterior, this moves a mean by only 0.2 sd.
_MOST_SCATTER = 0.2


def effective_size(weights: np.ndarray) -> float:
    """Kish's effective number of points, for weights that sum to 1."""
    return float(1 / np.sum(weights**2))


def kl_divergence(log_likelihood: np.ndarray, weights: np.ndarray, log_evidence: float) -> float:
    """The Kullback-Leibler divergence of the posterior from the prior, in nats."""
    kept = weights > 0
    return float(np.sum(weights[kept] * (log_likelihood[kept] - log_evidence)))


def scatter(replicates: np.ndarray) -> float:
    """The standard error of the mean of independent estimates of log Z.

    If some found no likelihood at all, or only a floor far below, it is the relative error
    of their mean Z instead.
    """
    if replicates.min() < replicates.max() - FLOOR_DEPTH:
        replicates = len(replicates) * softmax(replicates)
    return float(np.std(replicates, ddof=1) / np.sqrt(len(replicates)))


def shortfall(replicates: np.ndarray, merged: float, ideal_error: float) -> float:
    """How far the merged log Z lies below the log of the runs' mean Z, beyond what is expected.

    A run that loses a mode underestimates Z. One that keeps the mode compensates in the mean of Z,
    but not in the mean of log Z.
    """
    expected = (len(replicates) - 1) * ideal_error**2 / 2
    return max(0.0, log_mean(replicates) - merged - expected)


def check_replicates(replicates: np.ndarray, ideal_error: float, remedy: str) -> Check:
    """Whether replicates agree about as well as perfectly mixed ones would.

    Moves are never perfect, and the quoted error follows the scatter, so a moderate excess passes,
    as do replicates whose standard deviation is under half a nat.
    A large one means that replicates found different modes, and that all may have missed others.
    """
    count, seen = len(replicates), scatter(replicates)
    by_chance = ideal_error * np.sqrt(stats.chi2.isf(0.01, count - 1) / (count - 1))
    allowed = by_chance + min(by_chance, 0.5)
    return Check(
        "replicates",
        seen <= max(allowed, 0.5 / np.sqrt(count)),
        seen,
        f"The scatter of {count} independent replicates gives log Z a standard error of "
        f"{seen:.2f}. Perfect mixing would give {ideal_error:.2f}.",
        remedy,
    )


def check_weights(spread: float, target_ess: float, remedy: str) -> Check:
    """Check that the importance weights are even enough for a replicate's Z to be near its mean.

    Otherwise rare large values dominate that mean, and the replicates agree on too low an estimate.
    """
    finding = (
        f"The variation of the importance weights implies a standard deviation of {spread:.2f} "
        "for one replicate's log Z."
    )
    most = _MOST_COARSE_SPREAD if target_ess < _COARSE_BELOW else _MOST_SPREAD
    return Check("weights", spread <= most, spread, finding, remedy)


def check_insertion(p_value: float, remedy: str) -> Check:
    """Whether new live points look like independent draws from the constrained prior."""
    finding = (
        f"A test that the insertion ranks of new live points are uniform gives p = {p_value:.2g}."
    )
    return Check("insertion", p_value >= _FALSE_ALARMS, p_value, finding, remedy)


def check_depth(unexplored: float) -> Check:
    """Whether a nested run went deep enough to pass the bulk of the posterior."""
    return Check(
        "depth",
        unexplored <= 0.02,
        unexplored,
        f"The final live points carry {unexplored:.1%} of the posterior weight.",
        "The run stopped too early for this temperature. Fit at the lowest temperature that you "
        "need, and use result.retemper for the higher ones.",
    )


def check_effective_size(size: float) -> Check:
    """Whether enough points carry the weight after reweighting."""
    return Check(
        "effective_size",
        size >= 100,
        size,
        f"After reweighting, the effective sample size is {size:.0f}.",
        "That is too small. Raise num_live, or fit the model at this temperature.",
    )


def check_nans(count: int) -> Check:
    """Whether the likelihood was a number wherever the prior has mass."""
    return Check(
        "nan",
        count == 0,
        count,
        f"The log-likelihood or its gradient was NaN at {count} points.",
        "Points with a NaN likelihood were given zero likelihood. Look for the logarithm or "
        "square root of a negative number, or for a negative scale, including in the unused "
        "branch of a jnp.where.",
    )


def check_precision(log_likelihood: np.ndarray, weights: np.ndarray, dtype: np.dtype) -> Check:
    """Whether the working precision resolves the log-likelihood over the posterior."""
    spacing = float(np.spacing(np.abs(log_likelihood[np.argmax(weights)]).astype(dtype)))
    return Check(
        "precision",
        spacing <= 0.01,
        spacing,
        f"Near the posterior's log-likelihood, adjacent {np.dtype(dtype)} numbers are "
        f"{spacing:.1g} apart.",
        _USE_FLOAT64,
    )


def check_rounding(errors: np.ndarray, log_evidence_error: float | None) -> Check:
    """Check that rounding errors at some posterior points are too small to matter.

    Their standard deviation distorts the posterior, and their mean shifts log Z.
    """
    with np.errstate(invalid="ignore"):
        shift, spread = float(errors.mean()), float(errors.std())
    allowed = np.inf if log_evidence_error is None else max(_LEAST_SHIFT, log_evidence_error / 2)
    return Check(
        "precision",
        abs(shift) <= allowed and spread <= _MOST_SCATTER,
        float(np.hypot(shift, spread)),
        f"Compared with float64, rounding changes the log-likelihood by {shift:+.2g} on average, "
        f"with a standard deviation of {spread:.2g}.",
        _USE_FLOAT64,
    )
