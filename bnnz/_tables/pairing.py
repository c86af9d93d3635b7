"""The rows of x and y pair by position. These checks find when that is probably a mistake."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import warn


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


def require_same_index(name: str, labels: Any, table: Any) -> None:
    """Raise if an entry for each row has the table's pandas index, but in another order."""
    own, index = index_of(labels), index_of(table)
    if own is not None and index is not None and not index.equals(own) and set(index) == set(own):
        raise ValueError(
            f"{name} has the index of x and y in another order. Pass {name}.loc[x.index] to pair "
            f"them by index, or {name}.to_numpy() to pair them by position."
        )
