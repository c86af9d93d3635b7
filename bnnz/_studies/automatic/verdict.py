"""The checks of an automatic estimator, which are about its predictions alone."""

import numpy as np

from bnnz._diagnostics.report import PREDICTIONS, Check
from bnnz._results.mixture import Summary

_ERRORS = 3  # standard errors by which a figure must miss its limit, to fail
# The chains of one fold are surer than all the chains together, so they get some allowance.
_LEAST_COVERAGE, _MOST_OVERCONFIDENCE = 0.8, 0.05
# The squared error may be this multiple of ridge regression's, plus this much in encoded units.
_MOST_ERROR_RATIO, _NEGLIGIBLE_ERROR = 1.2, 0.01
_MOST_DRIFT = 0.3  # nats, which would change an interval's width by a third


def settled(log_likelihoods: np.ndarray, remedy: str) -> Check:
    """Whether the fit has stopped changing, from one value's mean log-likelihood by chain and draw.

    Chains that keep to different fits are no fault, since the prediction averages over them.
    """
    first, second = (half.mean() for half in np.array_split(log_likelihoods, 2, axis=1))
    finding = (
        f"From the first half of the run to the second, the log-likelihood changes by "
        f"{second - first:+.2f} a row."
    )
    return Check(PREDICTIONS, abs(second - first) <= _MOST_DRIFT, second - first, finding, remedy)


def coverage(held_out: Summary, y: np.ndarray, weights: np.ndarray, remedy: str) -> Check:
    """Whether the 90% intervals hold about their share of the held-out rows."""
    inside = (held_out.up_to >= 0.05) & (held_out.below <= 0.95)
    seen = ~np.isnan(y.reshape(len(y), -1))
    shares = np.sum(inside.reshape(seen.shape) & seen, axis=1) / np.maximum(seen.sum(axis=1), 1)
    share, error = _mean_and_error(shares, weights * seen.any(axis=1))
    finding = f"The 90% intervals cover {share:.0%} of the held-out rows."
    return Check("coverage", share + _ERRORS * error >= _LEAST_COVERAGE, share, finding, remedy)


def confidence(held_out: Summary, y: np.ndarray, weights: np.ndarray, remedy: str) -> Check:
    """Whether the likeliest class is right about as often as its probability says."""
    is_right = held_out.mean.argmax(axis=1) == y
    excess, error = _mean_and_error(held_out.mean.max(axis=1) - is_right, weights)
    accuracy = np.average(is_right, weights=weights)
    finding = (
        f"On held-out rows, the likeliest class has a mean probability of {accuracy + excess:.0%}, "
        f"and is right in {accuracy:.0%}."
    )
    return Check(
        "confidence", excess - _ERRORS * error <= _MOST_OVERCONFIDENCE, excess, finding, remedy
    )


def accuracy(errors: np.ndarray, reference: np.ndarray, weights: np.ndarray, remedy: str) -> Check:
    """Whether each row's held-out squared error is, on average, not far above the reference's."""
    excess, error = _mean_and_error(errors - _MOST_ERROR_RATIO * reference, weights)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = (weights @ errors) / (weights @ reference)
    finding = f"On held-out rows, the squared error is {ratio:.2g} times ridge regression's."
    return Check(
        "accuracy", not excess - _ERRORS * error > _NEGLIGIBLE_ERROR, ratio, finding, remedy
    )


def _mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    shares = weights / weights.sum()
    mean = float(shares @ values)
    return mean, float(np.linalg.norm(shares * (values - mean)))
