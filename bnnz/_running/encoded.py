"""Learn how a model wants its tables: the kind and shape of y, and the rows that count."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnz._core import tables
from bnnz._core.encoding import Encoding, Labels, Numbers
from bnnz._core.errors import warn
from bnnz._model.inspection import inspect_model
from bnnz._model.program import Response
from bnnz._networks.base import adapted, conventions_of
from bnnz._target.data_checks import some_points, weights_in, with_rows
from bnnz._target.rows import SIZE_ERRORS
from bnnz._target.target import Target


def encoded(
    model: Callable[..., Any], x: np.ndarray, x_encoding: Numbers, y: Any, whiten: bool
) -> tuple[Target, Encoding]:
    """The model on the encoded tables, and their encoding."""
    inputs, weights, trial = x_encoding.encode(x), None, None
    model, labels = adapted(model, y)
    if labels is not None:
        y_encoding: Numbers | Labels = labels
    else:
        plain, trial = _trial(model, inputs, y)
        response = trial.program.response
        if response and response.is_weighted:
            weights = weights_in(trial, some_points(trial, 1)[0])
        y_encoding = _encode_targets(plain, response, y, weights, whiten)
        if whiten and isinstance(y_encoding, Numbers) and conventions_of(model).rescales_targets:
            y_encoding = y_encoding.rescaling(tables.as_numbers("y", y))
    encoding = Encoding(x_encoding, y_encoding)
    if trial and weights is not None and whiten:
        encoding = _whitened_by_weights(trial, encoding, x, y, weights)
        inputs = encoding.x.encode(x)
    targets = encoding.y.encode(y)
    encoding.x.warn_if_rounded(x, inputs)
    encoding.x.warn_if_squeezed(x, weights)
    if isinstance(encoding.y, Numbers):
        encoding.y.warn_if_rounded(y, targets)
        if not conventions_of(model).rescales_targets:
            encoding.y.warn_if_squeezed(tables.as_numbers("y", y), weights)
    if trial and trial.y.dtype == targets.dtype:  # its program serves
        return Target(trial.program, *jax.device_put((inputs, targets))), encoding
    return _target(model, inputs, targets), encoding


def _target(model: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Target:
    return Target(inspect_model(model, x, y), *jax.device_put((x, y)))


def _trial(model: Callable[..., Any], inputs: np.ndarray, y: Any) -> tuple[Numbers, Target]:
    """The model on y as it stands: one column as a vector, or else as the column that it was."""
    given = np.zeros(np.shape(y), int) if tables.holds_text("y", y) else tables.as_numbers("y", y)
    row_shape = tables.drop_unit_column(given).shape[1:]
    plain = Numbers("y", tables.column_names(y) if row_shape else None, row_shape, True)
    limit = np.finfo(np.float32).max  # larger values may yet be standardised
    given = np.clip(given, -limit, limit) if given.dtype.kind == "f" else given
    try:
        return plain, _target(model, inputs, plain.encode(given))
    except (*SIZE_ERRORS, AttributeError):
        if given.shape[1:] == row_shape:
            raise
    plain = dataclasses.replace(plain, row_shape=(1,))
    return plain, _target(model, inputs, plain.encode(given))


def _encode_targets(
    plain: Numbers, response: Response | None, y: Any, weights: np.ndarray | None, whiten: bool
) -> Numbers | Labels:
    """The kind of target follows from the site that observes it."""
    if response is None:
        tables.as_numbers("y", y)
        return plain
    seen = True if weights is None else weights != 0
    if response.num_classes is not None:
        codes, labels = np.arange(response.num_classes), tables.as_labels("y", y)
        if (
            weights is not None
            and labels.dtype.kind in "biuf"
            and np.isin(labels[np.ravel(seen)], codes).all()
        ):
            return Labels(codes, plain.row_shape, has_fillers=True)
        return dataclasses.replace(Labels.learn(y, len(codes)), row_shape=plain.row_shape)
    targets = tables.as_numbers("y", y).reshape(-1, *plain.row_shape)
    _require_support(response, targets, seen)
    encoding = dataclasses.replace(plain, keeps_integers=response.discrete)
    return encoding.whitening(targets, weights) if whiten and response.unbounded else encoding


def _whitened_by_weights(
    trial: Target, encoding: Encoding, x: np.ndarray, y: Any, weights: np.ndarray
) -> Encoding:
    """Standardise x as if each row came as often as its weight, and count y's for the Jacobian."""
    points, targets = some_points(trial, 2), encoding.y.encode(y)

    def weights_under(x_encoding: Numbers, y: Any = targets, point: int = 0) -> np.ndarray:
        return weights_in(with_rows(trial, x_encoding.encode(x), y), points[point])

    own = encoding.x.whitening(x, weights.reshape(len(x), -1).mean(axis=1))
    final = weights_under(encoding.x)
    x_encoding = own if np.allclose(weights_under(own), final) else encoding.x
    raw = dataclasses.replace(encoding.x, shift=None, scale=None)
    if not np.allclose(weights_under(raw, trial.y), final):
        warn(
            "The model's mask or scale is computed from x or y, and changes when they are "
            "standardised. Pass standardize=False, and scale the other columns yourself."
        )
    if not np.allclose(weights_under(encoding.x, point=1), final):
        warn(
            "The model's mask or scale depends on a latent, so no one Jacobian takes its evidence "
            "to your units. Pass standardize=False."
        )
    if isinstance(encoding.y, Labels):
        return Encoding(x_encoding, encoding.y)
    return Encoding(
        x_encoding, dataclasses.replace(encoding.y, counts=np.asarray(final.sum(axis=0)))
    )


def _require_support(response: Response, targets: np.ndarray, seen: Any) -> None:
    outside = seen & ((targets < response.lower_bound) | (response.discrete & (targets % 1 != 0)))
    if outside.any():
        row = int(np.argwhere(outside)[0, 0])
        raise ValueError(
            f"y is {targets[row]} in row {row}, where site {response.name!r} has no probability. "
            "Correct the data, or change the site's distribution."
        )
