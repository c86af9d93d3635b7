"""Check whether a fitted model can predict given rows, and find which targets are scored."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import count_rows
from bnnz._compile.cache import jit_once
from bnnz._core.errors import warn
from bnnz._model.component import Component
from bnnz._model.execution import beginning_with, execute, log_likelihood, probing
from bnnz._model.inspection import require_unchanged
from bnnz._model.program import Program
from bnnz._networks.base import conventions_of
from bnnz._results.mixture import PRIOR_TEMPERATURE, require_response, statistic_at
from bnnz._target.data_checks import require_indices, some_points, weights_in, with_rows
from bnnz._target.rows import SIZE_ERRORS, predicted_terms, treats_rows_alone
from bnnz._target.target import Target, Values

_ANY_ROWS = "Put such an array in a column of x, and size plates by len(x)."
_MIXES: WeakKeyDictionary[Program, bool] = WeakKeyDictionary()


def fresh_sites(target: Target, asked: Any) -> set[str]:
    """The sites that the user asks to redraw. Naming the observed site starts a new series."""
    program = target.program
    names = [*(latent.name for latent in program.latents), *dict(program.discrete)]
    asked = {asked} if isinstance(asked, str) else set(asked)
    if unknown := sorted(asked - {*names, require_response(program).name}):
        raise ValueError(f"fresh names {unknown[0]!r}, but the latent sites are {names}.")
    if require_response(program).name in asked:
        return asked | set(program.predicting.row_latents)
    return asked


def unfitted(target: Target, x: np.ndarray) -> set[str]:
    """The names of the per-row latents, or an empty set if x is the training x."""
    return set(() if are_training_rows(target, x) else target.program.predicting.row_latents)


def without(
    target: Target, points: dict[str, np.ndarray], names: set[str]
) -> dict[str, np.ndarray]:
    """The points without these sites, which are then drawn from their tempered priors."""
    kept = {name: values for name, values in points.items() if name not in names}
    if target.temperature.prior != 1 and (names or target.program.predicting.row_latents):
        kept[PRIOR_TEMPERATURE] = np.full(count_rows(points), target.temperature.prior)
    return kept


def latents_tie_rows(target: Target) -> bool:
    """Whether the model has per-row latents that also affect other rows, as in a random walk."""
    predicting = target.program.predicting
    if not predicting.row_latents or predicting.ties_rows or predicting.is_process:
        return bool(predicting.row_latents)
    _require_unchanged_once(target, target.x)
    try:
        return bool(_latents_reach_later_rows(target, *some_points(target, 2)))
    except SIZE_ERRORS:  # no rows can follow the training rows
        return False


def warn_of_other_targets(target: Target, y: np.ndarray, start: int) -> None:
    """Warn if y differs from the training y (from row `start` on) that the latents fitted."""
    names, fitted = target.program.predicting.row_latents, np.asarray(target.y)[start:][: len(y)]
    if names and not are_same(y[: len(fitted)], fitted):
        warn(
            f"x holds training rows, which keep their fitted {names[0]!r}, but y differs from "
            f"the training y. If these are new cases, pass fresh={list(names)}."
        )


def require_rows(target: Target, x: np.ndarray, is_fresh: bool = False) -> None:
    """Raise if the model cannot predict at x, and warn if it would misread those rows."""
    program, response = target.program, require_response(target.program)
    conventions_of(program.source).row_shape(x)
    if program.is_built_in or not program.predicting.works or are_training_rows(target, x):
        return
    if not program.predicting.takes_any_rows:
        _require_unchanged_once(target, x)
        try:
            _require_size(target, x)
        except SIZE_ERRORS as error:
            raise ValueError(
                f"The model cannot take {len(x)} rows. It has the {len(target.x)} training rows "
                "hard-coded, for example in a plate's size or an array of error bars. "
                f"{_ANY_ROWS}"
            ) from error
    is_tied = response.joins_rows or program.predicting.ties_rows or latents_tie_rows(target)
    is_tied |= response.name in program.reads_y
    if program.predicting.captures_rows and not (is_fresh or is_tied):
        warn(
            "The model holds an array or a latent with one entry for each training row, such as "
            f"error bars or a mask, and applies it to these other rows too. {_ANY_ROWS}"
        )
    elif program.predicting.takes_any_rows and not is_tied and _mixes_rows(target):
        warn(
            "The model's prediction for a row depends on the other rows of x, as it would with "
            "x.mean() or a lag, and here those are not the training rows. Unless you intend "
            "that, compute such quantities beforehand, or fit with standardize=True."
        )
    if program.looks_up:
        _require_unchanged_once(target, x)
        require_indices(target, x)


def warn_if_unconditioned(target: Target, x: np.ndarray, is_series: bool) -> None:
    """Warn if the model's rows are dependent, since these are predicted without the others."""
    program, response = target.program, require_response(target.program)
    if response.joins_rows:
        warn(
            f"Site {response.name!r} observes all the rows as one event, and bnnz cannot "
            "condition that on the training rows' y, so the predictions tend to the prior mean. "
            "Conditioning works for a MultivariateNormal or MultivariateStudentT whose entries "
            "are each computed from their own rows of x."
        )
    elif not are_training_rows(target, x) and (
        is_series or program.predicting.ties_rows or latents_tie_rows(target)
    ):
        warn(
            "The model's rows are dependent, as in a series or a latent process, but these rows "
            "start afresh from the prior. Either they do not come after the training rows, or "
            "bnnz cannot extend the model beyond those. To forecast, pass the training x "
            "followed by the new rows, or fit all the rows with the unknown y as NaN and "
            "allow_nan=True. To confirm that this is a separate series, pass "
            f"fresh={response.name!r}."
        )


