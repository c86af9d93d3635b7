"""Scores of a prediction against held-out targets."""

import contextlib
from typing import Any

import numpy as np

from bnnz._results.mixture import JUST_BELOW
from bnnz._results.prediction import Prediction
from bnnz._tables.labels import Labels

_CALIBRATION_BINS = 10


def score(prediction: Prediction, y: Any) -> dict[str, float]:
    """The scores that `Result.score` describes."""
    return score_rows(prediction, y)[0]


def score_rows(prediction: Prediction, y: Any) -> tuple[dict[str, float], np.ndarray]:
    """The scores, and the log density of each row that is scored."""
    prediction = prediction._given(y)
    seen = prediction._seen(y)
    log_densities, truth = prediction._log_prob(y, seen), targets(prediction, y)
    seen = np.ones(truth.shape, bool) if seen is None else seen.reshape(truth.shape)
    if not seen.any():
        raise ValueError("The model masks every row of y, so there is nothing to score.")
    log_densities = log_densities[seen.reshape(len(seen), -1).any(axis=1)]
    log_density = float(log_densities.mean())
    if prediction.classes is None:
        scores = _regression_scores(prediction, truth, seen)
    else:
        scores = _class_scores(prediction.mean[seen], truth[seen], log_density)
    means = {name: float(value) for name, value in scores.items()}
    return {"log_density": log_density, **means}, log_densities


def given(prediction: Prediction, y: Any) -> Prediction:
    """The prediction to score y against. In a series, it conditions on the earlier rows."""
    return prediction._given(y)


def targets(prediction: Prediction, y: Any) -> np.ndarray:
    """y, checked: in the user's units and the prediction's shape, or as class numbers."""
    encoding, y = prediction._encoding, prediction._rows.pick(y)
    encoded = encoding.encode(y)
    if isinstance(encoding, Labels):
        return encoded.ravel()
    return encoding.read(y).numbers.reshape(encoded.shape)


def counted(prediction: Prediction, y: Any) -> np.ndarray:
    """Which of the `targets` no mask hides."""
    seen, shape = prediction._seen(y), targets(prediction, y).shape
    return np.ones(shape, bool) if seen is None else seen.reshape(shape)


def covered(prediction: Prediction, y: np.ndarray, probs: Any) -> np.ndarray:
    """For each probability, find which entries of y lie in their central interval.

    A censored entry gets the probability that its true value does, given what was observed.
    """
    inside = _inside(prediction, y, probs)
    if (bounds := prediction._mixture.bounds(prediction._encoding.encode(y))) is None:
        return inside

    def cdf(values: np.ndarray) -> np.ndarray:
        is_open = np.isinf(values)
        return np.where(is_open, values > 0, prediction._cdf(np.where(is_open, 0, values)))

    tails = (1 - np.reshape(probs, (-1, *[1] * y.ndim))) / 2
    starts, stops = tails, 1 - tails
    if prediction._mixture.discrete:  # a discrete interval covers more than its nominal probability
        ends = [prediction.interval(prob) for prob in probs]
        starts, stops = np.array([(cdf(low - 1), cdf(high)) for low, high in ends]).swapaxes(0, 1)
    low, high = map(cdf, bounds)
    shared = np.maximum(np.minimum(high, stops) - np.maximum(low, starts), 0)
    return np.where(bounds[0] < bounds[1], shared / np.maximum(high - low, 1e-30), inside)


def _inside(prediction: Prediction, y: np.ndarray, probs: Any) -> np.ndarray:
    if not prediction._mixture.discrete:  # this takes one cdf evaluation, and a quantile takes ten
        with contextlib.suppress(NotImplementedError):
            up_to = prediction._cdf(encoded := prediction._encoding.encode(y))
            below = prediction._cdf(encoded - JUST_BELOW) if prediction._has_point_mass else up_to
            return np.array([np.maximum(1 - 2 * up_to, 2 * below - 1) <= prob for prob in probs])
    return np.array([(low <= y) & (y <= high) for low, high in map(prediction.interval, probs)])


def by_confidence(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Bin the rows by their top class probability.

    For each non-empty bin, return the number of rows, the sum of that probability, and the number
    of correct predictions.
    """
    sums = _binned(probabilities, y)
    return sums[:, sums[0] > 0]


def overconfidence(prediction: Prediction, y: Any) -> np.ndarray:
    """In each bin, the sum of the top probabilities minus the number of correct predictions.

    These can be summed over folds.
    """
    seen = counted(prediction, y)
    return np.subtract(*_binned(prediction.mean[seen], targets(prediction, y)[seen])[1:])


def _binned(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    parts = np.ones(len(y)), confidence, correct
    return np.array([np.bincount(bins, part, _CALIBRATION_BINS) for part in parts])


def _regression_scores(prediction: Prediction, y: np.ndarray, seen: np.ndarray) -> dict[str, Any]:
    bounds = prediction._mixture.bounds(prediction._encoding.encode(y))
    exact = seen if bounds is None else seen & (bounds[0] == bounds[1])
    residuals, count = (y - prediction.mean)[exact], exact.sum() or np.nan
    return {
        "mse": np.sum(residuals**2) / count,
        "mse_error": 2 * np.linalg.norm(residuals * prediction.epistemic_std[exact]) / count,
        "coverage_90": covered(prediction, y, [0.9])[0, seen].mean(),
    }


def _class_scores(probabilities: np.ndarray, y: np.ndarray, log_density: float) -> dict[str, Any]:
    _, confidence, correct = by_confidence(probabilities, y)
    indicators = y[:, None] == np.arange(probabilities.shape[1])
    return {
        "accuracy": correct.sum() / len(y),
        "cross_entropy": -log_density,
        "brier": np.sum((probabilities - indicators) ** 2, axis=1).mean(),
        "ece": np.abs(correct - confidence).sum() / len(y),
    }
