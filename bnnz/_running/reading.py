"""Choose how a user's x and y become tables of numbers."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bnnz._core import tables
from bnnz._core.bundles import Absent, Bundle
from bnnz._core.columns import Columns, has_levels
from bnnz._core.encoding import Read
from bnnz._core.errors import warn
from bnnz._networks.base import Conventions


def read_inputs(x: Any, y: Any, conventions: Conventions, allow_nan: bool) -> Read:
    """x as numbers."""
    if isinstance(x, Read):
        return x
    if conventions.takes_bundles and (x is None or isinstance(x, Mapping)):
        return read_bundle("x", x, y, allow_nan)
    x = tables.as_pandas(x)
    frame = pd.DataFrame(x) if isinstance(x, pd.Series | pd.DataFrame) else pd.DataFrame()
    if conventions.codes_categories:
        for name, column in frame.items():
            if isinstance(column.dtype, pd.CategoricalDtype) and not has_levels(column):
                warn(
                    f"Column {name!r} of x has numbers as its categories, and is read as numbers. "
                    "For a dummy each, use .cat.rename_categories(str). Otherwise, .astype(float)."
                )
        if any(has_levels(column) for _, column in frame.items()):
            return read_columns(x, takes_all=False)
    return Read(tables.as_numbers("x", x, allow_nan))


def read_columns(x: Any, takes_all: bool) -> Read:
    """A table of numbers and categories, or one that may also have text, dates and gaps."""
    reader = Columns.learn(x, takes_all)
    if not reader.names:
        raise ValueError("No column of x tells anything. Pass some that do.")
    return Read(reader.numbers("x", x, takes_all, is_training=True), reader, takes_all)


def read_bundle(name: str, data: Any, other: Any, allow_nan: bool) -> Read:
    """A dict, or None, which has as many rows as the other of x and y."""
    reader: Absent | Bundle
    if data is None:
        reader = Absent(1 if other is None else tables.count_rows("xy".replace(name, ""), other))
    else:
        reader = Bundle.learn(name, data, allow_nan)
    return Read(reader.numbers(name, data, allow_nan), reader)
