"""Decide which other rows a prediction is conditioned on.

Most models need none. A Gaussian process is conditioned on the training rows. In a series, the new
rows are a stretch of the training rows, or follow them, or form a separate series. To decide which,
any column of x that increases through the training rows is treated as the time.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import take
from bnnz._compile.cache import jit_once
from bnnz._core.errors import warn
from bnnz._model import imputation, observed
from bnnz._model.component import PROCESSES
from bnnz._model.execution import beginning_with, from_values, probing
from bnnz._results import new_rows
from bnnz._results.conditioned import Context, Continued, Process
from bnnz._results.mixture import Mixture, require_response, sites_at
from bnnz._results.sites import Site
from bnnz._target.data_checks import with_rows
from bnnz._target.rows import predicted_terms
from bnnz._target.target import Target, Values

_EVEN = 0.2  # the relative tolerance for equal time steps, which lets months count as equal
# in nats per row. A float32 Cholesky factor changes slightly with the size of the matrix.
_MOST_CHANGE = 0.02

Points = dict[str, np.ndarray]


def conditioned(
    site: Site,
    points: Points,
    weights: np.ndarray,
    x: np.ndarray,
    y: np.ndarray | None,
    fresh: set[str],
) -> Mixture | None:
    """The predictions at x given other rows, or None if the model cannot or need not have any.

    Args:
        y: The whole y of these rows, if they are being scored and `site.reads_y`.
        fresh: The sites that the user asked to draw anew. They make these rows another series.
    """
    target = site.target
    program, points = target.program, new_rows.without(target, points, fresh)
    name, predicting = require_response(program).name, program.predicting
    if require_response(program).joins_rows:
        return None if fresh else _process(target, points, weights, x)
    is_tied = site.is_autoregressive or new_rows.latents_tie_rows(target)
    start = _start(site, x) if is_tied and not {name, *predicting.row_latents} & fresh else None
    if not site.is_autoregressive and new_rows.are_training_rows(target, x):
        start = None  # their fitted latents are all that they need
    if start is not None:
        training = np.asarray(target.x).astype(x.dtype)
        rows = np.concatenate([training, x[len(training) - start :]])
        if _keeps_training_rows(site, take(points, weights.argmax()), rows):
            context = Context(site.program, rows, start, start + len(x))
            if site.is_autoregressive or y is not None:
                context = _with_y(site, context, *_known_y(site, len(rows), start, y))
            if _is_series(site):
                _warn_unless_next(site, rows, start)
            return Continued(target, points, weights, context, True)
    if y is None and site.is_autoregressive and not (name in program.looped and predicting.works):
        y = _unknown(site, len(x))  # only a loop can feed back its own draws
    if y is None:
        return None
    if not fresh:
        new_rows.warn_if_unconditioned(target, x, site.is_autoregressive)
    points = new_rows.without(target, points, new_rows.unfitted(target, x))
    return Continued(target, points, weights, _with_y(site, Context(site.program, x), y), True)


def _start(site: Site, x: np.ndarray) -> int | None:
    """The number of training rows that come before x, or None if x is a series of its own."""
    target, training = site.target, np.asarray(site.target.x)
    predicting = target.program.predicting
    if new_rows.are_training_rows(target, x):
        return 0
    if not predicting.takes_any_rows and (predicting.works or not site.is_autoregressive):
        return None
    if not len(clock := _time_columns(training)):
        is_longer = new_rows.are_training_rows(target, x[: len(training)])
        return 0 if is_longer and (training != training[0]).any() else len(training)
    times, first = _flat(training)[:, clock], _flat(x)[0, clock]
    if (first - times[-1] > np.diff(times, axis=0).min(axis=0, initial=np.inf) / 2).any():
        return len(training)
    start = int(np.abs(times - first).sum(axis=1).argmin())
    if new_rows.are_same(x[: len(training) - start], training[start : start + len(x)]):
        return start
    return len(training) if (first > times[-1]).any() or not _is_series(site) else None


def _is_series(site: Site) -> bool:
    """Whether a model with dependent rows is a series, and not a process with unordered rows."""
    return site.is_autoregressive or not site.target.program.predicting.is_process


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).astype(float)


def _time_columns(training: np.ndarray) -> np.ndarray:
    return np.flatnonzero((np.diff(_flat(training), axis=0) > 0).all(axis=0))


def _warn_unless_next(site: Site, rows: np.ndarray, start: int) -> None:
    """Warn if the new rows may not directly follow the earlier ones, as the model assumes."""
    count, name = len(site.target.x), require_response(site.target.program).name
    steps = np.diff(_flat(rows)[:, _time_columns(rows[:count])], axis=0)
    if not steps.shape[1] and start and site.target.program.predicting.row_latents:
        warn(
            "The model's latents make its rows dependent, as in a random walk, so these rows are "
            "taken to follow the training rows. To make the order explicit, give x a column of "
            f"times. For a separate series, pass fresh={name!r}."
        )
    is_even = np.isclose(steps, steps[:1], _EVEN)
    is_regular = is_even[: count - 1].all(axis=0)
    if is_regular.any() and not is_even[:, is_regular].all():
        warn(
            "The training rows are evenly spaced in x, but these rows do not continue at that "
            "spacing. The model still treats each row as the next step, so include every step up "
            "to the last one that you want to predict."
        )


def _unknown(site: Site, num_rows: int) -> np.ndarray:
    return np.full((num_rows, *site.whole_target.y.shape[1:]), np.nan, np.float32)


def _known_y(
    site: Site, num_rows: int, start: int, y: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """The y of all the rows, with NaN where it is unknown, and whether it begins as in training."""
    training = np.asarray(site.whole_target.y)
    unknown = _unknown(site, num_rows - len(training))
    known = np.concatenate([training, unknown]) if len(unknown) else training
    if y is not None:
        known = np.concatenate([known[:start], y, known[start + len(y) :]])
    return known, new_rows.are_same(known[: len(training)], training)


def _with_y(site: Site, context: Context, y: np.ndarray, is_fitted: bool = False) -> Context:
    """The context with this y. Its NaNs will be drawn, except those that the fit imputed."""
    is_open, fitted = np.isnan(y) & site.is_autoregressive, site.imputation
    if is_fitted and fitted and fitted.count:
        is_open.flat[np.flatnonzero(is_open)[: fitted.count]] = False
        context = dataclasses.replace(context, imputed=imputation.latent_name(fitted))
    rows = np.flatnonzero(is_open.reshape(len(y), -1).any(axis=1))
    sites = tuple((name, tuple(map(int, columns))) for name, columns in site.observers.items())
    filler = imputation.stand_in(site.whole_target.y)
    open_rows = rows if len(rows) else None
    return dataclasses.replace(context, y=y, filler=filler, sites=sites, open_rows=open_rows)


def _process(target: Target, points: Points, weights: np.ndarray, x: np.ndarray) -> Mixture | None:
    program, rows = target.program, np.concatenate([np.asarray(target.x).astype(x.dtype), x])
    predicting = program.predicting
    if not predicting.takes_any_rows or predicting.row_latents or predicting.is_random:
        return None
    if not _is_consistent_process(target, take(points, weights.argmax()), rows):
        return None
    return Process(
        target, points, weights, Context(program, rows, len(target.x), y=target.y), False
    )


@jit_once()
def _is_consistent_process(target: Target, point: Values, rows: jax.Array) -> jax.Array | bool:
    """Whether the joint distribution of all the rows has the training rows' as its marginal."""
    name, count = require_response(target.program).name, target.y.size
    own, joint = (
        observed.base_of(sites_at(target.program, point, x, None, name)[name]["fn"])
        for x in (target.x, rows)
    )
    if not isinstance(own, PROCESSES) or own.event_shape != (count,):
        return False
    matrices = [
        fn.covariance_matrix.reshape(fn.event_shape * 2)[:count, :count] for fn in (own, joint)
    ]
    locs = [jnp.broadcast_to(fn.loc, fn.shape()).ravel()[:count] for fn in (own, joint)]
    variance = jnp.diagonal(matrices[0]).max()
    same_matrix = jnp.allclose(matrices[0], matrices[1], atol=1e-4 * variance)
    return same_matrix & jnp.allclose(locs[0], locs[1], atol=1e-4 * variance**0.5)


def _keeps_training_rows(site: Site, point: Values, rows: np.ndarray) -> bool:
    """Whether more rows can follow the training rows without changing them.

    They cannot in a scan that runs backward, or where the model uses a mean over the rows.
    """
    predicting = site.target.program.predicting
    if len(rows) == len(site.target.x) or not predicting.row_latents:
        return True
    if not predicting.extends_latents:
        return False
    return site.is_autoregressive or bool(_change(site.target, point, rows) < _MOST_CHANGE)


@jit_once()
def _change(target: Target, point: Values, rows: jax.Array) -> jax.Array:
    """The mean change in the training rows' log densities, when more rows follow them."""
    names = target.program.predicting.row_latents
    choose = beginning_with({name: point[name] for name in names if name in point}, probing(point))
    plain = predicted_terms(target, from_values(point), point)
    longer = predicted_terms(with_rows(target, rows), choose, point)[: len(plain)]
    return jnp.where(jnp.isnan(plain), 0.0, jnp.abs(longer - plain)).mean()
