"""From a model and a user's tables to a checked target."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bnnz._core import tables
from bnnz._core.encoding import Encoding, Labels, Numbers
from bnnz._core.errors import require_flag
from bnnz._model.inspection import ObservedShapeError, inspect_model, require_model
from bnnz._model.program import Response
from bnnz._networks.base import adapted, conventions_of
from bnnz._target.target import Target


def prepare(
    model: Callable[..., Any], x: Any, y: Any, standardize: bool | None
) -> tuple[Target, Encoding]:
    """Check the data and the model, compiling nothing, and encode the one for the other."""
    if standardize is not None:
        require_flag("standardize", standardize)
    require_model(model)
    tables.require_same_order(x, y)
    inputs = tables.as_numbers("x", x)
    tables.require_equal_rows(len(inputs), len(tables.as_array("y", y)))
    conventions = conventions_of(model)
    whiten = conventions.whitens if standardize is None else standardize
    x_encoding = Numbers("x", tables.column_names(x), conventions.row_shape(inputs))
    if conventions.takes_integers:
        x_encoding = dataclasses.replace(x_encoding, keeps_integers=True)
    elif whiten:
        x_encoding = x_encoding.whitening(inputs)
    try:
        return _complete(model, inputs, x_encoding, y, whiten)
    except (TypeError, IndexError):
        # Integers go in as floats, whose arithmetic cannot overflow, unless they serve as indices.
        if whiten or inputs.dtype.kind == "f":
            raise
        return _complete(
            model, inputs, dataclasses.replace(x_encoding, keeps_integers=True), y, whiten
        )


def with_start(target: Target, start: Any) -> Target:
    """The target with a user's first values, of which those of no latent site are left out."""
    if start is None:
        return target
    if not isinstance(start, Mapping):
        raise TypeError(f"start must be a dict of values by site, not {type(start).__name__}.")
    program, values = target.program, {}
    latents = jax.eval_shape(target.values, np.zeros(target.dimension))
    for name, value in start.items():
        if name in program.deterministic or name in dict(program.statistics):
            continue
        if name not in latents:
            raise ValueError(f"start names {name!r}, but the latent sites are {list(latents)}.")
        values[name] = np.asarray(value, latents[name].dtype)
        if values[name].shape != latents[name].shape or not np.isfinite(values[name]).all():
            raise ValueError(
                f"start[{name!r}] must be finite and of shape {latents[name].shape}, but has shape "
                f"{values[name].shape}. Of a result's draws, take one."
            )
    return dataclasses.replace(target, start=jax.device_put(values) or None)


def _complete(
    model: Callable[..., Any], x: np.ndarray, x_encoding: Numbers, y: Any, whiten: bool
) -> tuple[Target, Encoding]:
    inputs = x_encoding.encode(x)
    model, labels = adapted(model, y)
    y_encoding = labels or _encode_targets(model, inputs, y, whiten)
    targets = y_encoding.encode(y)
    x_encoding.warn_if_rounded(x, inputs)
    if isinstance(y_encoding, Numbers):
        y_encoding.warn_if_rounded(y, targets)
    program = inspect_model(model, inputs, targets)
    return Target(program, *jax.device_put((inputs, targets))), Encoding(x_encoding, y_encoding)


def _encode_targets(
    model: Callable[..., Any], inputs: np.ndarray, y: Any, whiten: bool
) -> Numbers | Labels:
    """The kind of target follows from the site that observes it."""
    text = tables.holds_text("y", y)
    given = np.zeros(np.shape(y), int) if text else tables.as_numbers("y", y)
    row_shape = tables.drop_unit_column(given).shape[1:]
    columns = tables.column_names(y) if row_shape else None
    encoding = Numbers("y", columns, row_shape, keeps_integers=True)
    try:
        response = inspect_model(model, inputs, encoding.encode(given)).response
    except (ObservedShapeError, IndexError):
        if given.shape[1:] == encoding.row_shape:
            raise
        encoding = dataclasses.replace(encoding, row_shape=(1,))  # the model wants its column
        response = inspect_model(model, inputs, encoding.encode(given)).response
    if response is not None and response.num_classes is not None:
        labels = Labels.learn(y, response.num_classes)
        return dataclasses.replace(labels, row_shape=encoding.row_shape)
    targets = tables.as_numbers("y", y)
    if response is not None:
        _require_support(response, targets)
    discrete = response is None or response.discrete
    encoding = dataclasses.replace(encoding, keeps_integers=discrete)
    return encoding.whitening(targets) if whiten and response and response.unbounded else encoding


def _require_support(response: Response, targets: np.ndarray) -> None:
    outside = (targets < response.lower_bound) | (response.discrete & (targets % 1 != 0))
    if outside.any():
        row = int(np.argwhere(outside)[0, 0])
        raise ValueError(
            f"y is {targets[row]} in row {row}, where site {response.name!r} has no probability. "
            "Correct the data, or change the site's distribution."
        )
