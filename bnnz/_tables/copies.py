"""Find the rows of a table that are copies of others, and not separate observations."""

import numpy as np
import pandas as pd

_MOST_VALUES = 20  # of a column that counts as discrete
_BEYOND_CHANCE = 10  # the factor by which a count must differ from that of a shuffled y


def original_rows(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, the number of the first row of which it is a copy, or else its own.

    Separate observations can be equal, and are taken to be if all the columns are discrete.
    Otherwise the rows with equal x are compared with what a shuffled y would give them. They are
    copies if their y agree far more often than that, or disagree far less often.
    """
    rows, inputs, targets = np.arange(len(x)), _codes(x), _codes(y)
    of_x, of_y = _patterns(inputs), _patterns(targets)
    of_rows = _patterns([of_x, of_y])
    if _are_discrete(inputs + targets, len(rows) / 5):
        return rows
    shuffled = _patterns([of_x, np.random.default_rng(0).permutation(of_y)])
    agree, agree_by_chance = (rows[-1] - own.max() for own in (of_rows, shuffled))
    differ, differ_by_chance = (own.max() - of_x.max() for own in (of_rows, shuffled))
    if agree > _BEYOND_CHANCE * agree_by_chance or _BEYOND_CHANCE * differ < differ_by_chance:
        return np.unique(of_rows, return_index=True)[1][of_rows]
    return rows


def is_frequency_table(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether all the columns are discrete and no row repeats, as in a table of counts."""
    columns = _codes(x) + _codes(y)
    return _are_discrete(columns, len(x) / 2) and _patterns(columns).max() + 1 == len(x)


def _codes(table: np.ndarray) -> list[np.ndarray]:
    """Each column's values, numbered from 0."""
    columns = np.reshape(table, (len(table), -1)).T if table.size else np.zeros((1, len(table)))
    return [pd.factorize(column, use_na_sentinel=False)[0].astype(np.int32) for column in columns]


def _are_discrete(columns: list[np.ndarray], most_values: float) -> bool:
    return all(column.max() < min(_MOST_VALUES, most_values) for column in columns)


def _patterns(columns: list[np.ndarray]) -> np.ndarray:
    """The distinct combinations of these columns' codes, numbered from 0."""
    pattern = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        pattern = pd.factorize(pattern * (int(column.max()) + 1) + column)[0]
    return pattern
