"""Leave out the draws that a chain made while it was recovering from an unstable trajectory.

Such trajectories help a chain to escape from a narrow mode, so they are not undone. But the draws
that follow one fit the data far worse than the rest, and a few would dominate a predictive mean.
"""

import dataclasses

import numpy as np

from bnnz._backends.base import Outcome
from bnnz._compile.blocks import take

# The key in the diagnostics under which the replaced draws are counted.
REPLACED = "num_replaced_draws"
_FENCE = 3  # times the distance from a chain's median log-likelihood to its upper quartile


def without_excursions(outcome: Outcome, num_chains: int) -> Outcome:
    """The outcome with each such draw replaced by one of its chain's other draws."""
    by_chain = outcome.log_likelihood.reshape(num_chains, -1)
    rows = np.arange(by_chain.size).reshape(by_chain.shape)
    for own, log_likelihoods in zip(rows, by_chain, strict=True):
        median, upper = np.quantile(log_likelihoods, [0.5, 0.75])
        is_low = log_likelihoods < median - _FENCE * (upper - median)
        others = own[~is_low]
        own[is_low] = others[np.linspace(0, len(others) - 1, is_low.sum()).astype(int)]
    points, log_likelihood = take((outcome.points, by_chain.ravel()), rows.ravel())
    outcome = dataclasses.replace(outcome, points=points, log_likelihood=log_likelihood)
    return outcome.adding([], **{REPLACED: int(np.sum(rows.ravel() != np.arange(rows.size)))})
