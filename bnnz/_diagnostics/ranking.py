"""What the errors of several evidences leave of their ranking."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from bnnz._diagnostics.report import Check

_NUM_DRAWS = 10_000
_NOISE = 2.0  # combined errors


def weigh(values: np.ndarray, errors: np.ndarray) -> dict[str, np.ndarray]:
    """Models' weights and their uncertainty, from log evidences in descending order.

    The errors are taken as normal and independent. Weights are far from linear in them, so they
    are carried by simulation.
    """
    noise = np.random.default_rng(0).standard_normal((_NUM_DRAWS // 2, len(values)))
    draws = values + errors * np.concatenate([noise, -noise])
    weights, best = softmax(draws, axis=1), draws == draws.max(axis=1, keepdims=True)
    close = abs(values - values[:, None]) <= _NOISE * np.hypot(errors, errors[:, None])
    return {
        "weight": softmax(values),
        "weight_error": weights.std(axis=0),
        "probability_best": np.mean(best / best.sum(axis=1, keepdims=True), axis=0),
        "within_noise": close.sum(axis=1) > 1,
    }


def check_ranking(names: Sequence[Any], values: np.ndarray, errors: np.ndarray) -> Check:
    """Whether the first of these descending evidences is clear of every other."""
    gaps, noise = values[0] - values[1:], np.hypot(errors[0], errors[1:])
    if not len(gaps):
        return Check("ranking", True, np.inf, f"{names[0]!r} is the only model.", "")
    rivals = [name for name, near in zip(names[1:], gaps <= _NOISE * noise, strict=True) if near]
    nearest = int(np.argmin(gaps - _NOISE * noise))
    lead = (
        f"{names[0]!r} leads {names[1 + nearest]!r} by {gaps[nearest]:.2f} ± {noise[nearest]:.2f}"
    )
    others = f". In all, {len(rivals)} models could overtake it" if len(rivals) > 1 else ""
    return Check(
        "ranking",
        not rivals,
        float(gaps[nearest]),
        f"The ranking is within noise: {lead}{others}." if rivals else f"{lead}.",
        "Use the ensemble, or set a smaller target_error to tell them apart.",
    )
