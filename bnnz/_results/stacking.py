"""Weights under which a mixture of fits best predicts rows that each was not given.

This is stacking (Yao, Vehtari, Simpson and Gelman 2018). Importance sampling flatters a network
which follows single rows closely, so a prior keeps the weights from the extremes.
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import softmax

from bnnz._results.left_out import LeftOut

_PRIOR_SHARE = 0.02  # of the rows, which count for each member whatever it predicts
_NUM_ITERATIONS = 200


def stacking_weights(members: Iterable[LeftOut]) -> np.ndarray:
    """For fits to one table, in the same units."""
    held_out = np.array([member.log_density for member in members])
    weights = np.full(len(held_out), 1 / len(held_out))
    for _ in range(_NUM_ITERATIONS):  # expectation maximisation, of a concave function
        shares = softmax(held_out + np.log(weights)[:, None], axis=0).mean(axis=1) + _PRIOR_SHARE
        weights = shares / shares.sum()
    return weights
