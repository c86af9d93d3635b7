"""Read a user's training x and y, once."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnnz._tables import arrays, frames, pairing
from bnnz._tables.bundles import Absent, Bundle
from bnnz._tables.columns import Columns

Reader = Absent | Bundle | Columns


class Table(NamedTuple):
    """A table that has been read, as numbers in the user's units. Encodings take it as it is.

    Attributes:
        columns: The names of the numbers' columns, if they have any.
        reader: What made the numbers, unless the user gave plain ones. It reads new rows too.
        allow_nan: Whether new rows may have missing values.
        row_index: The user's pandas index, if there was one.
    """

    numbers: np.ndarray
    columns: tuple[Any, ...] | None = None
    reader: Reader | None = None
    allow_nan: bool = False
    row_index: pd.Index | None = None


class Targets:
    """A user's y. The model decides if it holds numbers or labels, so each is read on demand."""

    def __init__(self, y: Any, allow_nan: bool = False) -> None:
        self._y, self.allow_nan = frames.as_pandas(y), allow_nan
        array = frames.as_array("y", self._y)
        self.shape, self.holds_text = array.shape, isinstance(array.flat[0], str)
        self.columns = frames.column_names(self._y)

    @cached_property
    def numbers(self) -> np.ndarray:
        """As from `arrays.as_targets`."""
        return arrays.as_targets(self._y, self.allow_nan)

    @cached_property
    def labels(self) -> np.ndarray:
        """As from `arrays.as_labels`."""
        return arrays.as_labels("y", self._y)

    @property
    def categories(self) -> np.ndarray | None:
        """Those of a pandas categorical, in their own order. None for any other y."""
        column = self._y.iloc[:, 0] if isinstance(self._y, pd.DataFrame) else self._y
        if not frames.is_categorical(column):
            return None
        return np.array(column.dtype.categories.tolist())


def read_numbers(x: Any, allow_nan: bool) -> Table:
    """An x of plain numbers."""
    x = frames.as_pandas(x)
    numbers = arrays.as_numbers("x", x, allow_nan)
    return Table(numbers, frames.column_names(x), None, allow_nan, pairing.index_of(x))


def read_categories(x: Any) -> Table:
    """An x of numbers, and perhaps of columns whose dtype is `category`."""
    x = frames.as_pandas(x)
    columns = (column for _, column in x.items()) if isinstance(x, pd.DataFrame) else [x]
    if isinstance(x, pd.Series | pd.DataFrame) and any(map(frames.is_categorical, columns)):
        return read_columns(x, automatic=False)
    return read_numbers(x, allow_nan=False)


def read_columns(x: Any, automatic: bool) -> Table:
    """An x that needs coding. For the `automatic` estimators it may have any kind of column."""
    reader, numbers = Columns.learn(x := frames.as_pandas(x), automatic)
    names = reader.names if reader.is_named else None
    return Table(numbers, names, reader, automatic, pairing.index_of(x))


def read_bundle(name: str, data: Mapping[Any, Any] | None, other: Any, allow_nan: bool) -> Table:
    """A dict, or None, which has as many rows as the other of x and y."""
    reader: Absent | Bundle
    if data is None:
        reader = Absent(1 if other is None else frames.count_rows("xy".replace(name, ""), other))
        numbers = reader.numbers(name, None, allow_nan)
    else:
        reader, numbers = Bundle.learn(name, data, allow_nan)
    return Table(numbers, None, reader, allow_nan, pairing.index_of(data))


def read_weights(weights: Any, num_rows: int, *paired: Any) -> np.ndarray | None:
    """The rows' weights, if there are any. They must be in the order of the `paired` tables."""
    if weights is None:
        return None
    for table in paired:
        pairing.require_same_index("sample_weight", weights, table)
    values = arrays.as_numbers("sample_weight", frames.as_pandas(weights)).astype(float)
    if (values := arrays.drop_unit_column(values)).shape != (num_rows,):
        raise ValueError(
            f"sample_weight must have one number for each of the {num_rows:,} rows, but has shape "
            f"{values.shape}."
        )
    if values.min() < 0:
        raise ValueError(f"sample_weight is negative in row {values.argmin()}.")
    if not values.any():
        raise ValueError("sample_weight is zero in every row. Give some rows a positive weight.")
    return values
