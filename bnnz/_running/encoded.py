"""Learn how a model wants its tables: the kind and shape of y, and the rows that count."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnz._core import tables
from bnnz._core.encoding import Encoding, Labels, Numbers, Read
from bnnz._core.errors import warn
from bnnz._model.adapters import for_tables
from bnnz._model.inspection import inspect_model
from bnnz._model.program import Response
from bnnz._networks.base import adapted, conventions_of
from bnnz._target.data_checks import observes_inputs, some_points, weights_in, with_rows
from bnnz._target.rows import SIZE_ERRORS
from bnnz._target.target import Target


def encoded(
    model: Callable[..., Any], x: Read, x_encoding: Numbers, y: Any, whiten: bool, allow_nan: bool
) -> tuple[Target, Encoding]:
    """The model on the encoded tables, and their encoding."""
    inputs, weights, trial = x_encoding.encode(x), None, None
    if isinstance(y, Read):  # a dict or None, which stays as it is
        packed = Numbers("y", None, y.numbers.shape[1:], reader=y.reader)
        allow_nan = allow_nan or y.numbers.shape[1] > 1
        y_encoding: Numbers | Labels | None = dataclasses.replace(packed, allow_nan=allow_nan)
    else:
        model, y_encoding = adapted(model, y)
    rescales = conventions_of(model).rescales_targets
    if y_encoding is None:
        plain, trial = _trial(model, x_encoding, inputs, y, allow_nan)
        response = trial.program.response
        if response and response.is_weighted:
            weights = weights_in(trial, some_points(trial, 1)[0])
        if whiten and not trial.program.is_built_in and observes_inputs(trial):
            warn(
                "The model observes x, whose density then counts in standardised units. So its "
                "evidence compares only with that of other models under standardize=True."
            )
        # A factor of y has no known Jacobian.
        whitens_y = whiten and not trial.program.likelihood_factors
        y_encoding = _encode_targets(plain, response, y, weights, whitens_y)
        if whiten and isinstance(y_encoding, Numbers) and rescales:
            y_encoding = y_encoding.rescaling(plain.read(y))
    encoding = Encoding(x_encoding, y_encoding)
    if trial and weights is not None and whiten:
        encoding = _whitened_by_weights(trial, encoding, x, y, weights)
        inputs = encoding.x.encode(x)
    targets = encoding.y.encode(y)
    encoding.x.warn_if_rounded(x.numbers, inputs)
    encoding.x.warn_if_squeezed(x.numbers, weights)
    if isinstance(encoding.y, Numbers):
        encoding.y.warn_if_rounded(numbers := encoding.y.read(y), targets)
        if not rescales:
            encoding.y.warn_if_squeezed(numbers, weights)
    if trial and trial.y.dtype == targets.dtype:  # its program serves
        return Target(trial.program, *jax.device_put((inputs, targets))), encoding
    return _target(model, encoding, inputs, targets), encoding


def _target(model: Callable[..., Any], encoding: Encoding, x: np.ndarray, y: np.ndarray) -> Target:
    if np.isnan(y).all(axis=0).any():
        raise ValueError("A column of y has no value in any row. Drop it.")
    return Target(inspect_model(for_tables(model, encoding, y), x, y), *jax.device_put((x, y)))


def _trial(
    model: Callable[..., Any], x_encoding: Numbers, inputs: np.ndarray, y: Any, allow_nan: bool
) -> tuple[Numbers, Target]:
    """The model on y as it stands: one column as a vector, or else as the column that it was."""
    is_text = tables.holds_text("y", y)
    given = np.zeros(np.shape(y), int) if is_text else tables.as_targets(y, allow_nan)
    row_shape = tables.drop_unit_column(given).shape[1:]
    names = tables.column_names(y) if row_shape else None
    plain = Numbers("y", names, row_shape, True, allow_nan=allow_nan)
    limit = np.finfo(np.float32).max  # larger values may yet be standardised
    given = np.clip(given, -limit, limit) if given.dtype.kind == "f" else given
    try:
        return plain, _target(model, Encoding(x_encoding, plain), inputs, plain.encode(given))
    except (*SIZE_ERRORS, AttributeError):
        if given.shape[1:] == row_shape:
            raise
    plain = dataclasses.replace(plain, row_shape=(1,))
    return plain, _target(model, Encoding(x_encoding, plain), inputs, plain.encode(given))


def _encode_targets(
    plain: Numbers, response: Response | None, y: Any, weights: np.ndarray | None, whiten: bool
) -> Numbers | Labels:
    """The kind of target follows from the site that observes it."""
    if response is None:
        plain.read(y)
        return plain
    seen = True if weights is None else weights != 0
    if response.num_classes is not None and _has_gaps(plain, y):
        return Labels(np.arange(response.num_classes), plain.row_shape, True, True)
    if response.num_classes is not None:
        codes, labels = np.arange(response.num_classes), tables.as_labels("y", y)
        if (
            weights is not None
            and labels.dtype.kind in "biuf"
            and np.isin(labels[np.ravel(seen)], codes).all()
        ):
            return Labels(codes, plain.row_shape, has_fillers=True)
        return dataclasses.replace(Labels.learn(y, len(codes)), row_shape=plain.row_shape)
    targets = plain.read(y).reshape(-1, *plain.row_shape)
    _require_support(response, targets, seen)
    encoding = dataclasses.replace(plain, keeps_integers=response.discrete)
    return encoding.whitening(targets, weights) if whiten and response.unbounded else encoding


def _has_gaps(plain: Numbers, y: Any) -> bool:
    return plain.allow_nan and not tables.holds_text("y", y) and np.isnan(plain.read(y)).any()


def _whitened_by_weights(
    trial: Target, encoding: Encoding, x: Read, y: Any, weights: np.ndarray
) -> Encoding:
    """Standardise x as if each row came as often as its weight, and count y's for the Jacobian."""
    points, targets = some_points(trial, 2), encoding.y.encode(y)

    def weights_under(x_encoding: Numbers, y: Any = targets, point: int = 0) -> np.ndarray:
        return weights_in(with_rows(trial, x_encoding.encode(x), y), points[point])

    own = encoding.x.whitening(x.numbers, weights.reshape(len(weights), -1).mean(axis=1))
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
