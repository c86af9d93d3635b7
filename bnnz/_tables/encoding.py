"""The map between a user's units and labels and the arrays that a model sees."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from bnnz._core.records import stored_as
from bnnz._tables import arrays, frames, pairing
from bnnz._tables.columns import Columns
from bnnz._tables.features import Features
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Reader, Table, Targets

_CONSTANT = 1e-14  # of a column's size: a smaller sd is only rounding


class Scaling(NamedTuple):
    """The arithmetic of `Numbers`, as a pytree that works on NumPy's arrays and on JAX's."""

    shift: Any
    scale: Any
    constant: Any
    features: Features | None

    def encoded(self, numbers: Any) -> Any:
        xp = numbers.__array_namespace__()
        if self.constant is not None:
            numbers = xp.where(self.constant, self.shift, numbers)
        array = numbers if self.scale is None else (numbers - self.shift) / self.scale
        if self.features is None:
            return array
        return xp.concat([array, self.features.of(numbers, array)], axis=1)

    def decoded(self, array: Any) -> Any:
        return array if self.scale is None else array * self.scale + self.shift


@stored_as("Numbers")
@dataclasses.dataclass(frozen=True, eq=False)
class Numbers:
    """How a numeric table reaches the model: `(table - shift) / scale`, in a fixed row shape.

    `counts` has each column's summed weights in the likelihood, where handlers mask or scale it.
    A `reader` first makes numbers of what is no such table. The inputs that were `constant` in
    training have no scale, and nothing was learned of their effect, so they keep that value.
    With `features`, each encoded row goes on with the inputs that the network takes in its place.
    In the columns of y that have `point_masses`, the value that is encoded as zero has one.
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
    constant: np.ndarray | None = None
    features: Features | None = None
    point_masses: np.ndarray | None = None

    def standardising(self, array: np.ndarray, weights: np.ndarray | None = None) -> "Numbers":
        """This encoding with the mean and sd of `array`. A constant column is only shifted.

        A column that varies only where its `weights` are zero takes the moments of all its rows.
        """
        array = array.reshape(len(array), *self.row_shape).astype(np.float64)
        shift, scale = _moments(array, None)
        if weights is not None:
            own_shift, own_scale = _moments(array, np.broadcast_to(weights.T, array.T.shape).T)
            shift, scale = np.where(own_scale > 0, (own_shift, own_scale), (shift, scale))
        constant = np.asarray(scale == 0)
        if self.reader is not None:
            scale = np.where(self.reader.unscaled, 1.0, scale)
            if not isinstance(self.reader, Columns):  # a dict's integers may be codes
                shift = np.where(self.reader.unscaled, 0.0, shift)
                constant &= ~self.reader.unscaled
        return dataclasses.replace(
            self,
            shift=np.asarray(shift),
            scale=np.where(scale > 0, scale, 1.0),
            constant=constant if self.name == "x" and constant.any() else None,
        )

    def rescaling(self, array: np.ndarray, weights: np.ndarray | None) -> "Numbers":
        """This encoding with no shift, and the geometric mean of `array` as its scale."""
        logs = np.log(array.reshape(len(array), *self.row_shape).astype(np.float64))
        scale = np.asarray(np.exp(_moments(logs, weights)[0]))
        return dataclasses.replace(self, shift=np.zeros_like(scale), scale=scale)

    def read(self, table: Any) -> Table:
        """Check new rows, and return their numbers, in the user's units."""
        if isinstance(table, Table):
            return table
        if isinstance(table, Targets):
            return Table(table.numbers)
        index = pairing.index_of(table)
        if self.reader is not None:
            return Table(self.reader.numbers(self.name, table, self.allow_nan), row_index=index)
        table = frames.match_columns(self.name, table, self.columns)
        if self.name == "y":
            return Table(arrays.as_targets(table, self.allow_nan), row_index=index)
        return Table(arrays.as_numbers(self.name, table, self.allow_nan), row_index=index)

    def unknown_in(self, encoded: np.ndarray) -> np.ndarray | None:
        """The entries over whose values a prediction must average, if there are any."""
        is_coded = isinstance(self.reader, Columns)
        return unknown if is_coded and (unknown := np.isnan(encoded)).any() else None

    def encode(self, table: Any) -> np.ndarray:
        """Check `table`, and return it in the model's units and in JAX's working precision."""
        array = self.read(table).numbers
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
        array = self.scaling.encoded(array)
        dtype = jax.dtypes.canonicalize_dtype(float if array.dtype.kind == "f" else array.dtype)
        if dtype.kind == "f" and np.abs(ends(array.ravel())).max() > np.finfo(dtype).max:
            raise ValueError(f"{self.name} holds values too large for {dtype}. Rescale it.")
        return array.astype(dtype)

    def changed_constants(self, array: np.ndarray, tolerance: float) -> np.ndarray:
        """The entries of `constant` inputs that differ from their training value, or are NaN."""
        assert self.constant is not None and self.shift is not None
        return self.constant & ~np.isclose(array, self.shift, rtol=tolerance, atol=0)

    def decode(self, array: np.ndarray) -> np.ndarray:
        """Values in the user's units."""
        return self.scaling.decoded(self.without_features(array))

    @property
    def scaling(self) -> Scaling:
        """The map from a table's numbers to the model's."""
        return Scaling(self.shift, self.scale, self.constant, self.features)

    def without_features(self, encoded: np.ndarray) -> np.ndarray:
        """The part of encoded rows that holds the table's own numbers."""
        return encoded if self.features is None else encoded[:, : self.row_shape[0]]

    def is_continuous(self, encoded: np.ndarray) -> np.ndarray:
        """Which entries have a density, and so a Jacobian, rather than a point mass."""
        return ~((encoded == 0) & (False if self.point_masses is None else self.point_masses))

    def decode_spread(self, array: np.ndarray) -> np.ndarray:
        """Standard deviations in the user's units."""
        return array if self.scale is None else array * self.scale

    @property
    def sources(self) -> Sequence[Any]:
        """For each entry of a row, the name or number of the user's column that it comes from."""
        names = self.reader.sources if self.reader else self.columns
        return names or range(math.prod(self.row_shape))

    def groups(self) -> tuple[np.ndarray, list[Any]]:
        """The group of each of the network's inputs, and the groups' names.

        A group is one of the user's columns, or the ramps of one.
        """
        places, names = pd.factorize(pd.Index(list(self.sources), tupleize_cols=False))
        ramps, ramped = pd.factorize(places[self.features.ramped] if self.features else places[:0])
        return np.append(places, len(names) + ramps), [
            *names,
            *(f"{names[place]} (ramps)" for place in ramped),
        ]

    @property
    def input_names(self) -> list[Any]:
        """A name for each of the network's inputs."""
        names = list(self.columns or (f"x[{i}]" for i in range(math.prod(self.row_shape))))
        ramped = pd.Series(self.features.ramped if self.features else (), dtype=int)
        numbers = ramped.groupby(ramped).cumcount() + 1
        return names + [f"{names[p]} (ramp {n})" for p, n in zip(ramped, numbers, strict=True)]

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


