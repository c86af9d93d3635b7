"""Figures and checks that the evidence backends share."""

import numpy as np
from scipy import stats
from scipy.special import softmax

from bnnz._diagnostics.directions import log_mean
from bnnz._diagnostics.report import Check

FLOOR_DEPTH = 1000  # nats below the best, at which a replicate has found only a floor
_FALSE_ALARMS = 1e-3
_USE_FLOAT64 = "Use float64: call jax.config.update('jax_enable_x64', True) before fitting."
# The sd of one replicate's log Z, in nats, that its weights may imply. Coarse stages have weights
# with long tails, which imply too little.
_MOST_SPREAD, _MOST_COARSE_SPREAD, _COARSE_BELOW = 1.25, 0.5, 0.97
_LEAST_SHIFT = 0.02  # nats, which change no model's weight by more than 2%
_MOST_SCATTER = 0.2  # nats: were it all a smooth tilt, it would move a mean by as many sds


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
    """How far a merger of nested runs lies below their mean Z, beyond what perfect runs would.

    A run that loses a mode is low, and one that keeps it makes up for that in Z, but not in log Z.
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
        f"The scatter of {count} independent replicates gives an error of {seen:.2f}, where "
        f"perfect mixing would give {ideal_error:.2f}.",
        remedy,
    )


def check_weights(spread: float, target_ess: float, remedy: str) -> Check:
    """Whether importance weights are even enough for a replicate's Z to be near its mean.

    Otherwise that mean rests on rare large values, and replicates agree on a figure that is low.
    """
    finding = f"The particles' uneven weights give one replicate's log Z an sd of {spread:.2f}."
    most = _MOST_COARSE_SPREAD if target_ess < _COARSE_BELOW else _MOST_SPREAD
    return Check("weights", spread <= most, spread, finding, remedy)


def check_insertion(p_value: float, remedy: str) -> Check:
    """Whether new live points look like independent draws from the constrained prior."""
    finding = f"The ranks of new live points fit a uniform distribution with p = {p_value:.2g}."
    return Check("insertion", p_value >= _FALSE_ALARMS, p_value, finding, remedy)


def check_depth(unexplored: float) -> Check:
    """Whether a nested run went deep enough to pass the bulk of the posterior."""
    return Check(
        "depth",
        unexplored <= 0.02,
        unexplored,
        f"The final live points carry {unexplored:.1%} of the weight.",
        "The run stopped too early for this temperature. Fit at the coldest temperature that you "
        "need, and retemper to the warmer ones.",
    )


def check_effective_size(size: float) -> Check:
    """Whether enough points carry the weight after reweighting."""
    return Check(
        "effective_size",
        size >= 100,
        size,
        f"The weight rests on {size:.0f} effective points.",
        "That is too few. Raise num_live, or fit at this temperature.",
    )


def check_nans(count: int) -> Check:
    """Whether the likelihood was a number wherever the prior has mass."""
    return Check(
        "nan",
        count == 0,
        count,
        f"The log-likelihood or its gradient was NaN at {count} points.",
        "Points with a NaN likelihood were given zero likelihood. Look for a log, root or scale "
        "of a negative number, or for such a one in the unused branch of a jnp.where.",
    )


def check_precision(log_likelihood: np.ndarray, weights: np.ndarray, dtype: np.dtype) -> Check:
    """Whether the working precision resolves the log-likelihood over the posterior."""
    spacing = float(np.spacing(np.abs(log_likelihood[np.argmax(weights)]).astype(dtype)))
    return Check(
        "precision",
        spacing <= 0.01,
        spacing,
        f"Neighbouring {np.dtype(dtype)} log-likelihoods differ by {spacing:.1g}.",
        _USE_FLOAT64,
    )


def check_rounding(errors: np.ndarray, log_evidence_error: float | None) -> Check:
    """Whether rounding, at some posterior points, leaves the posterior and any evidence alone.

    Its scatter distorts the posterior, and its mean shifts log Z.
    """
    with np.errstate(invalid="ignore"):
        shift, spread = float(errors.mean()), float(errors.std())
    allowed = np.inf if log_evidence_error is None else max(_LEAST_SHIFT, log_evidence_error / 2)
    return Check(
        "precision",
        abs(shift) <= allowed and spread <= _MOST_SCATTER,
        float(np.hypot(shift, spread)),
        f"Rounding changes the log-likelihood by {shift:+.2g}, with a scatter of {spread:.2g}.",
        _USE_FLOAT64,
    )
