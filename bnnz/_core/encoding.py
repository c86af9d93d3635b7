"""The map between a user's units and labels and the arrays that a model sees."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd

from bnnz._core import tables
from bnnz._core.errors import warn
from bnnz._core.records import stored_as

_FAR = 10  # training ranges
_ROWS_CHECKED = 1000


@stored_as("Numbers")
@dataclasses.dataclass(frozen=True, eq=False)
class Numbers:
    """How a numeric table reaches the model: `(table - shift) / scale`, in a fixed row shape."""

    name: str
    columns: tuple[Any, ...] | None
    row_shape: tuple[int, ...]
    keeps_integers: bool = False
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None

    def whitening(self, array: np.ndarray) -> "Numbers":
        """This encoding with the mean and sd of `array`. A constant column is only shifted."""
        array = array.reshape(len(array), *self.row_shape).astype(np.float64)
        varies = np.ptp(array, axis=0) > 1e-14 * np.abs(array).max(axis=0)
        scale = np.where(varies, array.std(axis=0), 1.0)
        return dataclasses.replace(self, shift=np.asarray(array.mean(axis=0)), scale=scale)

    def encode(self, table: Any) -> np.ndarray:
        """Check `table`, and return it in the model's units and in JAX's working precision."""
        array = tables.as_numbers(self.name, tables.match_columns(self.name, table, self.columns))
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
        if dtype.kind == "f" and max(array.max(), -array.min()) > np.finfo(dtype).max:
            raise ValueError(f"{self.name} holds values too large for {dtype}. Rescale it.")
        return array.astype(dtype)

    def decode(self, array: np.ndarray) -> np.ndarray:
        """Values in the user's units."""
        return array if self.scale is None else array * self.scale + self.shift

    def decode_spread(self, array: np.ndarray) -> np.ndarray:
        """Standard deviations in the user's units."""
        return array if self.scale is None else array * self.scale

    def warn_if_rounded(self, table: Any, encoded: np.ndarray) -> None:
        """Unwhitened data far from zero, such as dates, can lose their spread in float32."""
        if self.scale is not None or encoded.dtype != np.float32:
            return
        rows = slice(None, None, -(-len(encoded) // _ROWS_CHECKED))
        exact = np.asarray(table)[rows].astype(np.float64)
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
        least, most = np.min(np.asarray(training), axis=0), np.max(np.asarray(training), axis=0)
        beyond = np.maximum(least - encoded.min(axis=0), encoded.max(axis=0) - most)
        if (far := beyond > _FAR * np.maximum(most - least, 1)).any():
            warn(
                f"In {self._first_of(far)}, a value lies over {_FAR} times the training range "
                "outside it, where predictions mean little. Check its units, and any transform."
            )

    def _first_of(self, marked: np.ndarray) -> str:
        column = (self.columns or range(marked.size))[int(marked.argmax())]
        return f"column {column!r} of {self.name}"

    @property
    def log_jacobian(self) -> float:
        """What one row's log density gains on going from the model's units to the user's."""
        return 0.0 if self.scale is None else -float(np.log(self.scale).sum())


@stored_as("Labels")
@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """How class labels reach the model: as their positions in `classes`."""

    classes: np.ndarray
    row_shape: tuple[int, ...] = ()
    log_jacobian = 0.0

    @classmethod
    def learn(cls, table: Any, num_classes: int | None = None) -> "Labels":
        """The labels of `table`: sorted, or in the order of a pandas categorical.

        `num_classes` brings in classes that the table lacks, if they are a categorical's other
        categories or the integers from 0.
        """
        classes = np.unique(tables.as_labels("y", table))
        if (declared := tables.categories(table)) is not None:
            used = np.isin(declared, classes)
            classes = declared if num_classes == len(declared) else declared[used]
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
        labels = tables.as_labels("y", table)
        position = {label: i for i, label in enumerate(self.classes.tolist())}
        codes = pd.Series(labels.tolist(), dtype=object).map(position.get)
        if codes.isna().any():
            row = int(codes.isna().argmax())
            raise ValueError(
                f"y holds the label {labels.tolist()[row]!r} in row {row}, which training never "
                f"saw. The classes are {self.classes.tolist()}. Drop such rows, or declare every "
                "class in the model, as in Classification(num_classes)."
            )
        return codes.to_numpy(np.int32).reshape(len(codes), *self.row_shape)


@stored_as("Encoding")
@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """The encodings of the inputs and of the targets, as learned from the training data."""

    x: Numbers
    y: Numbers | Labels
