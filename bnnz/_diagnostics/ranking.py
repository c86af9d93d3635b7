"""How far the errors of several evidences make their ranking uncertain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from bnnz._diagnostics.report import Check

_NUM_DRAWS = 10_000
NOISE = 2.0  # combined standard errors
# Fits that are repeated until one model leads get several chances to lead by luck. With this many
# standard errors, the overall probability of a false lead is about that of a single fit.
REPEATED_NOISE = 2.7


def model_weights(values: np.ndarray, errors: np.ndarray) -> dict[str, np.ndarray]:
    """Models' weights and their uncertainty, from log evidences in descending order.

    The errors are assumed to be normal and independent. They are propagated by simulation, because
    the weights are far from linear in them.
    """
    noise = np.random.default_rng(0).standard_normal((_NUM_DRAWS // 2, len(values)))
    draws = values + errors * np.concatenate([noise, -noise])
    weights, best = softmax(draws, axis=1), draws == draws.max(axis=1, keepdims=True)
    close = abs(values - values[:, None]) <= NOISE * np.hypot(errors, errors[:, None])
    return {
        "weight": softmax(values),
        "weight_error": weights.std(axis=0),
        "probability_best": np.mean(best / best.sum(axis=1, keepdims=True), axis=0),
        "within_noise": close.sum(axis=1) > 1,
    }


def rivals(values: np.ndarray, errors: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Which of the later models could overtake the first, where fits are being repeated."""
    return _margins(values, errors, bounds, REPEATED_NOISE).min(axis=0) <= 0


def check_ranking(
    names: Sequence[Any],
    values: np.ndarray,
    errors: np.ndarray,
    bounds: np.ndarray | None = None,
    num_errors: float = NOISE,
) -> Check:
    """Check that the first of these descending evidences is significantly above every other.

    `bounds` has a row of lower bounds and a row of upper bounds, with NaN where there are none.
    """
    if len(values) == 1:
        return Check("ranking", True, np.inf, f"{names[0]!r} is the only model.", "")
    by_errors, by_bounds = margins = _margins(values, errors, bounds, num_errors)
    is_noise, count = by_errors.min() <= 0, int(np.sum(margins.min(axis=0) <= 0))
    other = 1 + int(np.argmin(by_errors if is_noise or not count else by_bounds))
    gap, noise = values[0] - values[other], np.hypot(errors[0], errors[other])
    finding = f"{names[0]!r} leads {names[other]!r} by {gap:.2f} ± {noise:.2f}"
    if is_noise:
        finding = f"The ranking is within noise: {finding}"
    elif count and bounds is not None:
        finding = (
            f"The bounds cannot settle the ranking: {finding}, but its lower bound, "
            f"{bounds[0, 0]:.2f}, is below the other model's upper bound, {bounds[1, other]:.2f}"
        )
    return Check(
        "ranking",
        not count,
        float(gap),
        finding + (f". In all, {count} models could overtake it." if count > 1 else "."),
        "Average over the models with an ensemble. To tell them apart, give compare a "
        "time_limit, which lets it spend up to 64 times the effort, or set a smaller "
        "target_error in Nested or SMC.",
    )


def _margins(
    values: np.ndarray, errors: np.ndarray, bounds: np.ndarray | None, num_errors: float
) -> np.ndarray:
    """The first's lead over each other model: beyond their noise, and between their bounds."""
    by_errors = values[0] - values[1:] - num_errors * np.hypot(errors[0], errors[1:])
    by_bounds = by_errors if bounds is None else bounds[0, 0] - bounds[1, 1:]
    return np.array([by_errors, np.where(np.isnan(by_bounds), np.inf, by_bounds)])
