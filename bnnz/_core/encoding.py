"""The map between a user's units and labels and the arrays that a model sees."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from bnnz._core import tables
from bnnz._core.bundles import Absent, Bundle
from bnnz._core.column_types import warn_of_twins
from bnnz._core.columns import Columns
from bnnz._core.errors import warn
from bnnz._core.records import stored_as

_CONSTANT = 1e-14  # of a column's size: a smaller sd is only rounding
_FAR = 10  # training ranges
_ROWS_CHECKED = 1000
# A column is squeezed if all but its wildest 2% lie within a thousandth of its range. Log-normal
# data with an sd of 2 come to a fiftieth. Among a handful of rows any gap may be chance.
_TAME, _SQUEEZED, _FEWEST_ROWS = 0.98, 1e-3, 8

Reader = Absent | Bundle | Columns


class Read(NamedTuple):
    """A table that is in numbers already, with what read it, and whether others may have gaps."""

    numbers: np.ndarray
    reader: Reader | None = None
    allow_nan: bool = False


@stored_as("Numbers")
@dataclasses.dataclass(frozen=True, eq=False)
class Numbers:
    """How a numeric table reaches the model: `(table - shift) / scale`, in a fixed row shape.

    `counts` has each column's summed weights in the likelihood, where handlers mask or scale it.
    A `reader` first makes numbers of what is no such table.
    """

    name: str
    columns: tuple[Any, ...] | None
    row_shape: tuple[int, ...]
    keeps_integers: bool = False
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    counts: np.ndarray | None = None
    reader: Reader | None = None
    allow_nan: bool = False

    def whitening(self, array: np.ndarray, weights: np.ndarray | None = None) -> "Numbers":
        """This encoding with the mean and sd of `array`. A constant column is only shifted.

        A column that varies only where its `weights` are zero takes the moments of all its rows.
        """
        array = array.reshape(len(array), *self.row_shape).astype(np.float64)
        shift, scale = _moments(array, None)
        if weights is not None:
            own_shift, own_scale = _moments(array, np.broadcast_to(weights.T, array.T.shape).T)
            shift, scale = np.where(own_scale > 0, (own_shift, own_scale), (shift, scale))
        if self.reader is not None:
            scale = np.where(self.reader.unscaled, 1.0, scale)
            if not isinstance(self.reader, Columns):
                shift = np.where(self.reader.unscaled, 0.0, shift)
        return dataclasses.replace(
            self, shift=np.asarray(shift), scale=np.where(scale > 0, scale, 1.0)
        )

    def rescaling(self, array: np.ndarray) -> "Numbers":
        """This encoding with no shift, and the geometric mean of `array` as its scale."""
        logs = np.log(array.reshape(len(array), *self.row_shape).astype(np.float64))
        scale = np.asarray(np.exp(np.nanmean(logs, axis=0)))
        return dataclasses.replace(self, shift=np.zeros_like(scale), scale=scale)

    def read(self, table: Any) -> np.ndarray:
        """Check `table`, and return its numbers, in the user's units."""
        if isinstance(table, Read):
            return table.numbers
        if self.reader is not None:
            return self.reader.numbers(self.name, table, self.allow_nan)
        table = tables.match_columns(self.name, table, self.columns)
        if self.name == "y":
            return tables.as_targets(table, self.allow_nan)
        return tables.as_numbers(self.name, table, self.allow_nan)

    def unknown_in(self, encoded: np.ndarray) -> np.ndarray | None:
        """The entries over whose values a prediction must average, if there are any."""
        is_coded = isinstance(self.reader, Columns)
        return gaps if is_coded and (gaps := np.isnan(encoded)).any() else None

    def encode(self, table: Any) -> np.ndarray:
        """Check `table`, and return it in the model's units and in JAX's working precision."""
        array = self.read(table)
        if array.shape[1:] != self.row_shape and not {array.shape[1:], self.row_shape} <= {
            (),
            (1,),
        }:
            raise ValueError(
                f"{self.name} has shape {array.shape}, but the model was fitted to rows of shape "
                f"{self.row_shape}. Keep the row axis even for a single row, as in x[[0]] or "
                "x.iloc[[0]]."
            )
        array = array.reshape(len(array), *self.row_shape)
        if not self.keeps_integers and array.dtype.kind != "f":
            array = array.astype(np.float64)
        if self.scale is not None:
            array = (array - self.shift) / self.scale
        dtype = jax.dtypes.canonicalize_dtype(float if array.dtype.kind == "f" else array.dtype)
        if dtype.kind == "f" and np.abs(_ends(array.ravel())).max() > np.finfo(dtype).max:
            raise ValueError(f"{self.name} holds values too large for {dtype}. Rescale it.")
        return array.astype(dtype)

    def decode(self, array: np.ndarray) -> np.ndarray:
        """Values in the user's units."""
        return array if self.scale is None else array * self.scale + self.shift

    def decode_spread(self, array: np.ndarray) -> np.ndarray:
        """Standard deviations in the user's units."""
        return array if self.scale is None else array * self.scale

    def warn_if_rounded(self, table: np.ndarray, encoded: np.ndarray) -> None:
        """Unwhitened data far from zero, such as dates, can lose their spread in float32."""
        if self.scale is not None or encoded.dtype != np.float32:
            return
        rows = slice(None, None, -(-len(encoded) // _ROWS_CHECKED))
        exact = table[rows].astype(np.float64)
        errors = exact - encoded[rows].reshape(exact.shape)
        lost = errors.std(axis=0) > 0.01 * exact.std(axis=0) + 1e-14 * abs(exact).max(axis=0)
        if lost.any():
            warn(
                f"In float32, {self._first_of(lost)} is rounded by over 1% of its spread. "
                "Subtract its mean, pass standardize=True, or set jax_enable_x64."
            )

    def warn_if_far(self, encoded: np.ndarray, training: Any) -> None:
        """Other units, or a pipeline's step left out, would give plausible and wrong answers."""
        if self.scale is None:
            return
        (least, most), (low, high) = _ends(np.asarray(training)), _ends(encoded)
        beyond = np.maximum(least - low, high - most)
        if (far := beyond > _FAR * np.maximum(most - least, 1)).any():
            warn(
                f"In {self._first_of(far)}, a value lies over {_FAR} times the training range "
                "outside it, where predictions mean little. Check its units, and any transform."
            )

    def warn_if_squeezed(self, table: np.ndarray, weights: np.ndarray | None) -> None:
        """A few wild values would set the scale, and leave the other rows nearly equal."""
        if self.scale is None or len(table) < _FEWEST_ROWS:
            return
        kept = np.flatnonzero(
            np.ones(len(table)) if weights is None else weights.reshape(len(table), -1).all(axis=1)
        )
        values = ((table.reshape(-1, *self.row_shape)[kept] - self.shift) / self.scale).reshape(
            len(kept), -1
        )
        distances = np.abs(values - np.median(values, axis=0)) if len(kept) else np.zeros((1, 1))
        rest = np.quantile(distances, _TAME, axis=0, method="lower")
        if (squeezed := (rest > 0) & (rest < _SQUEEZED * distances.max(axis=0))).any():
            row = kept[distances[:, squeezed.argmax()].argmax()]
            warn(
                f"In {self._first_of(squeezed)}, row {row} lies over {1 / _SQUEEZED:,.0f} times as "
                "far out as nearly all the others, and so sets the scale on which they look alike. "
                "Correct or drop such rows, or transform the column."
            )

    def _first_of(self, marked: np.ndarray) -> str:
        names = self.reader.sources if self.reader else self.columns
        column = (names or range(marked.size))[int(marked.argmax())]
        return f"column {column!r} of {self.name}"

    def log_jacobians(self, weights: Any = 1.0) -> np.ndarray:
        """What rows' log densities gain on going to the user's units, at these entries' weights."""
        gains = np.zeros(self.row_shape) if self.scale is None else -np.log(self.scale)
        return np.sum(weights * gains, axis=tuple(range(-len(self.row_shape), 0)))

    def total_log_jacobian(self, num_rows: int) -> float:
        """What the log-likelihood of the training rows gains."""
        is_plain = self.counts is None
        return float(
            num_rows * self.log_jacobians() if is_plain else self.log_jacobians(self.counts)
        )


def _ends(array: np.ndarray) -> tuple[Any, Any]:
    """Each column's least and greatest number, past any gaps."""
    return np.fmin.reduce(array), np.fmax.reduce(array)


def _moments(array: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and its sd or 0. A power of two keeps the squares within range."""
    if (gaps := np.isnan(array)).any():
        weights = np.where(gaps, 0.0, 1.0 if weights is None else weights)
    if weights is not None:
        array = np.where(weights > 0, array, 0.0)
        weights = np.where(weights.any(axis=0), weights, 1.0)
    unit = np.ldexp(1.0, np.frexp(np.abs(array).max(axis=0))[1] - 1)
    mean = np.average(array / unit, 0, weights)
    sd = np.sqrt(np.average((array / unit - mean) ** 2, 0, weights))
    return unit * mean, np.where(sd > _CONSTANT, unit * sd, 0.0)


@stored_as("Labels")
@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """How class labels reach the model: as their positions in `classes`.

    If it `has_fillers`, the classes count from 0, and any other integer passes, for a mask to hide.
    So does NaN, if `allow_nan`.
    """

    classes: np.ndarray
    row_shape: tuple[int, ...] = ()
    has_fillers: bool = False
    allow_nan: bool = False

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The labels at these positions."""
        return codes if self.has_fillers else self.classes[codes.astype(int)]

    def log_jacobians(self, weights: Any = 1.0) -> np.ndarray:
        return np.zeros(())

    def total_log_jacobian(self, num_rows: int) -> float:
        return 0.0

    @classmethod
    def learn(cls, table: Any, num_classes: int | None = None) -> "Labels":
        """The labels of `table`: sorted, or in the order of a pandas categorical.

        `num_classes` brings in classes that the table lacks, if they are a categorical's other
        categories or the integers from 0.
        """
        classes = np.unique(tables.as_labels("y", table))
        if (declared := tables.categories(table)) is not None:
            used = pd.Index(declared).isin(classes)
            classes = declared if num_classes == len(declared) else declared[used]
        warn_of_twins("y", classes.tolist())
        if classes.dtype.kind == "f" and not (np.isfinite(classes) & (classes % 1 == 0)).all():
            raise ValueError(
                "y holds fractional or infinite values, which are not class labels. "
                "Use Regression(), or convert the labels to text."
            )
        if num_classes is None:
            if len(classes) < 2:
                raise ValueError(
                    f"y holds the one class {classes.tolist()[0]!r}. Give two or more."
                )
        elif len(classes) != num_classes:
            if classes.dtype.kind not in "biuf" or not 0 <= classes[0] <= classes[-1] < num_classes:
                raise ValueError(
                    f"The model has {num_classes} classes, but y holds {len(classes)} labels: "
                    f"{classes[:10].tolist()}. Make y a pandas categorical with all the classes, "
                    f"or number the labels from 0 to {num_classes - 1}."
                )
            classes = np.arange(num_classes)
        return cls(classes)

    def encode(self, table: Any) -> np.ndarray:
        """Check the labels, and return their positions."""
        if self.allow_nan and np.isnan(given := tables.as_numbers("y", table, True)).any():
            return given.astype(jax.dtypes.canonicalize_dtype(float)).reshape(-1, *self.row_shape)
        labels = tables.as_labels("y", table)
        if self.has_fillers and labels.dtype.kind in "biuf" and not (labels % 1).any():
            return labels.astype(np.int32).reshape(len(labels), *self.row_shape)
        position = {label: i for i, label in enumerate(_as_objects(self.classes))}
        codes = pd.Series([position.get(label) for label in _as_objects(labels)], dtype=float)
        if codes.isna().any():
            row = int(codes.isna().argmax())
            raise ValueError(
                f"y holds the label {labels.tolist()[row]!r} in row {row}, which training never "
                f"saw. The classes are {self.classes.tolist()}. Drop such rows, or declare every "
                "class in the model, as in Classification(num_classes)."
            )
        return codes.to_numpy(np.int32).reshape(len(codes), *self.row_shape)


def _as_objects(labels: np.ndarray) -> list[Any]:
    """NumPy would give a date as an integer or a `datetime`, by its unit."""
    return (pd.Index(labels) if labels.dtype.kind in "mM" else labels).tolist()


@stored_as("Encoding")
@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """The encodings of the inputs and of the targets, as learned from the training data."""

    x: Numbers
    y: Numbers | Labels
