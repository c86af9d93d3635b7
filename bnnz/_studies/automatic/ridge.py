"""Leave-one-out residuals of ridge regression, as a quick reference that needs no sampling."""

import numpy as np
from sklearn.linear_model import RidgeCV

from bnnz._tables.features import Features
from bnnz._tables.reading import Table

_PENALTIES = np.logspace(-2, 5, 8)


def design(x: Table, rows: np.ndarray, num_ramps: int) -> np.ndarray:
    """These rows' inputs, as a network with robust scaling and this many ramps would get them."""
    assert x.reader is not None
    numbers, is_amount = x.numbers[rows], ~x.reader.unscaled
    return Features.learn(numbers, is_amount, True, num_ramps).of(numbers, numbers * ~is_amount)


def squared_residuals(inputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The squared leave-one-out residual of each entry of the table y."""
    if len(y) < 2:
        return y**2
    errors = RidgeCV(_PENALTIES, store_cv_results=True).fit(inputs, y).cv_results_
    errors = errors.reshape(*y.shape, len(_PENALTIES))
    return errors[..., errors.mean(axis=(0, 1)).argmin()]
