"""Wrappers that make a model a function of two tables, x and y."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from bnnz._model import imputation, observed
from bnnz._tables.bundles import Absent, Bundle
from bnnz._tables.encoding import Encoding, Imputation

Model = Callable[..., Any]
_TARGETS = ("y", "obs")  # the usual names of the argument that is observed


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A model around another."""

    model: Model


def source_of(model: Model) -> Model:
    """The model as the user gave it."""
    return source_of(model.model) if isinstance(model, Adapter) else model


def for_tables(model: Model, encoding: Encoding, y: Any) -> Model:
    """The user's model as a function of the tables that this encoding makes, such as this y."""
    readers = [getattr(part, "reader", None) for part in (encoding.x, encoding.y)]
    bundles = [reader if isinstance(reader, Absent | Bundle) else None for reader in readers]
    model = _Unpacking(model, *bundles) if any(bundles) else model
    model = _OnFeatures(model, encoding.x.row_shape[0]) if encoding.x.features else model
    model = _Imputing(model, encoding.imputation) if encoding.imputation else model
    return _MaskingMissing(model) if np.isnan(y).any() else model


def arguments_of(model: Model, has_x: bool, has_y: bool) -> tuple[int, ...]:
    """Which of x and y, as 0 and 1, the model is called with. What is absent may be left out."""
    signature, present = inspect.signature(model), (0,) * has_x + (1,) * has_y
    second = [*signature.parameters, "", ""][1]
    problems = []
    for places in ((0, 1),) if second.lower() in _TARGETS else (present, (0, 1)):
        try:
            signature.bind(*places)
        except TypeError as error:
            problems.append(error)
        else:
            return places
    names = ", ".join("xy"[place] for place in present)
    raise TypeError(
        f"The model must be callable as model({names}), but {problems[0]}. Fix other arguments "
        "with functools.partial. Several arrays can go in a dict, and x may be None."
    )


@dataclasses.dataclass(frozen=True)
class _Unpacking(Adapter):
    x: Absent | Bundle | None
    y: Absent | Bundle | None

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        pairs = ((self.x, x), (self.y, y))
        data = [
            table if own is None or table is None else own.unpack(table) for own, table in pairs
        ]
        places = arguments_of(self.model, *(not isinstance(own, Absent) for own, _ in pairs))
        self.model(*(data[place] for place in places))


@dataclasses.dataclass(frozen=True)
class _OnFeatures(Adapter):
    """The model on the derived inputs, which follow this many numbers in each row."""

    count: int

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        self.model(x[:, self.count :], y)


@dataclasses.dataclass(frozen=True)
class _Imputing(Adapter):
    imputation: Imputation

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        if y is None:
            self.model(x, None)
        else:
            imputation.run(self.model, self.imputation, x, y)


@dataclasses.dataclass(frozen=True)
class _MaskingMissing(Adapter):
    """The model with every observed NaN masked."""

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        with _MissingMask():
            self.model(x, y)


class _MissingMask(Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or not msg["is_observed"] or observed.is_factor(msg):
            return
        fn, base, shape = msg["fn"], observed.base_of(msg["fn"]), jnp.shape(msg["value"])
        if base.event_shape:
            raise ValueError(
                f"y has a missing value, but site {msg['name']!r} observes a "
                f"{type(base).__name__}, whose entries cannot be left out one by one. "
                "Drop such rows."
            )
        seen = ~jnp.isnan(msg["value"]) & observed.mask_of(fn, shape)
        wide = base.expand(jnp.broadcast_shapes(base.batch_shape, shape))  # enumeration adds axes
        msg["fn"] = dist.MaskedDistribution(wide, seen).to_event(fn.event_dim)
