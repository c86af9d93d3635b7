"""Whether a fitted model can predict some rows, and which of their targets count."""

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
    """The sites that the user asks to draw anew. The observed one starts a series afresh."""
    program = target.program
    names = [*(latent.name for latent in program.latents), *dict(program.discrete)]
    asked = {asked} if isinstance(asked, str) else set(asked)
    if unknown := sorted(asked - {*names, require_response(program).name}):
        raise ValueError(f"fresh names {unknown[0]!r}, but the latent sites are {names}.")
    if require_response(program).name in asked:
        return asked | set(program.predicting.row_latents)
    return asked


def unfitted(target: Target, x: np.ndarray) -> set[str]:
    """The latents for each row, unless these are the rows that they were fitted to."""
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
    """Whether it has latents for each row that reach other rows too, as a random walk's do."""
    predicting = target.program.predicting
    if not predicting.row_latents or predicting.ties_rows or predicting.is_process:
        return bool(predicting.row_latents)
    _require_unchanged_once(target, target.x)
    try:
        return bool(_latents_reach_later_rows(target, *some_points(target, 2)))
    except SIZE_ERRORS:  # no rows can follow the training rows
        return False


def warn_of_other_targets(target: Target, y: np.ndarray, start: int) -> None:
    """For a y of the training rows from `start` on, whose latents were fitted to their own y."""
    names, fitted = target.program.predicting.row_latents, np.asarray(target.y)[start:][: len(y)]
    if names and not are_same(y[: len(fitted)], fitted):
        warn(
            f"x holds training rows, which keep their fitted {names[0]!r}, but y is another. "
            f"If these are new cases, pass fresh={list(names)}."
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
                f"written into it, as in a plate's size or an array of error bars. {_ANY_ROWS}"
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
            "x.mean() or a lag. Here those are not the training rows. Unless you mean that, "
            "compute such things beforehand, or pass standardize=True."
        )
    if program.looks_up:
        _require_unchanged_once(target, x)
        require_indices(target, x)


def warn_if_unconditioned(target: Target, x: np.ndarray, is_series: bool) -> None:
    """Warn if the model ties its rows together, since these are predicted without the others."""
    program, response = target.program, require_response(target.program)
    if response.joins_rows:
        warn(
            f"Site {response.name!r} observes all the rows as one event, and bnnz cannot condition "
            "that on the training rows' y, so the predictions tend to the prior's mean. It can for "
            "a MultivariateNormal or MultivariateStudentT whose entries are each computed from "
            "their own rows of x."
        )
    elif not are_training_rows(target, x) and (
        is_series or program.predicting.ties_rows or latents_tie_rows(target)
    ):
        warn(
            "The model ties its rows together, as a series or a latent process does, but these "
            "rows start afresh from the prior: they do not come after the training rows, or bnnz "
            "cannot extend the model beyond those. To forecast, pass the training x with the new "
            "rows after it, or fit all the rows, with the unknown y as NaN and allow_nan=True. To "
            f"confirm that this is a separate series, pass fresh={response.name!r}."
        )


def warn_of_unread_targets(target: Target) -> None:
    """The model was fitted with a distribution that a prediction cannot compute."""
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
    """The entries of y that the model's mask lets count, or None if it has none.

    A mask may be computed from y. But one that holds for the training rows alone is not for others.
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
    """Once for each shape of x, as the checks that follow it trace the model only then."""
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
