"""The entropy of a prediction, and the part of it that is due to the posterior."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import entr, ndtr, softmax

from bnnz._results import quantiles

# The normal scores of the nodes, with their negatives.
_SCORES = np.arange(0.125, 3.7, 0.25)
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
    """Likewise for a y of numbers, as means over its predictive distribution.

    The mutual information is the mean Kullback-Leibler divergence of the posterior, once y is seen,
    from the present one. That needs no difference of entropies, and is never negative.
    """
    total, seen = np.zeros((2, mixture.shape[0])), np.ones(mixture.shape, bool)
    for share, y in _nodes(mixture, is_smooth=encoding.point_masses is None):
        log_density, mean_log_density = np.full(len(y), -np.inf), np.zeros(len(y))
        for weights, terms in mixture.weighted_log_probs(y, seen):
            terms = np.maximum(np.nan_to_num(terms.astype(float), nan=-np.inf), -1e30)
            peak = terms.max(axis=0)
            ratios = np.exp(terms - peak)
            log_sum = np.logaddexp(log_density, peak + np.log(weights @ ratios))
            mean_log_density *= np.exp(log_density - log_sum)
            mean_log_density += np.exp(peak - log_sum) * (weights @ (ratios * terms))
            log_density = log_sum
        in_units = log_density + encoding.log_jacobians(encoding.is_continuous(y))
        total += share * np.array([-in_units, np.maximum(mean_log_density - log_density, 0)])
    return total


def _nodes(mixture: Any, is_smooth: bool) -> Iterator[tuple[float, np.ndarray]]:
    """Weighted values of y: quantiles if each row is one continuous number, and otherwise draws."""
    if is_smooth and not mixture.discrete and len(mixture.shape) == 1:
        try:
            pairs = [quantiles.of_values(mixture, (ndtr(-z), ndtr(z)), False) for z in _SCORES]
        except NotImplementedError:
            pass
        else:
            yield from zip(
                np.repeat(softmax(-(_SCORES**2) / 2) / 2, 2), np.concatenate(pairs), strict=True
            )
            return
    for seed in range(_NUM_SAMPLES // _BATCH):
        yield from ((1 / _NUM_SAMPLES, y) for y in mixture.sample(_BATCH, seed))
