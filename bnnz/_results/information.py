"""The entropy of a prediction, and the part of it that is due to posterior uncertainty."""

import contextlib
from typing import Any

import numpy as np
from scipy.special import entr, ndtr, softmax

from bnnz._results import quantiles

# The quadrature nodes are at these normal scores and their negatives.
_SCORES = np.arange(0.125, 3.7, 0.25)
_MOST_DISAGREEMENT = 0.05  # nats
_NUM_SAMPLES, _BATCH = 2000, 100


def of_classes(mixture: Any) -> np.ndarray:
    """Each row's entropy and mutual information, exactly."""
    mean, expected = 0.0, 0.0
    for weights, (probabilities, _) in mixture.weighted_moments():
        probabilities = probabilities.astype(float)
        mean += np.tensordot(weights, probabilities, 1)
        expected += weights @ entr(probabilities).sum(axis=-1)
    entropy = entr(mean).sum(axis=-1)
    return np.array([entropy, np.maximum(entropy - expected, 0)])


def of_values(mixture: Any, encoding: Any) -> np.ndarray:
    """Each row's entropy and mutual information for a numeric y, as predictive expectations.

    The mutual information is the expected Kullback-Leibler divergence of the posterior given y from
    the current posterior. That form needs no difference of entropies, and is never negative.
    """
    found = np.full((2, mixture.shape[0]), np.nan)
    if encoding.point_masses is None and not mixture.discrete and len(mixture.shape) == 1:
        with contextlib.suppress(NotImplementedError):
            found = _by_quadrature(mixture, encoding)
    if not np.isnan(found).any():
        return found
    draws = (y for seed in range(_NUM_SAMPLES // _BATCH) for y in mixture.sample(_BATCH, seed))
    sampled = sum(_integrands(mixture, encoding, y) for y in draws) / _NUM_SAMPLES
    return np.where(np.isnan(found), sampled, found)


def _by_quadrature(mixture: Any, encoding: Any) -> np.ndarray:
    """Integrate by the trapezoid rule on the normal scores of y.

    The result is NaN where the odd and the even nodes give different answers. That happens if the
    prediction has separate modes, between which the integrand is not smooth.
    """
    pairs = [quantiles.of_values(mixture, (ndtr(-z), ndtr(z)), False) for z in _SCORES]
    nodes = [low for low, _ in pairs[::-1]] + [high for _, high in pairs]
    values = np.array([_integrands(mixture, encoding, y) for y in nodes])
    log_weights = -(np.concatenate([_SCORES[::-1], _SCORES]) ** 2) / 2
    odd, even = (np.tensordot(softmax(log_weights[i::2]), values[i::2], 1) for i in range(2))
    return np.where(np.abs(odd - even).max(axis=0) < _MOST_DISAGREEMENT, (odd + even) / 2, np.nan)


def _integrands(mixture: Any, encoding: Any, y: np.ndarray) -> np.ndarray:
    """Minus the log density of y, and the KL divergence by which y would move the posterior."""
    log_density, mean_log_density = np.full(len(y), -np.inf), np.zeros(len(y))
    for weights, terms in mixture.weighted_log_probs(y, np.ones(mixture.shape, bool)):
        terms = np.maximum(np.nan_to_num(terms.astype(float), nan=-np.inf), -1e30)
        peak = terms.max(axis=0)
        ratios = np.exp(terms - peak)
        log_sum = np.logaddexp(log_density, peak + np.log(weights @ ratios))
        mean_log_density *= np.exp(log_density - log_sum)
        mean_log_density += np.exp(peak - log_sum) * (weights @ (ratios * terms))
        log_density = log_sum
    in_units = log_density + encoding.log_jacobians(encoding.is_continuous(y))
    return np.array([-in_units, np.maximum(mean_log_density - log_density, 0)])
