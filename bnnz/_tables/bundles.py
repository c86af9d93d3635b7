"""Data that are no table, a dict of arrays or None, as the one table that the samplers take."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np

from bnnz._core.errors import require_count
from bnnz._core.records import stored_as
from bnnz._tables import frames, pairing
from bnnz._tables.arrays import as_numbers


@stored_as("Bundle")
@dataclasses.dataclass(frozen=True)
class Bundle:
    """A dict's arrays, side by side. `kinds` has NumPy's letter for each: "f", "i" or "b"."""

    keys: tuple[Any, ...]
    row_shapes: tuple[tuple[int, ...], ...]
    kinds: tuple[str, ...]

    @classmethod
    def learn(
        cls, name: str, arrays: Mapping[Any, Any], allow_nan: bool
    ) -> tuple["Bundle", np.ndarray]:
        """The layout of this dict, and its table."""
        if not arrays:
            raise ValueError(f"{name} is an empty dict. Pass None if the model has no {name}.")
        found = _entries(name, arrays, tuple(arrays), allow_nan)
        shapes, kinds = tuple(a.shape[1:] for a in found), tuple(a.dtype.kind for a in found)
        bundle = cls(tuple(arrays), shapes, kinds)
        return bundle, bundle._joined(name, found)

    @property
    def sources(self) -> tuple[Any, ...]:
        """For each column of the table, the key that it comes from."""
        return tuple(
            key for key, size in zip(self.keys, self._sizes, strict=True) for _ in range(size)
        )

    @property
    def unscaled(self) -> np.ndarray:
        """The columns of integers and flags, which may be codes, and so are never standardised."""
        return np.repeat([kind != "f" for kind in self.kinds], self._sizes)

    def numbers(self, name: str, arrays: Any, allow_nan: bool) -> np.ndarray:
        """The table. A data frame may stand for the dict."""
        arrays = frames.as_pandas(arrays)
        if not hasattr(arrays, "keys") or any(key not in arrays for key in self.keys):
            raise ValueError(f"{name} must be a dict with the training keys {list(self.keys)}.")
        return self._joined(name, _entries(name, arrays, self.keys, allow_nan))

    def _joined(self, name: str, found: list[np.ndarray]) -> np.ndarray:
        for key, shape, kind, array in zip(
            self.keys, self.row_shapes, self.kinds, found, strict=True
        ):
            if array.shape[1:] != shape:
                raise ValueError(
                    f"{name}[{key!r}] has shape {array.shape}, but the model was fitted to rows "
                    f"of shape {shape}."
                )
            held = array.astype(jnp.result_type(float)).astype(bool if kind == "b" else float)
            if kind != "f" and not np.array_equal(np.round(held), array):
                raise ValueError(
                    f"{name}[{key!r}] must hold whole numbers, as it did in training, and in "
                    "float32 none may exceed 16,777,216. If they are not codes or counts, "
                    "convert them to floats before the fit."
                )
        return np.hstack([array.reshape(len(array), -1).astype(float) for array in found])

    def unpack(self, table: Any) -> dict[Any, Any]:
        """The dict that a model gets."""
        parts = jnp.split(table, np.cumsum(self._sizes)[:-1], axis=1)
        types = {"f": table.dtype, "i": int, "b": bool}
        entries = zip(self.keys, self.row_shapes, self.kinds, parts, strict=True)
        return {
            key: part.reshape(len(part), *shape).astype(types[kind])
            for key, shape, kind, part in entries
        }

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.row_shapes]


@stored_as("Absent")
@dataclasses.dataclass(frozen=True)
class Absent:
    """None, as a column that holds 0 for the training rows, and 1 for any others."""

    num_rows: int

    sources, unscaled = (0,), np.ones(1, bool)

    def numbers(self, name: str, rows: Any, allow_nan: bool) -> np.ndarray:
        """None means the training rows, and a number so many new ones."""
        if rows is None:
            return np.zeros((self.num_rows, 1))
        if not isinstance(rows, Integral):
            raise TypeError(f"The model was fitted with no {name}. Pass None, or a number of rows.")
        require_count("The number of rows", rows)
        return np.ones((int(rows), 1))

    def unpack(self, table: Any) -> None:
        """What a model gets."""


def _entries(name: str, arrays: Any, keys: tuple[Any, ...], allow_nan: bool) -> list[np.ndarray]:
    advice = (
        "If a value does not have one entry per row, bind it to the model with functools.partial."
    )
    for key in keys:
        if np.isscalar(arrays[key]):
            raise ValueError(f"{name}[{key!r}] is a single value. {advice}")
    found = [as_numbers(f"{name}[{key!r}]", arrays[key], allow_nan) for key in keys]
    if len({len(array) for array in found}) > 1:
        lengths = dict(zip(keys, map(len, found), strict=True))
        raise ValueError(f"The entries of {name} have different lengths, {lengths}. {advice}")
    indexes = [index for key in keys if (index := pairing.index_of(arrays[key])) is not None]
    if any(not index.equals(indexes[0]) and set(index) == set(indexes[0]) for index in indexes):
        raise ValueError(
            f"The entries of {name} have the same index in different orders. Sort them alike, or "
            "pass arrays to pair them by position."
        )
    return found
