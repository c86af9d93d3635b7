"""Tables that hold only numbers, or one column of class labels, as checked NumPy arrays."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bnnz._tables import frames

_ADVICE = (
    "If it holds numbers, correct that value, or use pandas.to_numeric, or read_csv(decimal=',') "
    "for decimal commas. If it holds categories of x, use astype('category') for an MLP, or "
    "pandas.get_dummies for your own model."
)


def as_numbers(name: str, table: Any, allow_nan: bool = False) -> np.ndarray:
    """A finite array of floats, unless all columns hold integers, or all booleans."""
    if isinstance(table := frames.as_pandas(table), pd.DataFrame):
        shape, named = table.shape, frames.as_frame(name, table).items()
        columns = [(column_of(name, label), column.to_numpy()) for label, column in named]
    else:
        array = frames.as_array(name, table)
        if array.dtype.kind in "biuf" and np.isfinite(array).all():
            return _widen(array)
        if array.ndim == 1:
            label = getattr(table, "name", None)
            return numeric_column(
                name if label is None else column_of(name, label), array, allow_nan
            )
        shape, flat = array.shape, array.reshape(len(array), -1)
        columns = [(column_of(name, place), column) for place, column in enumerate(flat.T)]
    numbers = [numeric_column(where, column, allow_nan) for where, column in columns]
    return np.stack(numbers, axis=1).reshape(shape)


def as_targets(table: Any, allow_nan: bool = False) -> np.ndarray:
    """y as numbers. Among several columns, a missing entry is NaN."""
    return as_numbers("y", table, allow_nan or frames.as_array("y", table)[0:1].size > 1)


def as_labels(name: str, table: Any) -> np.ndarray:
    """One class label per row, of any one type, with none missing."""
    array = drop_unit_column(frames.as_array(name, table))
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


def drop_unit_column(array: np.ndarray) -> np.ndarray:
    """Treat shape (n, 1) as (n,)."""
    return array[:, 0] if array.shape[1:] == (1,) else array


def column_of(name: str, label: Any) -> str:
    """How a message begins that is about one column of a table."""
    return f"Column {label!r} of {name}"


def numeric_column(where: str, column: np.ndarray, allow_nan: bool) -> np.ndarray:
    """One column of `as_numbers`."""
    if not allow_nan:
        refuse_missing(where, column)
    if column.dtype.kind not in "biuf":
        dated = column.dtype.kind in "mM"
        column = np.where(pd.isna(column), np.nan, column) if column.dtype == object else column
        for row, value in enumerate(column):
            if dated or not isinstance(value, Real | Decimal | np.bool_):
                raise ValueError(f"{where} is not numeric: row {row} holds {value!r}. {_ADVICE}")
        column = np.array(column.tolist())
        column = column.astype(float) if column.dtype == object else column
    infinite = np.flatnonzero(np.isinf(column))
    if infinite.size:
        raise ValueError(f"{where} is infinite in row {infinite[0]}. Drop or replace such rows.")
    return _widen(column)


def refuse_missing(where: str, column: Any) -> None:
    """Raise if the column has a missing value."""
    missing = np.flatnonzero(pd.isna(column))
    if missing.size:
        raise ValueError(
            f"{where} has a missing value (NaN) in row {missing[0]}, and {missing.size} in all. "
            "Rows count from 0, by position. Drop those rows or fill them in. The automatic "
            "estimators take missing values in x, and so does your own model with allow_nan=True."
        )


def _widen(array: np.ndarray) -> np.ndarray:
    """Integers stay integers, to serve as indices and counts, while JAX's int32 can hold them."""
    if array.dtype in (bool, np.float32):  # a copy of many images would be large
        return array
    exact = array.dtype.kind != "f" and np.abs(array.astype(np.float64)).max() < 2**31
    return array.astype(np.int64 if exact else np.float64)
