"""A table's categories, text, dates and missing values, as numeric features for a network.

The coding is data, with no fitted object of another library in it, so that a saved result reads
the same tables in every later release.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import warn
from bnnz._core.memory import require_memory
from bnnz._core.records import stored_as
from bnnz._tables import arrays, dates, frames, kinds, levels
from bnnz._tables.kinds import CATEGORY, DATE, EMPTY, NUMBER, TIME

MOST_LEVELS = 10_000  # of one column under MLP, which refuses more
MOST_AUTOMATIC_LEVELS = 1000  # with an effect of their own. Each costs as much time as a column
_BYTES_PER_FEATURE = 32  # of one row, in the copies that standardising makes
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}  # in days


@stored_as("Column")
@dataclasses.dataclass(frozen=True)
class Column:
    """The coding of one column. The last three defaults are those of files in format 2.

    Attributes:
        levels: A category's levels, each with its own dummy.
        pooled: Any other levels, which share a last dummy.
        cycles: The cycles of a date or a time, each with a sine and a cosine after the days.
        fill: The features of a row that lacks the value.
        num_gaps: The training rows that lacked it. If there are any, a last feature marks them.
        imputed_below: If `num_gaps` is less, the network has not learned what that feature means,
            and a prediction averages over the values of similar rows.
        zone: The time zone of the training dates, or None if they had none.
        date_format: Their format, if they were text.
    """

    name: Any
    kind: str
    levels: tuple[Any, ...] = ()
    pooled: tuple[Any, ...] = ()
    cycles: tuple[str, ...] = ()
    fill: tuple[float, ...] = ()
    num_gaps: int = 0
    imputed_below: int = 20
    zone: str | None = dates.ANY_ZONE
    date_format: str | None = None

    @classmethod
    def learn(cls, name: Any, column: pd.Series, automatic: bool) -> tuple["Column", np.ndarray]:
        """The coding of a training column, and its features.

        Only the `automatic` estimators take text, dates and missing values.
        """
        where, values = arrays.column_of("x", name), kinds.cleaned(column)
        if automatic:
            kind, date_format = kinds.kind_of(where, column, values)
        else:
            arrays.refuse_missing(where, values)
            kind, date_format = CATEGORY if frames.is_categorical(column) else NUMBER, None
        coding = cls(name, kind, imputed_below=1, zone=None, date_format=date_format)
        if kind == CATEGORY:
            is_text = not frames.is_categorical(column)
            values = values.map(str, na_action="ignore").astype(object) if is_text else values
            own, pooled = _choose_levels(where, values.dropna(), automatic, is_text)
            coding = dataclasses.replace(coding, levels=own, pooled=pooled)
        elif kind == DATE:
            values = dates.as_dates(where, values, date_format)
            coding = dataclasses.replace(coding, zone=dates.zone_name(values))
        numbers = coding._numbers(values, automatic)
        is_missing = np.isnan(numbers)
        if kind in (DATE, TIME):
            cycles = ("day",) if kind == TIME else _cycles_in(numbers[~is_missing])
            coding = dataclasses.replace(coding, cycles=cycles)
        features = coding._expanded(numbers)
        fill = (np.median if kind == NUMBER else np.mean)(features[~is_missing], axis=0)
        coding = dataclasses.replace(
            coding, fill=tuple(fill.tolist()), num_gaps=int(is_missing.sum())
        )
        return coding, coding._filled(features, is_missing)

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

    def read(self, column: pd.Series, automatic: bool) -> tuple[np.ndarray, list[str]]:
        """The features of new rows, and what the user should know of levels that are new.

        The features are NaN where a prediction must average over the value.
        """
        values = kinds.cleaned(column)
        if not automatic:
            arrays.refuse_missing(arrays.column_of("x", self.name), values)
        numbers, notes = self._numbers(values, automatic), list[str]()
        is_missing = np.isnan(numbers)
        is_unknown = is_missing & (self.num_gaps < self.imputed_below)
        if self.kind == CATEGORY and (is_new := numbers < 0).any():
            numbers[is_new], notes = self._new_levels(values[is_new])
            is_unknown |= numbers < 0
        features = self._filled(self._expanded(numbers), is_missing)
        features[is_unknown] = np.nan
        return features, notes

    def features_at(self, numbers: np.ndarray) -> np.ndarray:
        """Those of rows with these values, days, or positions of a level."""
        return self._filled(self._expanded(numbers), np.isnan(numbers))

    def _numbers(self, values: pd.Series, automatic: bool) -> np.ndarray:
        """One number for each row: its value, its days, or its level's position. NaN is missing."""
        where = arrays.column_of("x", self.name)
        if self.kind == CATEGORY:
            return np.where(values.isna(), np.nan, levels.positions(values, self._all_levels))
        if self.kind == EMPTY:  # constant in training, and so without effect, whatever it holds
            return values.notna().to_numpy(float)
        if self.kind == TIME:
            return dates.as_times(where, values).to_numpy(float)
        if self.kind == DATE:
            found = dates.as_dates(where, values, self.date_format)
            return dates.days_since_1970(where, found, self.zone).to_numpy(float)
        if automatic or pd.api.types.infer_dtype(values) == "timedelta":
            return kinds.as_floats(where, values).to_numpy(float)
        return arrays.numeric_column(where, values.to_numpy(), False).astype(float)

    def _expanded(self, numbers: np.ndarray) -> np.ndarray:
        if self.kind == CATEGORY:
            dummies = np.arange(len(self.levels) + bool(self.pooled))
            return (np.minimum(numbers, len(self.levels))[:, None] == dummies).astype(float)
        angles = [math.tau * numbers / PERIODS[cycle] for cycle in self.cycles]
        return np.column_stack([numbers, *(f(a) for a in angles for f in (np.sin, np.cos))])

    def _filled(self, features: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        features[is_missing] = self.fill
        return np.column_stack([features, is_missing]) if self.num_gaps else features

    def _new_levels(self, values: pd.Series) -> tuple[np.ndarray, list[str]]:
        """The positions of values that match no level exactly, and notes on them."""
        found, notes = levels.positions(values, self._all_levels, ignore_spelling=True), []
        if (is_known := found >= 0).any():
            pair = [values[is_known].iloc[0], self._all_levels[found[is_known][0]]]
            notes.append(
                f"In column {self.name!r}, {_rows(is_known.sum())} spelled otherwise than in "
                f"training, and matched to the training level, for example {levels.shown(pair)}."
            )
        if len(unseen := values[~is_known]):
            examples = ", ".join(map(repr, unseen.unique()[: levels.MOST_SHOWN].tolist()))
            notes.append(
                f"In column {self.name!r}, {_rows(len(unseen))} at a level that was not in the "
                f"training data, such as {examples}. The first is row {unseen.index[0]}. Such a "
                "level counts as "
                + ("a rare one." if self.pooled else "unknown, so its prediction is an average.")
            )
        return np.where(is_known, found, len(self.levels) if self.pooled else -1), notes

    @property
    def _all_levels(self) -> tuple[Any, ...]:
        return self.levels + self.pooled


@stored_as("Columns")
@dataclasses.dataclass(frozen=True)
class Columns:
    """A coding for each column. Those of a table that `is_named` are matched by name."""

    columns: tuple[Column, ...]
    is_named: bool

    @classmethod
    def learn(cls, table: Any, automatic: bool) -> tuple["Columns", np.ndarray]:
        """The coding of a training table, and its features."""
        named = frames.as_frame("x", table).items()
        codings, features = zip(*(Column.learn(n, own, automatic) for n, own in named), strict=True)
        return cls(codings, frames.column_names(table) is not None), np.hstack(features)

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

    def numbers(self, name: str, table: Any, allow_nan: bool) -> np.ndarray:
        """The features of new rows."""
        names = tuple(column.name for column in self.columns)
        table = frames.match_columns(name, table, names if self.is_named else None)
        frame = frames.as_frame(name, table)
        if frame.shape[1] != len(names):
            raise ValueError(
                f"{name} has {frame.shape[1]} columns, but the model was fitted to {len(names)}. "
                "Keep the row axis even for a single row, as in x[[0]] or x.iloc[[0]]."
            )
        pairs = zip(self.columns, frame.items(), strict=True)
        found = [coding.read(column, allow_nan) for coding, (_, column) in pairs]
        if notes := [note for _, own in found for note in own]:
            warn("\n".join(notes))
        return np.hstack([features for features, _ in found])


def _choose_levels(
    where: str, values: pd.Series, automatic: bool, is_text: bool
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The levels that get a dummy each, and those that share one, in order of appearance."""
    counts = own = values.value_counts(sort=False)
    if automatic:
        names_rows = (counts == 1).sum() > len(values) / 2
        own = (counts[counts > 1] if names_rows else counts).nlargest(MOST_AUTOMATIC_LEVELS)
    elif len(counts) > MOST_LEVELS:
        raise ValueError(
            f"{where} has {len(counts):,} levels, and the limit is {MOST_LEVELS:,}. If the column "
            "is only a row identifier, drop it. Otherwise merge its rare levels."
        )
    needed = _BYTES_PER_FEATURE * len(values) * len(own)
    require_memory(
        {f"the number of rows, or that of the levels in {where[0].lower() + where[1:]}": needed}
    )
    advice = "If it only names the rows, drop it. If it holds amounts or dates, convert it."
    if len(own) < len(counts):
        warn(
            f"{where} has {len(counts):,} values in {len(values):,} rows. The "
            f"{len(counts) - len(own):,} rarest are treated as one. {advice}"
        )
    elif is_text and kinds.rare_texts(values).map(_has_digit).sum() > len(values) / 2:
        warn(
            f"{where} is read as {len(counts):,} categories, most of them rare. {advice} If that "
            "reading is right, confirm it with .astype('category')."
        )
    levels.warn_of_similar(where, counts.index)
    is_own = counts.index.isin(own.index)
    return tuple(counts.index[is_own]), tuple(counts.index[~is_own])


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _cycles_in(days: np.ndarray) -> tuple[str, ...]:
    """The cycles that the dates span, and that they sample often enough to follow."""
    if len(distinct := np.unique(days)) < 3:
        return ()
    span, spacing = np.ptp(distinct), np.diff(distinct).min()
    return tuple(cycle for cycle, period in PERIODS.items() if span >= period >= 3 * spacing)


def _rows(count: int) -> str:
    return "1 row is" if count == 1 else f"{count:,} rows are"
