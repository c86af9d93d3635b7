"""Warnings about values whose scale would spoil a fit or a prediction."""

from typing import Any

import numpy as np

from bnnz._core.errors import warn
from bnnz._tables.encoding import Numbers, ends

_FAR = 10  # training ranges
_ROWS_CHECKED = 1000
_MOST_NAMED = 10  # columns in one message
_ROUNDING = 1e-6  # by which a constant may differ, once it has been through float32
# A column is squeezed if all but its wildest 2% lie within a thousandth of its range. Log-normal
# data with an sd of 2 come to a fiftieth. Among a handful of rows any outlier may be chance.
_TAME, _SQUEEZED, _FEWEST_ROWS = 0.98, 1e-3, 8


def warn_if_rounded(encoding: Numbers, numbers: np.ndarray, encoded: np.ndarray) -> None:
    """Unstandardised data far from zero, such as dates, can lose their spread in float32."""
    if encoding.scale is not None or encoded.dtype != np.float32:
        return
    rows = slice(None, None, -(-len(encoded) // _ROWS_CHECKED))
    exact = numbers[rows].astype(np.float64)
    errors = exact - encoding.without_features(encoded[rows]).reshape(exact.shape)
    lost = errors.std(axis=0) > 0.01 * exact.std(axis=0) + 1e-14 * abs(exact).max(axis=0)
    if lost.any():
        warn(
            f"In float32, {_first_of(encoding, lost)} is rounded by over 1% of its spread. "
            "Subtract its mean, pass standardize=True, or set jax_enable_x64."
        )


def warn_if_squeezed(encoding: Numbers, numbers: np.ndarray, weights: np.ndarray | None) -> None:
    """A few wild values would set the scale, and leave the other rows nearly equal."""
    if encoding.scale is None or len(numbers) < _FEWEST_ROWS:
        return
    kept = np.arange(len(numbers))
    if weights is not None:
        kept = kept[weights.reshape(len(numbers), -1).all(axis=1)]
    if not len(kept):
        return
    values = numbers.reshape(len(numbers), -1)[kept].astype(float)
    distances = np.abs(values - np.median(values, axis=0))
    rest = np.quantile(distances, _TAME, axis=0, method="lower")
    if (squeezed := (rest > 0) & (rest < _SQUEEZED * distances.max(axis=0))).any():
        row = kept[distances[:, squeezed.argmax()].argmax()]
        warn(
            f"In {_first_of(encoding, squeezed)}, row {row} lies over {1 / _SQUEEZED:,.0f} times "
            "as far out as nearly all the others, measured from the median, so standardising "
            "makes the other rows nearly equal. Correct or drop such rows, or transform the "
            "column."
        )


def warn_if_far(encoding: Numbers, encoded: np.ndarray, training: Any) -> None:
    """Other units, or a pipeline's step left out, would give plausible and wrong answers."""
    if encoding.scale is None:
        return
    tables = (encoding.without_features(np.asarray(table)) for table in (training, encoded))
    (least, most), (low, high) = map(ends, tables)
    beyond = np.maximum(least - low, high - most)
    if (far := beyond > _FAR * np.maximum(most - least, 1)).any():
        warn(
            f"In {_first_of(encoding, far)}, a value lies outside the training range by more than "
            f"{_FAR} times that range's width, so its prediction is unreliable. Check its units, "
            "and any transformation."
        )


def warn_if_constants_vary(encoding: Numbers, numbers: np.ndarray) -> None:
    """The user may expect an input to matter that the encoding holds still."""
    if encoding.constant is None:
        return
    numbers = numbers.reshape(len(numbers), *encoding.row_shape)
    changed = (encoding.changed_constants(numbers, _ROUNDING) & ~np.isnan(numbers)).any(axis=0)
    if names := list(
        dict.fromkeys(encoding.sources[place] for place in np.flatnonzero(changed).tolist())
    ):
        more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        warn(
            f"These columns of x were constant or empty in training: {names[:_MOST_NAMED]}{more}. "
            "They now hold other values, which have no effect on the predictions."
        )


def _first_of(encoding: Numbers, marked: np.ndarray) -> str:
    return f"column {encoding.sources[int(marked.argmax())]!r} of {encoding.name}"
