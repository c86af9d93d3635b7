"""Read a training table, refuse one that is too large, and drop copied and zero-weight rows."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnnz._core.errors import warn
from bnnz._tables import copies, frames, pairing
from bnnz._tables.reading import Table, Targets, read_columns, read_weights

MOST_ROWS, MOST_COLUMNS, MOST_INPUTS = 2_000_000, 2000, 5000
MOST_CLASSES, MOST_TARGETS = 1000, 100
_MOST_NAMED = 3  # copies, in the message about them


class Rows(NamedTuple):
    """The rows to fit. `y` holds numbers, with a column for each target, or the class labels."""

    x: Table
    y: np.ndarray
    weights: np.ndarray
    target_names: tuple[Any, ...] | None

    @property
    def targets(self) -> Any:
        """y, as `fit` takes it."""
        return pd.DataFrame(self.y, columns=self.target_names) if self.target_names else self.y


def read_rows(x: Any, y: Any, sample_weight: Any, has_classes: bool) -> Rows:
    """The table without its copied rows, and without those of weight zero."""
    targets = Targets(y)
    values = targets.labels if has_classes else targets.numbers.reshape(targets.shape[0], -1)
    _require_at_most(len(values), MOST_ROWS, "rows", "Fit a sample, or use bnnz.fit with SGHMC")
    _require_at_most(frames.as_frame("x", x).shape[1], MOST_COLUMNS, "columns in X", "Drop some")
    if has_classes:
        _require_at_most(len(pd.unique(values)), MOST_CLASSES, "classes", "Merge the rare ones")
    else:
        _require_at_most(values.shape[1], MOST_TARGETS, "targets", "Fit them in several groups")
    table = read_columns(x, automatic=True)
    what = "inputs, counting one for each level of a categorical column"
    _require_at_most(table.numbers.shape[1], MOST_INPUTS, what, "Merge rare levels")
    pairing.require_equal_rows(len(table.numbers), len(values))
    weights = read_weights(sample_weight, len(values), x, y)
    weights = np.ones(len(values)) if weights is None else weights

    used = np.flatnonzero(weights)
    originals = used[copies.original_rows(table.numbers[used], values[used])]
    if (is_copy := originals != used).any():
        _warn_of_copies(used[is_copy], originals[is_copy])
    kept, places, counts = np.unique(originals, return_inverse=True, return_counts=True)
    weights = np.bincount(places, weights[used]) / counts
    if not (weights % 1).any() and copies.is_frequency_table(table.numbers[kept], values[kept]):
        _require_at_most(
            int(weights.sum()),
            MOST_ROWS,
            "rows when its weights are read as counts",
            "Scale the weights down",
        )
        kept = np.repeat(kept, weights.astype(int))  # so that each fold gets some of each count
        weights = np.ones(len(kept))
    table, values = table._replace(numbers=table.numbers[kept], row_index=None), values[kept]
    names = None if has_classes or values.shape[1] == 1 else targets.columns
    return Rows(table, values, _relative(weights), names)


def _relative(weights: np.ndarray) -> np.ndarray:
    """Scaled to sum to Kish's effective number of rows, so that their unit does not matter."""
    weights = weights / weights.max()
    return weights * weights.sum() / np.sum(weights**2)


def _require_at_most(count: int, limit: int, what: str, advice: str) -> None:
    if count > limit:
        raise ValueError(f"The table has {count:,} {what}, and the limit is {limit:,}. {advice}.")


def _warn_of_copies(rows: np.ndarray, originals: np.ndarray) -> None:
    pairs = zip(rows[:_MOST_NAMED], originals, strict=False)
    examples = ", ".join(f"row {row} of row {original}" for row, original in pairs)
    count = "1 row is an exact copy" if len(rows) == 1 else f"{len(rows):,} rows are exact copies"
    warn(
        f"{count} in X and y (counting from 0: {examples}). A copy adds no information, so each "
        "such row is used once. To give rows more influence, use sample_weight."
    )
