"""A table's categories, text, dates and gaps, as numbers for a network.

The coding is data, with no fitted object of another library in it, so that a saved result reads
the same tables in every later release.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core import tables
from bnnz._core.column_types import CATEGORY, DATE, NUMBER, kind_of, values_of
from bnnz._core.errors import warn
from bnnz._core.records import stored_as

_MOST_LEVELS = 50  # of a column whose rare ones may be pooled
_LEARNED_GAPS = 20  # training rows, from which a network can learn what a gap means
_PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}  # in days


@stored_as("Column")
@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The features of one column.

    Attributes:
        levels: Of a category, each with its dummy.
        pooled: The rare ones, which share a last dummy.
        cycles: Of a date, each with a sine and a cosine after the count of days.
        fill: The features of a row that lacks the value.
        num_gaps: The training rows that lacked it. If there are any, a last feature marks them.
    """

    name: Any
    kind: str
    levels: tuple[Any, ...] = ()
    pooled: tuple[Any, ...] = ()
    cycles: tuple[str, ...] = ()
    fill: tuple[float, ...] = ()
    num_gaps: int = 0

    @classmethod
    def learn(cls, name: Any, column: pd.Series, kind: str, pools: bool) -> "Column":
        """The coding of these training values."""
        values = values_of(_where(name), column, kind)
        coding, present = cls(name, kind), values.dropna()
        if kind == CATEGORY:
            counts = present.value_counts(sort=False).loc[lambda counts: counts > 0]
            common = counts[counts > 1].nlargest(_MOST_LEVELS) if pools else counts
            kept = counts.index.isin(common.index)
            levels, pooled = (tuple(counts.index[mask]) for mask in (kept, ~kept))
            coding = cls(name, kind, levels, pooled)
            if pooled and not levels:
                warn(f"{_where(name)} has another value in every row, and so tells nothing.")
            elif pools and len(counts) > max(_MOST_LEVELS, len(present) / 2):
                warn(f"{_where(name)} has {len(counts)} values. If they only name rows, drop it.")
        elif kind == DATE:
            coding = cls(name, kind, cycles=tuple(c for c in _PERIODS if _shows(present, c)))
        features = coding._features(present)
        if not len(present):
            warn(f"{_where(name)} is empty, and so tells nothing.")
            features = np.zeros((1, features.shape[1]))
        fill = np.median(features, axis=0) if kind == NUMBER else features.mean(axis=0)
        return dataclasses.replace(
            coding, fill=tuple(fill.tolist()), num_gaps=len(values) - len(present)
        )

    @property
    def parts(self) -> list[Any]:
        """A name for each feature."""
        if self.kind == CATEGORY:
            names = [f"{self.name}={level}" for level in self.levels]
            names += [f"{self.name} (rare)"] * bool(self.pooled)
        else:
            waves = (f"{self.name} ({f} of {c})" for c in self.cycles for f in ("sin", "cos"))
            names = [self.name, *waves]
        return names + [f"{self.name} (missing)"] * bool(self.num_gaps)

    def numbers(self, column: pd.Series, is_training: bool, allow_nan: bool) -> np.ndarray:
        """The features. They are NaN where a prediction must average over the value."""
        where = _where(self.name)
        values = values_of(where, column, self.kind)
        unknown = gaps = values.isna().to_numpy()
        if not allow_nan:
            tables.refuse_missing(where, values.to_numpy())
        features = np.where(gaps[:, None], self.fill, self._features(values))
        if is_training or self.num_gaps >= _LEARNED_GAPS:
            unknown = np.zeros_like(gaps)
        if self.kind == CATEGORY and (new := ~gaps & ~features.any(axis=1)).any():
            if self.pooled:
                features[new, -1] = 1.0
            else:
                unknown = unknown | new
            warn(
                f"{where} holds {values[new].iloc[0]!r} in row {new.argmax()}, which training "
                f"never saw. It counts as {'a rare value' if self.pooled else 'unknown'}."
            )
        features = np.column_stack([features, gaps]) if self.num_gaps else features
        return np.where(unknown[:, None], np.nan, features)

    def _features(self, values: pd.Series) -> np.ndarray:
        if self.kind == CATEGORY:
            groups = [(level,) for level in self.levels] + [self.pooled] * bool(self.pooled)
            dummies = [values.isin(group).to_numpy() for group in groups]
            return np.array(dummies, float).reshape(len(groups), len(values)).T
        angles = [math.tau * values / _PERIODS[cycle] for cycle in self.cycles]
        return np.column_stack([values, *(f(a) for a in angles for f in (np.sin, np.cos))])


@stored_as("Columns")
@dataclasses.dataclass(frozen=True, eq=False)
class Columns:
    """A coding for each column. Those of a table that `is_named` are matched by name."""

    columns: tuple[Column, ...]
    is_named: bool

    @classmethod
    def learn(cls, table: Any, takes_all: bool) -> "Columns":
        """The coding of a training table: of any columns, or else of numbers and categories."""
        frame, columns = _as_frame(table), []
        for name, column in frame.items():
            kind = CATEGORY if has_levels(column) else NUMBER
            kind = kind_of(_where(name), column) if takes_all else kind
            columns.append(Column.learn(name, column, kind, takes_all))
        return cls(tuple(columns), tables.column_names(table) is not None)

    @property
    def names(self) -> tuple[Any, ...]:
        """Those of the features."""
        return tuple(part for column in self.columns for part in column.parts)

    @property
    def sources(self) -> tuple[Any, ...]:
        """For each feature, the column that it comes from."""
        return tuple(column.name for column in self.columns for _ in column.parts)

    @property
    def unscaled(self) -> np.ndarray:
        """The features that lie within ±1 already. Standardised, a rare dummy would be huge."""
        return np.array(
            [
                column.kind == CATEGORY or place > 0
                for column in self.columns
                for place in range(len(column.parts))
            ]
        )

    def numbers(
        self, name: str, table: Any, allow_nan: bool, is_training: bool = False
    ) -> np.ndarray:
        """The features of a table."""
        names = tuple(column.name for column in self.columns)
        frame = _as_frame(tables.match_columns(name, table, names if self.is_named else None))
        if frame.shape[1] != len(names):
            raise ValueError(
                f"{name} has {frame.shape[1]} columns, but the model was fitted to {len(names)}. "
                "Keep the row axis even for a single row, as in x[[0]] or x.iloc[[0]]."
            )
        pairs = zip(self.columns, frame.items(), strict=True)
        return np.hstack([own.numbers(given, is_training, allow_nan) for own, (_, given) in pairs])


def has_levels(column: pd.Series) -> bool:
    """Whether it is a categorical of anything but numbers, which the first release took as such."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return is_categorical and not pd.api.types.is_numeric_dtype(
        column.cat.categories.infer_objects()
    )


def _as_frame(table: Any) -> pd.DataFrame:
    if not isinstance(table := tables.as_pandas(table), pd.Series | pd.DataFrame):
        table = tables.as_array("x", table)
    if table.ndim > 2:
        raise ValueError(f"x must be a table, but has shape {table.shape}.")
    frame = pd.DataFrame(table)
    tables.require_frame("x", frame)
    return frame


def _where(name: Any) -> str:
    return f"Column {name!r} of x"


def _shows(days: pd.Series, cycle: str) -> bool:
    """Whether the dates span a cycle, and come often enough to follow it."""
    distinct = np.unique(days)
    period = _PERIODS[cycle]
    return len(distinct) > 2 and np.ptp(distinct) >= period >= 3 * np.diff(distinct).min()
