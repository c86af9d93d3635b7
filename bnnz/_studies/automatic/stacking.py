"""The weights under which a mixture of models best predicts held-out rows."""

import numpy as np
from scipy.special import softmax

_NUM_ITERATIONS = 200


def stacking_weights(log_densities: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """From each model's log density of each row (Yao, Vehtari, Simpson and Gelman 2018)."""
    weights = np.full(len(log_densities), 1 / len(log_densities))
    log_densities = np.maximum(np.nan_to_num(log_densities, nan=-np.inf), -1e30)
    log_densities -= log_densities.max(axis=0)
    for _ in range(_NUM_ITERATIONS):  # expectation maximisation, of a concave function
        shares = softmax(log_densities + np.log(weights + 1e-30)[:, None], axis=0)
        weights = np.average(shares, axis=1, weights=row_weights)
    return weights
