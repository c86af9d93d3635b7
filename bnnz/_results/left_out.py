"""How chains would predict each training row if they had not been given it.

A row is left out by truncated importance sampling (Ionides 2008).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bnnz._backends.base import traits_of
from bnnz._results.blockwise import make_mixture
from bnnz._results.result import Result

_MOST_ROWS, _MOST_ENTRIES = 5000, 20_000  # of y, for each draw. Beyond them rows are sampled


class LeftOut(NamedTuple):
    """Some training rows, in the model's units. Draws, chain by chain, are on the leading axis.

    Attributes:
        fits: Each row's log density under each draw.
        means, variances: Those of y, or of each class's indicator, under each draw.
        parameters_per_row: The model's dimension, over the rows of the whole table.
    """

    y: np.ndarray
    fits: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    num_chains: int
    parameters_per_row: float

    @property
    def log_weights(self) -> np.ndarray:
        """Those of the draws without each row. They sum to 1 over the draws."""
        most = logsumexp(-self.fits, axis=0) - np.log(len(self.fits)) / 2
        log_weights = np.minimum(-self.fits, most)
        return log_weights - logsumexp(log_weights, axis=0)

    @property
    def log_density(self) -> np.ndarray:
        """Each row's, once it is left out."""
        return logsumexp(self.fits + self.log_weights, axis=0)


def leave_out(result: Result) -> LeftOut:
    """For equal-weight draws of a built-in network."""
    outcome, target = result._outcome, result._target
    response, count = target.program.response, len(outcome.log_likelihood)
    width = (response and response.num_classes) or math.prod(target.y.shape[1:])
    most = min(_MOST_ROWS, math.ceil(_MOST_ENTRIES / width))
    rows = np.random.default_rng(0).permutation(len(target.x))[:most]  # a table may be periodic
    x, y = (np.asarray(table)[rows] for table in (target.x, target.y))
    mixture = make_mixture(target, outcome.points, np.full(count, 1 / count), x)
    fits = mixture.pointwise(y, ~gaps if (gaps := np.isnan(y)).any() else None)
    blocks = [moments for _, moments in mixture.weighted_moments()]
    means, variances = map(np.concatenate, zip(*blocks, strict=True))
    num_chains, per_row = traits_of(result.backend).num_chains, target.dimension / len(target.x)
    return LeftOut(y, fits.astype(float), means, variances, num_chains, per_row)