def warn_of_unread_targets(target: Target) -> None:
    """Warn that the fitted distribution uses values of y that are unavailable at prediction."""
    warn(
        f"The distribution of site {require_response(target.program).name!r} is computed from y, "
        "and not only from its earlier rows. Predictions use what the model does when y is None."
    )


def require_scores(target: Target, x: np.ndarray, y: np.ndarray) -> None:
    """Raise what scoring these rows would raise, without a posterior."""
    require_rows(target, x)
    if require_response(target.program).name not in target.program.reads_y:
        _trace(target, x, y)


def seen_entries(target: Target, x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """The entries of y that the model's mask includes, or None if the model has no mask.

    A mask may be computed from y. A mask that fits only the training rows is not applied to others.
    """
    if not require_response(target.program).is_weighted or target.program.is_built_in:
        return None
    require_unchanged(target.program)
    rows, point = with_rows(target, x, y), some_points(target, 1)[0]
    if not are_training_rows(target, x):
        longer = with_rows(target, np.resize(x, (len(target.x) + 1, *x.shape[1:])))
        try:
            jax.eval_shape(partial(_run, longer), point)
        except SIZE_ERRORS:
            return weights_in(rows, point, predicting=True) != 0
    return weights_in(rows, point) != 0


def are_training_rows(target: Target, x: np.ndarray) -> bool:
    """Whether x is the training x."""
    return are_same(x, target.x)


def are_same(a: Any, b: Any) -> bool:
    """Whether two arrays are equal, but for rounding."""
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)


@jit_once()
def _require_unchanged_once(target: Target, x: jax.Array) -> None:
    """Check once per shape of x, since the later checks trace the model only once per shape."""
    require_unchanged(target.program)


@jit_once()
def _require_size(target: Target, x: jax.Array) -> None:
    """Raise what the model raises on so many rows. Only the first call for a shape takes time."""
    _trace(target, x, None)


@jit_once()
def _latents_reach_later_rows(target: Target, point: Values, other: Values) -> jax.Array:
    """Whether a second copy of the rows, placed after the first, depends on the first's latents."""
    count, names = len(target.x), target.program.predicting.row_latents
    twice = with_rows(target, *(jnp.concatenate([part] * 2) for part in (target.x, target.y)))

    def later_terms(first: Values) -> jax.Array:
        fitted = {name: first[name] for name in names if name in first}
        return predicted_terms(twice, beginning_with(fitted, probing(point)))[count:]

    return ~jnp.isclose(later_terms(point), later_terms(other), 1e-6, 0, equal_nan=True).all()


def _mixes_rows(target: Target) -> bool:
    predicting = target.program.predicting
    if (
        len(target.x) < 3
        or predicting.is_random
        or predicting.row_latents
        or target.program.convolves
    ):
        return False
    if (mixes := _MIXES.get(target.program)) is None:
        require_unchanged(target.program)
        alone = treats_rows_alone(target, some_points(target, 1)[0], len(target.x) // 2, True)
        mixes = _MIXES[target.program] = alone is False
    return mixes


def _run(target: Target, point: Values) -> jax.Array:
    return log_likelihood(execute(target.program.model, target.x, target.y, probing(point)))


def _trace(target: Target, x: Any, y: np.ndarray | None) -> None:
    point = jax.eval_shape(target.values, np.zeros(target.dimension))
    if own := target.program.predicting.row_latents:
        point = {name: value for name, value in point.items() if name not in own}
    rows = with_rows(target, x, y)
    score = partial(statistic_at, target.program, Component.log_prob, rows.y.shape)
    jax.eval_shape(score, point, x, (rows.y, None))
