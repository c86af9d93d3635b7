"""Whether a fitted model can predict some rows, and which of their targets count."""

from functools import partial
from weakref import WeakKeyDictionary

import jax
import numpy as np

from bnnz._core.errors import warn
from bnnz._model.component import Component
from bnnz._model.inspection import require_unchanged
from bnnz._model.program import Program
from bnnz._networks.base import conventions_of
from bnnz._results.mixture import require_response, statistic_at
from bnnz._target.data_checks import require_indices, some_points, weights_in, with_rows
from bnnz._target.rows import SIZE_ERRORS, treats_rows_alone
from bnnz._target.target import Target

_ANY_ROWS = "Put such an array in a column of x, and size plates by len(x)."
_MIXES: WeakKeyDictionary[Program, bool] = WeakKeyDictionary()


def require_rows(target: Target, x: np.ndarray) -> None:
    """Raise if the model cannot predict at x, and warn if it would answer another question."""
    program, response = target.program, require_response(target.program)
    conventions_of(program.model).row_shape(x)
    for name in program.predicting.row_latents:
        raise ValueError(
            f"Site {name!r} has one value per training row, so the model cannot predict new "
            "rows. Integrate the site out, or use Result.draws."
        )
    if program.is_built_in or not program.predicting.works:
        return
    if response.joins_rows:
        warn(
            f"Site {response.name!r} observes all the rows as one event, as a Gaussian process "
            "does. Predictions are not conditioned on the training rows' y, and so tend to the "
            "prior's mean. Condition on them yourself, with Result.draws."
        )
    if _are_training_rows(target, x):
        return
    if not program.predicting.takes_any_rows:
        require_unchanged(program)
        try:
            _trace(target, x, None)
        except SIZE_ERRORS as error:
            raise ValueError(
                f"The model cannot take {len(x)} rows. It has the {len(target.x)} training rows "
                f"written into it, as in a plate's size or an array of error bars. {_ANY_ROWS}"
            ) from error
    if program.predicting.captures_rows:
        warn(
            "The model holds an array or a latent with one entry for each training row, such as "
            f"error bars or a mask, and applies it to these other rows too. {_ANY_ROWS}"
        )
    elif program.predicting.takes_any_rows and not response.joins_rows and _mixes_rows(target):
        warn(
            "The model's prediction for a row depends on the other rows of x, as it would with "
            "x.mean() or a lag. Here those are not the training rows. Unless you mean that, "
            "compute such things beforehand, or pass standardize=True."
        )
    if program.looks_up:
        require_unchanged(program)
        require_indices(with_rows(target, x), predicting=True)


def require_scores(target: Target, x: np.ndarray, y: np.ndarray) -> None:
    """Raise what scoring these rows would raise, without a posterior."""
    require_rows(target, x)
    _trace(target, x, y)


def seen_entries(target: Target, x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """The entries of y that the model's mask lets count, or None if it has none.

    A mask may be computed from y. But one that holds for the training rows alone is not for others.
    """
    if not require_response(target.program).is_weighted:
        return None
    require_unchanged(target.program)
    rows, point = with_rows(target, x, y), some_points(target, 1)[0]
    if not _are_training_rows(target, x):
        longer = with_rows(target, np.resize(x, (len(target.x) + 1, *x.shape[1:])))
        try:
            jax.eval_shape(longer.densities, np.zeros(target.dimension))
        except SIZE_ERRORS:
            return weights_in(rows, point, predicting=True) != 0
    return weights_in(rows, point) != 0


def _are_training_rows(target: Target, x: np.ndarray) -> bool:
    return x.shape == target.x.shape and np.allclose(x, target.x, rtol=1e-6, atol=0)


def _mixes_rows(target: Target) -> bool:
    if len(target.x) < 3 or target.program.predicting.is_random or target.program.convolves:
        return False
    if (mixes := _MIXES.get(target.program)) is None:
        require_unchanged(target.program)
        alone = treats_rows_alone(target, some_points(target, 1)[0], len(target.x) // 2, True)
        mixes = _MIXES[target.program] = alone is False
    return mixes


def _trace(target: Target, x: np.ndarray, y: np.ndarray | None) -> None:
    point = jax.eval_shape(target.values, np.zeros(target.dimension))
    rows = with_rows(target, x, y)
    score = partial(statistic_at, target.program, Component.log_prob, rows.y.shape)
    jax.eval_shape(score, point, x, (rows.y, None))
