"""Class labels, as the integers that a model sees."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd

from bnnz._core.records import stored_as
from bnnz._tables import levels
from bnnz._tables.reading import Targets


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

    def is_continuous(self, encoded: np.ndarray) -> np.ndarray:
        """Which entries have a density: none."""
        return np.zeros(encoded.shape, bool)

    def log_jacobians(self, weights: Any = 1.0) -> np.ndarray:
        return np.zeros(())

    def total_log_jacobian(self, num_rows: int) -> float:
        return 0.0

    @classmethod
    def learn(cls, y: Targets, num_classes: int | None = None) -> "Labels":
        """The labels of y: sorted, or in the order of a pandas categorical.

        `num_classes` brings in classes that y lacks, if they are a categorical's other
        categories or the integers from 0.
        """
        classes = np.unique(y.labels)
        if (declared := y.categories) is not None:
            used = pd.Index(declared).isin(classes)
            classes = declared if num_classes == len(declared) else declared[used]
        levels.warn_of_similar("y", classes.tolist())
        if classes.dtype.kind == "f" and not (np.isfinite(classes) & (classes % 1 == 0)).all():
            raise ValueError(
                "y holds fractional or infinite values, which are not class labels. "
                "Use Regression(), or convert the labels to text."
            )
        if num_classes is None:
            if len(classes) < 2:
                raise ValueError(
                    f"y holds only the one class {classes.tolist()[0]!r}. Classification needs "
                    "two or more."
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

    def encode(self, y: Any) -> np.ndarray:
        """Check the labels, and return their positions."""
        y = y if isinstance(y, Targets) else Targets(y, self.allow_nan)
        if self.allow_nan and np.isnan(given := y.numbers).any():
            return given.astype(jax.dtypes.canonicalize_dtype(float)).reshape(-1, *self.row_shape)
        labels = y.labels
        if self.has_fillers and labels.dtype.kind in "biuf" and not (labels % 1).any():
            return labels.astype(np.int32).reshape(len(labels), *self.row_shape)
        codes = levels.positions(_as_objects(labels), _as_objects(self.classes))
        if (codes < 0).any():
            row = int(np.argmax(codes < 0))
            raise ValueError(
                f"y holds the label {labels.tolist()[row]!r} in row {row}, which training never "
                f"saw. {self._advice_on(labels.tolist()[row])}"
            )
        return codes.astype(np.int32).reshape(len(codes), *self.row_shape)

    def _advice_on(self, label: Any) -> str:
        classes = self.classes.tolist()
        if (place := levels.positions([label], classes, ignore_spelling=True)[0]) >= 0:
            return (
                f"The labels {levels.shown([label, classes[place]])} differ only in case, spaces "
                "or Unicode form. Spell it as in training."
            )
        return (
            f"The classes are {classes}. Drop such rows, or declare every class in the model, as "
            "in Classification(num_classes)."
        )


def _as_objects(labels: np.ndarray) -> list[Any]:
    """NumPy would give a date as an integer or a `datetime`, by its unit."""
    return (pd.Index(labels) if labels.dtype.kind in "mM" else labels).tolist()
