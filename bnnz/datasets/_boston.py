"""Boston housing, split as in Javid et al. (2020)."""

from importlib import resources
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import require_count, require_flag
from bnnz.datasets._sources import Data

_NUM_SPLITS = 10


def boston(split: int | None = None, *, raw: bool = False) -> Any:
    """The Boston housing data: 506 census tracts, 13 inputs and the median house value.

    The column `B` encodes race, and was built on the assumption that segregation affects house
    prices. The set is here only as the benchmark of Javid et al. (2020).

    Args:
        split: Which of that paper's ten splits into training and test halves to use, from 1 to 10.
        raw: Keep the original units and column names. Otherwise both halves are standardised with
            the training half's mean and standard deviation.

    Returns:
        `(train, test)`, each a named tuple `(x, y)` of arrays, or of a DataFrame and a Series if
        `raw`. With `raw` and no split, the whole table as one such `(x, y)`.

    Examples:
        >>> train, test = boston(split=7)
        >>> train.x.shape
        (253, 13)

    Reference:
        Harrison and Rubinfeld (1978), Hedonic housing prices and the demand for clean air.
    """
    require_flag("raw", raw)
    require_count("split", split, optional=True)
    if split is None and not raw:
        raise ValueError("Pass a split from 1 to 10, or raw=True for the whole table.")
    if split is not None and split > _NUM_SPLITS:
        raise ValueError(f"split must be from 1 to {_NUM_SPLITS}, not {split}.")
    with resources.files(__package__).joinpath("boston.csv").open() as file:
        table = pd.read_csv(file, comment="#", dtype=object).astype(float)  # rounded exactly

    def part(rows: pd.DataFrame) -> Data:
        x, y = rows.drop(columns="MEDV"), rows["MEDV"]
        return Data(x, y) if raw else Data(np.array(x), np.array(y))

    if split is None:
        return part(table)
    test, train = map(table.take, np.split(np.random.RandomState(split).permutation(len(table)), 2))
    if not raw:
        mean, sd = train.mean(), train.std(ddof=0)
        train, test = (train - mean) / sd, (test - mean) / sd
    return part(train), part(test)
