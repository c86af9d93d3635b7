"""Weights under which a mixture of fits best predicts rows that each was not given.

This is stacking (Yao, Vehtari, Simpson and Gelman 2018). A row is left out by truncated importance
sampling (Ionides 2008). That flatters a network which follows single rows closely, so a prior
keeps the weights from the extremes.
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import logsumexp, softmax

from bnnz._results.blockwise import make_mixture
from bnnz._results.result import Result

_MOST_ROWS = 5000  # more would not change the weights
_PRIOR_SHARE = 0.02  # of the rows, which count for each member whatever it predicts
_NUM_ITERATIONS = 200


def stacking_weights(results: Iterable[Result]) -> np.ndarray:
    """For equal-weight draws of built-in networks, all fitted to one table in the same units."""
    held_out = np.array([_leave_one_out(result) for result in results])
    weights = np.full(len(held_out), 1 / len(held_out))
    for _ in range(_NUM_ITERATIONS):  # expectation maximisation, of a concave function
        shares = softmax(held_out + np.log(weights)[:, None], axis=0).mean(axis=1) + _PRIOR_SHARE
        weights = shares / shares.sum()
    return weights


def _leave_one_out(result: Result) -> np.ndarray:
    outcome, target = result._outcome, result._target
    rows, count = slice(None, None, -(-len(target.x) // _MOST_ROWS)), len(outcome.log_likelihood)
    x, y = (np.asarray(table)[rows] for table in (target.x, target.y))
    mixture = make_mixture(target, outcome.points, np.full(count, 1 / count), x)
    fits = mixture.pointwise(y, ~gaps if (gaps := np.isnan(y)).any() else None).astype(float)
    log_weights = np.minimum(-fits, logsumexp(-fits, axis=0) - np.log(count) / 2)
    return logsumexp(fits + log_weights, axis=0) - logsumexp(log_weights, axis=0)
