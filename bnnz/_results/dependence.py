"""Partial dependence: the mean prediction over some rows, as one input is set to each value."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import require_fraction
from bnnz._results.importance import background
from bnnz._results.parts import Parts
from bnnz._results.prediction import Prediction, count_points, output_names, some_means
from bnnz._tables import arrays
from bnnz._tables.columns import PERIODS, Column, Columns
from bnnz._tables.kinds import CATEGORY, DATE
from bnnz._tables.reading import Table

_LEAST_PER_CYCLE = 4  # the fewest grid values that can resolve one period of a cycle
_NUM_DRAWS, _MOST_ROWS = 400, 500
_NUM_VALUES, _ENDS = 25, (0.02, 0.98)  # of the default grid; and the quantiles that it spans


def partial_dependence(
    predict: Callable[[Any], Prediction], parts: Parts, column: Any, x: Any, grid: Any, prob: float
) -> pd.DataFrame:
    """The table that `Result.partial_dependence` describes."""
    require_fraction("prob", prob)
    encoding, rows = parts.encoding.x, background(parts, x, _MOST_ROWS)
    names = list(dict.fromkeys(encoding.sources))
    if column not in names:
        raise ValueError(f"column must be one of the inputs, {names[:20]}, not {column!r}.")
    table = rows.reshape(len(rows), -1).astype(float)
    is_own = np.array([s == column for s in encoding.sources])
    if grid is not None and (np.ndim(grid) != 1 or not len(grid)):
        raise ValueError(f"grid must be a list of one or more values of the column, not {grid!r}.")
    if isinstance(encoding.reader, Columns):
        coding = encoding.reader.columns[names.index(column)]
        values, settings = _coded_grid(coding, table[:, is_own], grid)
    elif is_own.sum() > 1:
        raise ValueError(
            f"{column!r} holds several numbers in each row, so its partial dependence is not a "
            "single curve."
        )
    else:
        values = _grid(table[:, is_own]) if grid is None else arrays.as_numbers("grid", grid)
        settings = values[:, None]

    curves = []
    for setting in settings:
        changed = table.copy()
        changed[:, is_own] = np.where(np.isnan(setting), table[:, is_own], setting)
        prediction = predict(Table(changed.reshape(rows.shape)))
        means = some_means(prediction, min(_NUM_DRAWS, count_points(prediction)))
        curves.append(means.mean(axis=1, dtype=float).reshape(len(means), -1))
    draws = np.transpose(curves, (1, 2, 0)).reshape(len(curves[0]), -1)
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    index = pd.Index(values, name=column, tupleize_cols=False)
    if (count := curves[0].shape[1]) > 1:
        is_class = prediction.classes is not None
        outputs = prediction.classes if is_class else output_names(prediction) or range(count)
        outer = pd.Index(outputs, name="class" if is_class else "output", tupleize_cols=False)
        index = pd.MultiIndex.from_product([outer, index])
    return pd.DataFrame({"mean": draws.mean(axis=0), "lower": lower, "upper": upper}, index)


def _as_index(coding: Column, values: list[Any]) -> Any:
    return (
        pd.Categorical(values, list(dict.fromkeys(values))) if coding.kind == CATEGORY else values
    )


def _grid(values: np.ndarray) -> np.ndarray:
    """A default grid: the distinct values if they are few, and otherwise evenly spaced ones.

    The values are rounded first, because decoding has left rounding errors in them.
    """
    low, high = np.quantile(values, _ENDS)
    digits = 5 - int(np.floor(np.log10(high - low or np.ptp(values) or 1.0)))
    distinct = np.unique(values.round(digits)) + 0.0
    few = len(distinct) <= _NUM_VALUES
    return distinct if few else np.unique(np.linspace(low, high, _NUM_VALUES))


def _coded_grid(coding: Column, features: np.ndarray, grid: Any) -> tuple[Any, np.ndarray]:
    """The grid of an encoded column, and each value's features. NaN keeps a row's own feature."""
    if grid is not None:
        settings, notes = coding.read(pd.Series(grid), automatic=True)
        if notes or np.isnan(settings).any():
            fault = (
                f"grid holds a value of {coding.name!r} that is missing, or was never seen in "
                "training."
            )
            raise ValueError(" ".join([fault, *notes]))
        return _as_index(coding, list(grid)), settings
    if coding.kind == CATEGORY:
        levels = pd.Series(coding.levels, dtype=object)
        with contextlib.suppress(TypeError):  # levels of mixed types have no order
            levels = levels.sort_values()
        return _as_index(coding, list(levels)), coding.features_at(levels.index.to_numpy(float))
    numbers = _grid(features[:, 0])
    values = pd.to_datetime(numbers, unit="D").round("s") if coding.kind == DATE else numbers
    settings = coding.features_at(numbers)
    # A cycle that is too fast for the grid would be aliased, so it is averaged over instead.
    for number, cycle in enumerate(coding.cycles):
        if PERIODS[cycle] < _LEAST_PER_CYCLE * np.ptp(numbers) / len(numbers):
            settings[:, 1 + 2 * number : 3 + 2 * number] = np.nan
    return values, settings
