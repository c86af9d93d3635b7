"""The weights under which a mixture of models best predicts held-out rows."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from bnnz._studies.automatic.held_out import HeldOut

_NUM_ITERATIONS = 200  # too few to reach the optimum, so that similar members share the weight
_MOST_ERROR_RATIO = 1.5  # of a member's mean squared error to the best one's


def member_weights(members: Sequence[HeldOut]) -> np.ndarray:
    """The stacking weights, among the members whose means are not far worse than the best.

    A member with wild means costs a mixture's log density little, but would ruin its mean.
    """
    row_weights = members[0].weights
    errors = np.nan_to_num([row_weights @ own.squared_errors for own in members], nan=np.inf)
    is_kept, weights = errors <= _MOST_ERROR_RATIO * errors.min(), np.zeros(len(members))
    log_densities = np.array([own.summary.log_prob for own in members])
    weights[is_kept] = stacking_weights(log_densities[is_kept], row_weights)
    return weights


def stacking_weights(log_densities: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Stacking weights from log densities by model and row (Yao, Vehtari, Simpson, Gelman 2018)."""
    weights = np.full(len(log_densities), 1 / len(log_densities))
    log_densities = np.maximum(np.nan_to_num(log_densities, nan=-np.inf), -1e30)
    log_densities -= log_densities.max(axis=0)
    for _ in range(_NUM_ITERATIONS):  # expectation maximisation, of a concave function
        shares = softmax(log_densities + np.log(weights + 1e-30)[:, None], axis=0)
        weights = np.average(shares, axis=1, weights=row_weights)
    return weights
