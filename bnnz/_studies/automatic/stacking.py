"""The weights under which a mixture of models best predicts held-out rows."""

from collections.abc import Sequence

import numpy as np

from bnnz._results.stacking import stacking_weights
from bnnz._studies.automatic.held_out import HeldOut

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
