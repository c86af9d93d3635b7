"""Find the encoding of the data that a model needs: the type and shape of y, and its weights."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnz._core.errors import warn
from bnnz._model.adapters import for_tables
from bnnz._model.inspection import inspect_model
from bnnz._model.program import Response
from bnnz._networks.base import Conventions, adapted, conventions_of, sized
from bnnz._tables import scale_checks
from bnnz._tables.encoding import Encoding, Numbers
from bnnz._tables.features import Features
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Table, Targets
from bnnz._target import series
from bnnz._target.data_checks import (
    censored_sides,
    observes_inputs,
    some_points,
    weights_in,
    with_rows,
)
from bnnz._target.rows import SIZE_ERRORS
from bnnz._target.target import Target


def encoded(
    model: Callable[..., Any],
    x: Table,
    y: Table | Targets,
    standardize: bool,
    row_weights: np.ndarray | None = None,
) -> tuple[Target, Encoding]:
    """The model on the encoded tables, and their encoding."""
    model, labels = adapted(model, y) if isinstance(y, Targets) else (model, None)
    conventions = conventions_of(model)
    forms = itertools.product(
        _input_forms(x, conventions, standardize, row_weights),
        _target_forms(y, labels, conventions, row_weights),
    )
    target, encoding = _in_accepted_form(model, x, y, [Encoding(*form) for form in forms])
    weights, is_own_scale = None, getattr(encoding.y, "scale", None) is not None
    if isinstance(y, Targets) and labels is None:
        response = target.program.response
        if response and response.is_weighted:
            weights = weights_in(target, some_points(target, 1)[0])
        if row_weights is not None:
            weights = ((np.ones(target.y.shape) if weights is None else weights).T * row_weights).T
        if not is_own_scale:
            target, encoding = _fitted_to_response(
                model, target, encoding, x, y, weights, standardize
            )
        encoding = _with_counts(encoding, np.asarray(target.y), weights)
    if standardize and target.program.censored:
        _require_same_censoring(target, encoding.x, x)
    if imputation := series.imputation_for(target):
        encoding = dataclasses.replace(encoding, imputation=imputation)
        target = _target(model, encoding, target.x, np.asarray(target.y))
    scale_checks.warn_if_rounded(encoding.x, x.numbers, np.asarray(target.x))
    if not conventions.robust:
        scale_checks.warn_if_squeezed(encoding.x, x.numbers, weights)
    if isinstance(encoding.y, Numbers):
        scale_checks.warn_if_rounded(encoding.y, y.numbers, np.asarray(target.y))
        if not conventions.rescales_targets:
            scale_checks.warn_if_squeezed(encoding.y, y.numbers, weights)
    return dataclasses.replace(target, row_weights=jax.device_put(row_weights)), encoding


def _input_forms(
    x: Table, conventions: Conventions, standardize: bool, row_weights: np.ndarray | None
) -> list[Numbers]:
    """Integers go in as floats, whose arithmetic cannot overflow, unless they serve as indices."""
    shape, takes_integers = conventions.row_shape(x.numbers), conventions.takes_integers
    form = Numbers("x", x.columns, shape, takes_integers, reader=x.reader, allow_nan=x.allow_nan)
    if conventions.robust or conventions.ramps:
        is_amount = ~x.reader.unscaled if x.reader else np.ones(shape, bool)
        counted = x.numbers if row_weights is None else x.numbers[row_weights > 0]
        features = Features.learn(counted, is_amount, conventions.robust, conventions.ramps)
        form = dataclasses.replace(form, features=features)
    if standardize and not takes_integers:
        return [form.standardising(x.numbers, row_weights)]
    if takes_integers or x.numbers.dtype.kind == "f":
        return [form]
    return [form, dataclasses.replace(form, keeps_integers=True)]


def _target_forms(
    y: Table | Targets,
    labels: Labels | None,
    conventions: Conventions,
    row_weights: np.ndarray | None,
) -> list[Numbers | Labels]:
    """A y of one column goes in as a vector, unless the model takes only the column."""
    if labels is not None:
        return [labels]
    if isinstance(y, Table):
        allow_nan = y.allow_nan or y.numbers.shape[1] > 1
        return [Numbers("y", None, y.numbers.shape[1:], reader=y.reader, allow_nan=allow_nan)]
    if y.shape[1:] == (1,):
        forms = [Numbers("y", None, shape, True, allow_nan=y.allow_nan) for shape in ((), (1,))]
    else:
        columns = y.columns if y.shape[1:] else None
        forms = [Numbers("y", columns, y.shape[1:], True, allow_nan=y.allow_nan)]
    weights = np.ones(y.shape[0]) if row_weights is None else row_weights
    own = None if y.holds_text else conventions.target_encoding(forms[0], y.numbers, weights)
    return [own] if own else [*forms]


def _in_accepted_form(
    model: Callable[..., Any], x: Table, y: Table | Targets, forms: list[Encoding]
) -> tuple[Target, Encoding]:
    """Trace the model with each encoding in turn, and return the first that works.

    There are several candidates only for integer inputs or a y of shape (n, 1). Only the model's
    own code can show whether it uses the integers as indices, or needs the column axis of y.
    """

    def traced(form: Encoding) -> tuple[Target, Encoding]:
        is_final = isinstance(form.y, Labels) or form.y.scale is not None
        targets = y if isinstance(y, Table) or is_final else _stand_in(y)
        return _target(model, form, form.x.encode(x), form.y.encode(targets)), form

    for form in forms[:-1]:
        with contextlib.suppress(*SIZE_ERRORS, AttributeError):
            return traced(form)
    return traced(forms[-1])


def _stand_in(y: Targets) -> Table:
    """Numbers to trace with, before it is known whether y holds labels or will be standardised."""
    if y.holds_text:
        return Table(np.zeros(y.shape, int))
    limit = np.finfo(np.float32).max
    return Table(np.clip(y.numbers, -limit, limit) if y.numbers.dtype.kind == "f" else y.numbers)


def _target(model: Callable[..., Any], encoding: Encoding, x: Any, y: np.ndarray) -> Target:
    if np.isnan(y).all(axis=0).any():
        raise ValueError("A column of y has no value in any row. Drop it.")
    model = for_tables(sized(model, encoding, y), encoding, y)
    return Target(inspect_model(model, x, y), *jax.device_put((x, y)))


def _fitted_to_response(
    model: Callable[..., Any],
    trial: Target,
    plain: Encoding,
    x: Table,
    y: Targets,
    weights: np.ndarray | None,
    standardize: bool,
) -> tuple[Target, Encoding]:
    """The final target and encoding, once a trace has shown which site observes y."""
    assert isinstance(plain.y, Numbers)
    program, inputs = trial.program, trial.x
    if standardize and not program.is_built_in and observes_inputs(trial):
        warn(
            "The model observes x, and the density of x is evaluated in standardised units. Its "
            "evidence is therefore comparable only with that of other models fitted with "
            "standardize=True."
        )
    # A factor of y has no known Jacobian.
    standardises_y = standardize and not program.likelihood_factors
    y_encoding = _encode_targets(plain.y, program.response, y, weights, standardises_y)
    if standardize and isinstance(y_encoding, Numbers) and conventions_of(model).rescales_targets:
        y_encoding = y_encoding.rescaling(y.numbers, weights)
    encoding = Encoding(plain.x, y_encoding)
    if weights is not None and standardize and program.response and program.response.is_weighted:
        encoding = _standardised_by_weights(trial, encoding, x, y, weights)
        inputs = jax.device_put(encoding.x.encode(x))
    targets = encoding.y.encode(y)
    if trial.y.dtype == targets.dtype:  # the traced program can be reused
        return Target(program, inputs, jax.device_put(targets)), encoding
    return _target(model, encoding, inputs, targets), encoding


def _encode_targets(
    plain: Numbers,
    response: Response | None,
    y: Targets,
    weights: np.ndarray | None,
    standardize: bool,
) -> Numbers | Labels:
    """The kind of target follows from the site that observes it."""
    if response is None:
        return plain
    seen = True if weights is None else weights != 0
    if response.num_classes is not None:
        codes = np.arange(response.num_classes)
        if y.allow_nan and not y.holds_text and np.isnan(y.numbers).any():
            return Labels(codes, plain.row_shape, has_fillers=True, allow_nan=True)
        are_numbers = weights is not None and y.labels.dtype.kind in "biuf"
        if are_numbers and np.isin(y.labels[np.ravel(seen)], codes).all():
            return Labels(codes, plain.row_shape, has_fillers=True)
        return dataclasses.replace(Labels.learn(y, len(codes)), row_shape=plain.row_shape)
    targets = y.numbers.reshape(-1, *plain.row_shape)
    _require_support(response, targets, seen)
    encoding = dataclasses.replace(plain, keeps_integers=response.discrete)
    return (
        encoding.standardising(targets, weights) if standardize and response.unbounded else encoding
    )


def _standardised_by_weights(
    trial: Target, encoding: Encoding, x: Table, y: Targets, weights: np.ndarray
) -> Encoding:
    """Standardise x as if each row came as often as its weight."""
    points, targets = some_points(trial, 2), encoding.y.encode(y)

    def weights_under(x_encoding: Numbers, y: Any = targets, point: int = 0) -> np.ndarray:
        return weights_in(with_rows(trial, x_encoding.encode(x), y), points[point])

    own = encoding.x.standardising(x.numbers, weights.reshape(len(weights), -1).mean(axis=1))
    final = weights_under(encoding.x)
    x_encoding = own if np.allclose(weights_under(own), final) else encoding.x
    raw = dataclasses.replace(encoding.x, shift=None, scale=None, constant=None)
    if not np.allclose(weights_under(raw, trial.y), final):
        warn(
            "The model's mask or scale is computed from x or y, and changes when they are "
            "standardised. Pass standardize=False, and scale the other columns yourself."
        )
    if not np.allclose(weights_under(encoding.x, point=1), final):
        warn(
            "The model's mask or scale depends on a latent, so no single Jacobian converts its "
            "evidence to your units. Pass standardize=False."
        )
    return Encoding(x_encoding, encoding.y)


def _with_counts(encoding: Encoding, y: np.ndarray, weights: np.ndarray | None) -> Encoding:
    """The encoding with the number of times that each column's Jacobian enters the evidence."""
    if isinstance(own := encoding.y, Labels) or own.scale is None:
        return encoding
    if weights is None and own.point_masses is None:
        return encoding
    counts = np.sum(own.is_continuous(y) * (1 if weights is None else weights), 0, float)
    return dataclasses.replace(encoding, y=dataclasses.replace(own, counts=np.asarray(counts)))


def _require_same_censoring(target: Target, encoding: Numbers, x: Table) -> None:
    raw = dataclasses.replace(encoding, shift=None, scale=None, constant=None).encode(x)
    point = some_points(target, 1)[0]
    sides = (censored_sides(own, point) for own in (target, with_rows(target, raw, target.y)))
    if not np.array_equal(*sides):
        raise ValueError(
            "The censoring indicators are computed from x, and change when x is standardised. "
            "Pass x as a dict, whose integers and booleans are not standardised, or pass "
            "standardize=False."
        )


def _require_support(response: Response, targets: np.ndarray, seen: Any) -> None:
    outside = seen & ((targets < response.lower_bound) | (response.discrete & (targets % 1 > 0)))
    if outside.any():
        row = int(np.argwhere(outside)[0, 0])
        raise ValueError(
            f"y is {targets[row]} in row {row}, where site {response.name!r} has zero "
            "probability. Correct the data, or change the site's distribution."
        )
