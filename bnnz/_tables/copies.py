"""Find the rows of a table that are copies of others, and not separate observations."""

import numpy as np
import pandas as pd

_MOST_VALUES = 20  # of a column that counts as discrete
_BEYOND_CHANCE = 10  # times the repeats that independent columns would have


def original_rows(*tables: np.ndarray) -> np.ndarray:
    """For each row, the number of the first row of which it is a copy, or else its own.

    Separate observations can be equal. So no row is a copy if all the columns are discrete, or if
    rows repeat about as often once each column has been shuffled.
    """
    columns = _codes(tables)
    rows, rng = np.arange(len(columns[0])), np.random.default_rng(0)
    firsts = _first_equal(columns)
    if _are_discrete(columns) or not (repeats := np.sum(firsts != rows)):
        return rows
    by_chance = np.sum(_first_equal([rng.permutation(column) for column in columns]) != rows)
    return firsts if repeats > _BEYOND_CHANCE * by_chance else rows


def is_frequency_table(*tables: np.ndarray) -> bool:
    """Whether all the columns are discrete and no row repeats, as in a table of counts."""
    columns = _codes(tables)
    return _are_discrete(columns) and len(set(_first_equal(columns))) == len(columns[0])


def _codes(tables: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    """Each column's values, numbered from 0. Values that are arrays count as one column."""
    columns = (column for table in tables for column in np.reshape(table, (len(table), -1)).T)
    return [pd.factorize(column, use_na_sentinel=False)[0].astype(np.int32) for column in columns]


def _are_discrete(columns: list[np.ndarray]) -> bool:
    return all(column.max() < _MOST_VALUES for column in columns)


def _first_equal(columns: list[np.ndarray]) -> np.ndarray:
    pattern = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        pattern = pd.factorize(pattern * (int(column.max()) + 1) + column)[0]
    return np.unique(pattern, return_index=True)[1][pattern]