def ends(array: np.ndarray) -> tuple[Any, Any]:
    """Each column's least and greatest number, ignoring NaN."""
    return np.fmin.reduce(array), np.fmax.reduce(array)


def _moments(array: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and its sd or 0. A power of two keeps the squares within range."""
    if (missing := np.isnan(array)).any():
        weights = np.where(missing, 0.0, 1.0 if weights is None else weights)
    if weights is not None:
        array = np.where(weights > 0, array, 0.0)
        weights = np.where(weights.any(axis=0), weights, 1.0)
    unit = np.ldexp(1.0, np.frexp(np.abs(array).max(axis=0))[1] - 1)
    mean = np.average(array / unit, 0, weights)
    sd = np.sqrt(np.average((array / unit - mean) ** 2, 0, weights))
    return unit * mean, np.where(sd > _CONSTANT, unit * sd, 0.0)


@stored_as("Imputation")
@dataclasses.dataclass(frozen=True)
class Imputation:
    """How a series' missing values are filled in, since its later rows depend on them.

    Attributes:
        site: The site that observes the series.
        count: So many of the missing values, from the first on, are latents.
        is_positive: Whether the site's support is the positive numbers, and not the real line.
    """

    site: str
    count: int
    is_positive: bool


@stored_as("Encoding")
@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """The encodings of the inputs and of the targets, as learned from the training data.

    Unless it `has_data`, the result was saved without them, and each of its rows is their mean.
    """

    x: Numbers
    y: Numbers | Labels
    imputation: Imputation | None = None
    has_data: bool = True
