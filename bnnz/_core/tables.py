"""Turn what a user holds (arrays, lists, series, frames) into checked NumPy arrays."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import warn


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


def column_names(table: Any) -> tuple[Any, ...] | None:
    """The columns of a data frame, the name of a series, or None."""
    table = as_pandas(table)
    if isinstance(table, pd.Series) and table.name is not None:
        return (table.name,)
    return tuple(table.columns) if isinstance(table, pd.DataFrame) else None


def categories(table: Any) -> np.ndarray | None:
    """The categories of one categorical column, in their own order, or None."""
    table = as_pandas(table)
    column = table.iloc[:, 0] if isinstance(table, pd.DataFrame) else table
    dtype = getattr(column, "dtype", None)
    return np.array(dtype.categories.tolist()) if isinstance(dtype, pd.CategoricalDtype) else None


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
    if array.size == 0:
        raise ValueError(f"{name} has no {'columns' if len(array) else 'rows'}. Pass some data.")
    return array


def require_frame(name: str, frame: pd.DataFrame) -> None:
    """Raise unless it has rows, and columns that can be told apart."""
    if frame.empty:
        raise ValueError(f"{name} has no {'columns' if len(frame) else 'rows'}. Pass some data.")
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"{name} has two columns named {repeated!r}. Rename one.")


def count_rows(name: str, table: Any) -> int:
    """The length of a table, or of a dict's first entry."""
    if isinstance(table, Mapping) and table:
        key = next(iter(table))
        return count_rows(f"{name}[{key!r}]", table[key])
    return len(as_array(name, table))


def inputs_for(x: Any, y: Any) -> Any:
    """x, or if there is none, the number of rows that y has."""
    return count_rows("y", y) if x is None else x


def as_targets(table: Any, allow_nan: bool = False) -> np.ndarray:
    """y as numbers. Among several columns, a missing entry is NaN."""
    return as_numbers("y", table, allow_nan or as_array("y", table)[0:1].size > 1)


def as_numbers(name: str, table: Any, allow_nan: bool = False) -> np.ndarray:
    """A finite array of floats, unless all columns hold integers, or all booleans."""
    array = as_array(name, table := as_pandas(table))
    if isinstance(table, pd.DataFrame):
        require_frame(name, table)
        columns = [(f"Column {label!r} of {name}", table[label].to_numpy()) for label in table]
    elif array.dtype.kind in "biuf" and np.isfinite(array).all():
        return _widen(array)
    elif array.ndim == 1:
        label = getattr(table, "name", None)
        columns = [(name if label is None else f"Column {label!r} of {name}", array)]
    else:
        flat = array.reshape(len(array), -1)
        columns = [(f"Column {i} of {name}", column) for i, column in enumerate(flat.T)]
    numbers = [numeric_column(where, column, allow_nan) for where, column in columns]
    return np.stack(numbers, axis=1).reshape(array.shape)


def as_labels(name: str, table: Any) -> np.ndarray:
    """One class label per row, of any one type, with none missing."""
    array = drop_unit_column(as_array(name, table))
    if array.ndim != 1:
        raise ValueError(
            f"{name} must hold one class label per row, but has shape {array.shape}. "
            "For one-hot rows, pass np.asarray(y).argmax(axis=1)."
        )
    refuse_missing(name, array)
    if array.dtype != object:
        return array
    is_text = np.array([isinstance(label, str) for label in array])
    if is_text.any() and not is_text.all():
        row = int(np.argmax(is_text != is_text[0]))
        raise ValueError(
            f"{name} mixes text and numbers: {array[0]!r} in row 0 and {array[row]!r} in row "
            f"{row}. Give all labels one type."
        )
    return np.array(array.tolist())


def holds_text(name: str, table: Any) -> bool:
    """Whether a table starts with text."""
    return isinstance(as_array(name, table).flat[0], str)


def drop_unit_column(array: np.ndarray) -> np.ndarray:
    """Treat shape (n, 1) as (n,)."""
    return array[:, 0] if array.shape[1:] == (1,) else array


def require_equal_rows(num_x: int, num_y: int) -> None:
    """Raise unless x and y have as many rows as each other."""
    if num_x != num_y:
        raise ValueError(f"x has {num_x} rows and y has {num_y}. Give one y for each row of x.")


def index_of(table: Any) -> pd.Index | None:
    """The index of a frame or a series, or the first among a dict's entries."""
    if isinstance(table, Mapping):
        return next((i for i in map(index_of, table.values()) if i is not None), None)
    return table.index if isinstance(table, pd.Series | pd.DataFrame) else None


def require_same_order(x: Any, y: Any) -> None:
    """Rows pair by position. Raise if pandas indexes show a reordering, and warn of a clash."""
    check_pairing(index_of(x), y, refuses=True)


def check_pairing(index: pd.Index | None, y: Any, *, refuses: bool) -> None:
    """Compare the index of x with that of y. A plain range is not of the user's making."""
    other = index_of(y)
    if index is None or other is None or len(index) != len(other) or index.equals(other):
        return
    advice = "Pass y.loc[x.index] to pair them by index, or y.to_numpy() to pair them by position."
    if set(index) == set(other):
        message = f"x and y have the same index in different orders. {advice}"
        if refuses:
            raise ValueError(message)
        warn(message)
    elif not any(own.equals(pd.RangeIndex(len(own))) for own in (index, other)):
        row = int(np.argmax([repr(a) != repr(b) for a, b in zip(index, other, strict=True)]))
        warn(
            f"The indexes of x and y disagree: in row {row} they hold {index[row]} and "
            f"{other[row]}. {advice}"
        )


def numeric_column(where: str, column: np.ndarray, allow_nan: bool) -> np.ndarray:
    """One column of `as_numbers`."""
    if not allow_nan:
        refuse_missing(where, column)
    if column.dtype.kind not in "biuf":
        dated = column.dtype.kind in "mM"
        column = np.where(pd.isna(column), np.nan, column) if column.dtype == object else column
        for row, value in enumerate(column):
            if dated or not isinstance(value, Real | np.bool_):
                raise ValueError(
                    f"{where} is not numeric: row {row} holds {value!r}. Convert it to numbers "
                    "(pandas.to_numeric for text, read_csv(decimal=',') for decimal commas, "
                    "pandas.get_dummies for categories), or drop it. MLP also takes a column of "
                    "dtype 'category', and the automatic estimators one that has text or dates "
                    "in training."
                )
        column = np.array(column.tolist())
    infinite = np.flatnonzero(np.isinf(column))
    if infinite.size:
        raise ValueError(f"{where} is infinite in row {infinite[0]}. Drop or replace such rows.")
    return _widen(column)


def refuse_missing(where: str, column: np.ndarray) -> None:
    """Raise if the column has a gap."""
    missing = np.flatnonzero(pd.isna(column))
    if missing.size:
        raise ValueError(
            f"{where} has a missing value (NaN) in row {missing[0]}, and {missing.size} in all. "
            "Rows count from 0, by position. Drop those rows or fill them in. The automatic "
            "estimators take gaps in x, and so does your own model with allow_nan=True."
        )


def _widen(array: np.ndarray) -> np.ndarray:
    """Integers stay integers, to serve as indices and counts, while JAX's int32 can hold them."""
    if array.dtype in (bool, np.float32):  # a copy of many images would be large
        return array
    exact = array.dtype.kind != "f" and np.abs(array.astype(np.float64)).max() < 2**31
    return array.astype(np.int64 if exact else np.float64)
