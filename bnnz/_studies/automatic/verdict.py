"""The checks of an automatic estimator, which are about its predictions alone."""

import dataclasses

import numpy as np

from bnnz._backends.base import Outcome
from bnnz._core.errors import SamplingWarning, warn
from bnnz._diagnostics.report import PREDICTIONS, Check
from bnnz._studies.automatic import ridge
from bnnz._studies.automatic.held_out import HeldOut

_ERRORS = 3  # standard errors by which a figure must miss its limit, to fail
# One fold's short chain gives much narrower intervals than all the final chains together. On a wide
# table its intervals can cover two thirds of the rows where theirs cover 90%.
_LEAST_COVERAGE, _MOST_OVERCONFIDENCE = 0.6, 0.05
# The squared error may be this multiple of ridge regression's, plus this much in encoded units.
_MOST_ERROR_RATIO, _NEGLIGIBLE_ERROR = 1.2, 0.01
_WILD_ERROR_RATIO = 4
_MOST_DRIFT = 0.3  # nats, which would change an interval's width by a third


def checks(
    log_likelihoods: np.ndarray, held_out: HeldOut, inputs: np.ndarray, effort: float
) -> tuple[Check, ...]:
    """Check the final run for drift, and the held-out predictions for calibration and accuracy.

    Args:
        log_likelihoods: The mean over the values of y, by chain and draw of the final run.
        inputs: The inputs of the held-out rows, for ridge regression.
    """
    remedy = f"Set warm_start=True and effort={max(1, 4 * effort):g}, and fit again."
    return (
        _settled(log_likelihoods, effort, remedy),
        (_confidence if held_out.has_classes else _coverage)(held_out, remedy),
        _accuracy(held_out, inputs, remedy),
    )


def judged_by(found: tuple[Check, ...], outcome: Outcome) -> Outcome:
    """Return the outcome with these checks in place of the sampler's.

    The sampler's differences in prediction are removed too. Otherwise `Ensemble` would make its own
    check from them.
    """
    figures = {name: value for name, value in outcome.diagnostics.items() if "gap_" not in name}
    return dataclasses.replace(outcome, checks=found, diagnostics=figures)


def warn_if_failed(found: tuple[Check, ...]) -> None:
    """One warning, with the remedy that all the checks share."""
    if failed := [check for check in found if not check.ok]:
        findings = " ".join(check.finding for check in failed)
        warn(f"The predictions failed a check. {findings} {failed[0].remedy}", SamplingWarning)


def _settled(log_likelihoods: np.ndarray, effort: float, remedy: str) -> Check:
    """Whether the fit has stopped changing.

    A short run changes little even if it has far to go, so its limit is lower. Chains that keep to
    different fits are no fault, since the prediction averages over them.
    """
    first, second = (half.mean(axis=1) for half in np.array_split(log_likelihoods, 2, axis=1))
    drift, error = _mean_and_error(second - first, np.ones(len(first)))
    finding = (
        "From the first half of the run to the second, the log-likelihood changes by "
        f"{drift:+.2f} per value of y."
    )
    is_settled = abs(drift) - error <= _MOST_DRIFT * min(1.0, effort) ** 0.5
    return Check(PREDICTIONS, is_settled, drift, finding, remedy)


def _coverage(held_out: HeldOut, remedy: str) -> Check:
    """Whether the 90% intervals hold about their share of the held-out rows."""
    summary, seen = held_out.summary, ~np.isnan(held_out.truth)
    inside = ((summary.up_to >= 0.05) & (summary.below <= 0.95)).reshape(seen.shape)
    shares = np.sum(inside & seen, axis=1) / np.maximum(seen.sum(axis=1), 1)
    share, error = _mean_and_error(shares, held_out.weights * seen.any(axis=1))
    finding = f"The 90% intervals cover {share:.0%} of the held-out rows."
    return Check("coverage", share + _ERRORS * error >= _LEAST_COVERAGE, share, finding, remedy)


def _confidence(held_out: HeldOut, remedy: str) -> Check:
    """Whether the likeliest class is right about as often as its probability says."""
    is_right = held_out.mean.argmax(axis=1) == held_out.y
    excess, error = _mean_and_error(held_out.mean.max(axis=1) - is_right, held_out.weights)
    share = np.average(is_right, weights=held_out.weights)
    finding = (
        "On held-out rows, the most probable class has a mean probability of "
        f"{share + excess:.0%}, and is correct for {share:.0%} of the rows."
    )
    is_honest = excess - _ERRORS * error <= _MOST_OVERCONFIDENCE
    return Check("confidence", is_honest, excess, finding, remedy)


def _accuracy(held_out: HeldOut, inputs: np.ndarray, remedy: str) -> Check:
    """Whether the mean's squared error is not far above that of ridge regression."""
    seen, weights = ~np.isnan(truth := held_out.truth), held_out.weights
    truth = np.where(seen, truth, held_out.mean)
    errors = held_out.squared_errors
    reference = np.sum(ridge.squared_residuals(inputs, truth), axis=1, where=seen)
    excess, error = _mean_and_error(errors - _MOST_ERROR_RATIO * reference, weights)
    floor = _NEGLIGIBLE_ERROR**2 * weights.sum()
    ratio = (weights @ errors + floor) / (weights @ reference + floor)
    finding = f"On held-out rows, the squared error is {ratio:.2f} times that of ridge regression."
    # A few wild predictions make the standard error as large as the excess, however large that is.
    allowance = _ERRORS * error * (ratio <= _WILD_ERROR_RATIO)
    return Check("accuracy", excess - allowance <= _NEGLIGIBLE_ERROR, ratio, finding, remedy)


def _mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    shares = weights / weights.sum()
    mean = float(shares @ values)
    return mean, float(np.linalg.norm(shares * (values - mean)))
