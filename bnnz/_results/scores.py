"""Scores of a prediction against held-out targets."""

from typing import Any

import numpy as np

from bnnz._core import tables
from bnnz._core.encoding import Labels
from bnnz._results.prediction import Prediction

_CALIBRATION_BINS = 10


def score(prediction: Prediction, y: Any) -> dict[str, float]:
    """The scores that `Result.score` describes."""
    log_density, encoding = float(prediction.log_prob(y).mean()), prediction._encoding
    if isinstance(encoding, Labels):
        scores = _class_scores(prediction.mean, encoding.encode(y).ravel(), log_density)
    else:
        targets = tables.as_numbers("y", tables.match_columns("y", y, encoding.columns))
        scores = _regression_scores(prediction, targets.reshape(prediction.mean.shape))
    return {"log_density": log_density, **{name: float(value) for name, value in scores.items()}}


def _regression_scores(prediction: Prediction, y: np.ndarray) -> dict[str, Any]:
    residuals = y - prediction.mean
    lower, upper = prediction.interval(0.9)
    return {
        "mse": np.mean(residuals**2),
        "mse_error": 2 * np.linalg.norm(residuals * prediction.epistemic_std) / y.size,
        "coverage_90": np.mean((lower <= y) & (y <= upper)),
    }


def _class_scores(probabilities: np.ndarray, y: np.ndarray, log_density: float) -> dict[str, Any]:
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    indicators = y[:, None] == np.arange(probabilities.shape[1])
    return {
        "accuracy": correct.mean(),
        "cross_entropy": -log_density,
        "brier": np.sum((probabilities - indicators) ** 2, axis=1).mean(),
        "ece": np.abs(np.bincount(bins, correct - confidence)).sum() / len(y),
    }
