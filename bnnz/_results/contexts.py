"""Decide which other rows a prediction is conditioned on.

Most models need none. A Gaussian process is conditioned on the training rows. In a series, new rows
follow the training rows, unless they begin where those begin: then they either include them all,
or are another series, which starts afresh.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import take
from bnnz._compile.cache import jit_once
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

_MOST_CHANGE = 0.02  # nats a row. A Cholesky factor in float32 changes a little with its size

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
    if start is not None and not site.is_autoregressive and new_rows.are_training_rows(target, x):
        start = None  # their fitted latents are all that they need
    rows = np.concatenate([np.asarray(target.x)[: start or 0].astype(x.dtype), x])
    if start is not None and _keeps_training_rows(site, take(points, weights.argmax()), rows):
        context = Context(site.program, rows, start)
        if site.is_autoregressive or y is not None:
            context = _with_y(site, context, *_known_y(site, len(rows), start, y))
        if start and predicting.row_latents and not predicting.is_process:
            new_rows.warn_of_following(target)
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
    """The number of training rows to put before x, or None if x is a series of its own."""
    target, training = site.target, np.asarray(site.target.x)
    predicting = target.program.predicting
    if new_rows.are_training_rows(target, x):
        return 0
    if not predicting.takes_any_rows and (predicting.works or not site.is_autoregressive):
        return None
    # A first row that recurs, as a weekday does, says nothing of where a series begins.
    recurs = (training[1:] == training[0]).all(axis=tuple(range(1, training.ndim)))
    if new_rows.are_training_rows(target, x[: len(training)]) and not recurs.all():
        return 0
    is_series = site.is_autoregressive or not predicting.is_process
    restarts = is_series and new_rows.are_same(x[:1], training[:1]) and not recurs.any()
    return None if restarts else len(training)


def _unknown(site: Site, num_rows: int) -> np.ndarray:
    return np.full((num_rows, *site.whole_target.y.shape[1:]), np.nan, np.float32)


def _known_y(
    site: Site, num_rows: int, start: int, y: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """The y of all the rows, with NaN where it is unknown, and whether it begins as in training."""
    training = np.asarray(site.whole_target.y)
    if y is None:
        unknown = _unknown(site, num_rows - len(training))
        return np.concatenate([training, unknown]) if len(unknown) else training, True
    y = np.concatenate([training[:start], y])
    return y, new_rows.are_same(y[: len(training)], training)


def _with_y(site: Site, context: Context, y: np.ndarray, is_fitted: bool = False) -> Context:
    """The context with this y. Its NaNs are drawn, but for those that the fit has imputed."""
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
    return Process(target, points, weights, Context(program, rows, len(target.x), target.y), False)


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
    y = jnp.resize(target.y, (len(rows), *target.y.shape[1:]))
    plain = predicted_terms(target, from_values(point), point)
    longer = predicted_terms(with_rows(target, rows, y), choose, point)[: len(plain)]
    return jnp.where(jnp.isnan(plain), 0.0, jnp.abs(longer - plain)).mean()
