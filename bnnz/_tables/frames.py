"""The containers that users hold: arrays, lists, dicts, and pandas or Polars series and frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def as_pandas(table: Any) -> Any:
    """A Polars frame or series as that of pandas, without PyArrow. Anything else as it is."""
    if type(table).__module__.partition(".")[0] != "polars":
        return table
    if hasattr(table, "collect"):
        raise TypeError("A LazyFrame holds no data yet. Call its collect().")
    if hasattr(table, "get_columns"):
        return pd.DataFrame({column.name: as_pandas(column) for column in table.get_columns()})
    kind, name = table.dtype.base_type().__name__, table.name or None
    if kind in ("Categorical", "Enum"):
        levels = table.dtype.categories.to_list() if kind == "Enum" else None
        return pd.Series(pd.Categorical(table.to_list(), levels), name=name)
    return pd.Series(table.to_numpy() if table.dtype.is_numeric() else table.to_list(), name=name)


def as_array(name: str, table: Any) -> np.ndarray:
    """An array of any dtype with at least one row and one column."""
    table = as_pandas(table)
    if table is None or isinstance(table, str | bytes | dict) or hasattr(table, "toarray"):
        raise TypeError(
            f"{name} must be a dense array, a list, a Series or a DataFrame, "
            f"not {type(table).__name__}."
        )
    try:
        array = np.asarray(table)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Make them equal.") from error
    if array.dtype.kind in "US" and not isinstance(table, np.ndarray):
        array = np.asarray(table, dtype=object)  # or one string would turn all numbers to text
    if np.ma.is_masked(table):
        array = np.where(np.ma.getmaskarray(table), None, array)  # type: ignore[call-overload]
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row per case, but is the single value {table!r}.")
    _require_data(name, array.shape)
    return array


def as_frame(name: str, table: Any) -> pd.DataFrame:
    """A frame with at least one row, and with columns that can be told apart."""
    if not isinstance(table := as_pandas(table), pd.Series | pd.DataFrame):
        table = as_array(name, table)
    if table.ndim > 2:
        raise ValueError(f"{name} must be a table, but has shape {table.shape}.")
    frame = pd.DataFrame(table)
    _require_data(name, frame.shape)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"{name} has two columns named {repeated!r}. Rename one.")
    return frame


def column_names(table: Any) -> tuple[Any, ...] | None:
    """The columns of a data frame, the name of a series, or None."""
    table = as_pandas(table)
    if isinstance(table, pd.Series) and table.name is not None:
        return (table.name,)
    return tuple(table.columns) if isinstance(table, pd.DataFrame) else None


def match_columns(name: str, table: Any, columns: tuple[Any, ...] | None) -> Any:
    """Pick a frame's columns by the names seen in training. Arrays go by position."""
    table = as_pandas(table)
    if columns is None or not isinstance(table, pd.DataFrame):
        return table
    missing = [column for column in columns if column not in table.columns]
    if missing:
        raise ValueError(
            f"{name} lacks the training columns {missing}. Its columns are {list(table.columns)}."
        )
    return table[list(columns)]


def is_categorical(column: Any) -> bool:
    """Whether it has the dtype `category`."""
    return isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)


def count_rows(name: str, table: Any) -> int:
    """The length of a table, or of a dict's first entry."""
    if isinstance(table, Mapping) and table:
        key = next(iter(table))
        return count_rows(f"{name}[{key!r}]", table[key])
    return len(as_array(name, table))


def inputs_for(x: Any, y: Any) -> Any:
    """x, or if there is none, the number of rows that y has."""
    return count_rows("y", y) if x is None else x


def _require_data(name: str, shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError(f"{name} has no {'columns' if shape[0] else 'rows'}. Pass some data.")
