"""Predictions that depend on other rows, as in a time series or a Gaussian process.

The model runs on the known rows and the new ones together, and its distribution for the new ones is
the prediction. That is costly, so each block of draws caches its distributions while there is room.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from bnnz._compile.blocks import Blocks, take
from bnnz._compile.cache import jit
from bnnz._model import imputation, observed
from bnnz._model.component import Component
from bnnz._model.execution import DRAW_KEY, POINT_KEY, Choose, as_key, site_named
from bnnz._model.inspection import require_unchanged
from bnnz._model.prior import Prior
from bnnz._model.program import Program
from bnnz._results.mixture import Mixture, Statistic, component, require_response, sites_at
from bnnz._target.target import Target, Values

_MOST_KEPT = 2**26  # the maximum number of values in the cache
_BLOCK_ELEMENTS = 2**24  # intermediate values in one compiled call


@partial(
    jax.tree_util.register_dataclass,
    data_fields=("x", "y", "filler", "open_rows"),
    meta_fields=("program", "start", "stop", "sites", "imputed"),
)
@dataclasses.dataclass(frozen=True)
class Context:
    """All the rows that the model runs on.

    Attributes:
        program: The program of the whole model, which may observe several sites.
        start, stop: The rows to predict. The others are training rows. `stop` is None unless the
            rows go on from the training rows, as a series does.
        y: The y that is passed to the model, or None. For a Gaussian process, the training y.
        filler: A typical row of y, which stands in for the values that are not yet drawn.
        sites: The observed sites in order, each with its columns of y.
        open_rows: The rows in which y has a NaN that must be drawn, in order.
        imputed: The latent that holds y's first NaNs, if the fit imputed them.
    """

    program: Program
    x: Any
    start: int = 0
    stop: int | None = None
    y: Any = None
    filler: Any = None
    sites: tuple[tuple[str, tuple[int, ...]], ...] = ()
    open_rows: Any = None
    imputed: str | None = None


# Maps the predicted site's name, a point and a context to that site's distribution and any values
# of y that were drawn.
Law = Callable[[str, Values, Context], tuple[dist.Distribution, jax.Array | None]]


class _Kept(Mixture):
    """A mixture whose distributions come from a `Law`, for some of a context's rows."""

    def __init__(
        self, target: Target, points: Any, weights: np.ndarray, context: Context, is_random: bool
    ) -> None:
        super().__init__(
            target, points, weights, context.x[context.start : context.stop], is_random
        )
        self._context, self._span = jax.device_put(context), (context.start, len(context.x))
        self.first_row = None if context.stop is None else context.start
        self._kept: dict[tuple[Law, bytes], Any] = {}
        self._room, size = _MOST_KEPT, len(context.x)
        is_dense = context.program.predicting.is_process
        self._block = int(np.clip(_BLOCK_ELEMENTS // size ** (1 + is_dense), 1, self._block))

    def _law_for(self, statistic: Statistic) -> Law:
        raise NotImplementedError

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        law = self._law_for(statistic)

        def evaluate(places: np.ndarray) -> Any:
            points, key = take(self._points, chosen[places]), (law, chosen[places].tobytes())
            if (found := self._kept.get(key)) is None:
                found = _distributions(self.program, law, points, self._context)
                self._room -= sum(np.size(leaf) for leaf in jax.tree.leaves(found))
                if self._room >= 0:
                    self._kept[key] = found
            own, key_data = argument[places] if per_draw else argument, points.get(POINT_KEY)
            sizes = self.shape, *self._span
            return _apply(self.program, statistic, sizes, per_draw, found, key_data, own)

        for places, values in Blocks.padded(len(chosen), self._block).map(evaluate):
            yield chosen[places], values


class Continued(_Kept):
    """Predict each row given the earlier rows. Training rows keep their fitted latents."""

    def _law_for(self, statistic: Statistic) -> Law:
        return _continued


class Process(_Kept):
    """New rows given the training rows' y, with which they are jointly normal or Student-t."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._span = 0, self.shape[0]  # its distributions are of the new rows alone

    def _law_for(self, statistic: Statistic) -> Law:
        return _joint_conditional if statistic is Component.sample else _marginal_conditionals


@jit("law")
def _distributions(program: Program, law: Law, points: Values, context: Context) -> Any:
    require_unchanged(context.program)
    return jax.vmap(partial(law, require_response(program).name), (0, None))(points, context)


@jit("statistic", "sizes", "per_draw")
def _apply(
    program: Program,
    statistic: Statistic,
    sizes: tuple[tuple[int, ...], int, int],
    per_draw: bool,
    found: Any,
    key_data: jax.Array | None,
    argument: Any,
) -> Any:
    shape, first, total = sizes

    def padded(rows: jax.Array) -> jax.Array:
        return rows[np.clip(np.arange(total) - first, 0, shape[0] - 1)]

    def one(found: Any, key_data: jax.Array | None, argument: Any) -> Any:
        fn, drawn = found
        own = component(program, fn, (total, *shape[1:]), key_data)
        values = statistic(own, argument if per_draw else jax.tree.map(padded, argument))
        # the later rows are conditional on these draws
        if statistic is Component.sample and drawn is not None:
            drawn = drawn.reshape(values.shape)
            values = jnp.where(jnp.isnan(drawn), values, drawn).astype(values.dtype)
        return take(values, slice(first, first + shape[0]))

    return jax.vmap(one, (0, 0, 0 if per_draw else None))(found, key_data, argument)


def _continued(name: str, point: Values, context: Context) -> tuple[Any, jax.Array | None]:
    program, x, y = context.program, context.x, context.y
    key = jax.random.fold_in(as_key(point[POINT_KEY][::-1]), 2**31 - 1)  # a stream of its own
    point = _with_longer_latents(program, name, point, x) | {DRAW_KEY: jax.random.fold_in(key, 0)}

    def distribution(site: str, y: jax.Array | None) -> Any:
        return observed.unmasked(site_named(sites_at(program, point, x, y, site), site)["fn"])

    if context.open_rows is None and context.imputed is None:
        return distribution(name, y), None
    if context.imputed:
        y = imputation.filled(y, point[context.imputed])
    table, is_open = y.reshape(len(y), -1), jnp.isnan(y).reshape(len(y), -1)

    def draw(table: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        for number, (site, columns) in enumerate(context.sites, start=1):
            fn, shape = distribution(site, table.reshape(y.shape)), (len(y), len(columns))
            own = Component(fn, shape[: 1 + (shape[1] > 1)], None)
            values = own.sample(jax.random.fold_in(jax.random.fold_in(key, number), row))[row]
            place = row, np.array(columns)
            table = table.at[place].set(jnp.where(is_open[place], values, table[place]))
        return table, None

    table = jnp.where(is_open, context.filler.ravel(), table)
    if context.open_rows is not None:
        table, _ = jax.lax.scan(draw, table, context.open_rows)
    drawn = jnp.where(is_open, table, jnp.nan)[:, np.array(dict(context.sites)[name])]
    return distribution(name, table.reshape(y.shape)), drawn


def _with_longer_latents(program: Program, name: str, point: Values, x: jax.Array) -> Values:
    """Extend the point's per-row latents to the new rows, by drawing given the fitted values."""
    fitted = {n: point[n] for n in program.predicting.row_latents if n in point}
    if not fitted or len(x) == program.data[0].shape[0]:
        return point

    def extending(draw: Choose) -> Choose:
        def choose(prior: Prior) -> jax.Array:
            value = draw(prior)
            return _extended(prior, fitted[prior.name], value) if prior.name in fitted else value

        return choose

    given = {n: v for n, v in point.items() if n not in fitted or n in program.looped}
    sites = sites_at(program, given, x, None, name, extending)
    return point | {n: sites[n]["value"] for n in fitted}


def _extended(prior: Prior, fitted: jax.Array, fresh: jax.Array) -> jax.Array:
    """A draw from the prior, made to begin with the fitted values."""
    head, base = tuple(map(slice, fitted.shape)), prior.base
    if isinstance(base, dist.MultivariateNormal) and fitted.shape[-1] < fresh.shape[-1]:
        # In value = loc + L z, the fitted part fixes the first entries of z, and no others.
        root, count = jnp.broadcast_to(base.scale_tril, (*fresh.shape, fresh.shape[-1])), head[-1]
        change = solve_triangular(
            root[..., count, count], (fitted - fresh[head])[..., None], lower=True
        )
        fresh = fresh + (root[..., count] @ change)[..., 0]
    elif isinstance(base, dist.GaussianRandomWalk) and fitted.shape[-1] < fresh.shape[-1]:
        fresh = fresh + (fitted - fresh[head])[..., -1:]
    return fresh.at[head].set(fitted)


def _conditional(name: str, point: Values, context: Context) -> tuple[Any, Any, Any, Any]:
    """The new rows' location, their scale matrix as K - A^T A, and any degrees of freedom."""
    joint = observed.base_of(sites_at(context.program, point, context.x, None, name)[name]["fn"])
    size, count = joint.event_shape[0], context.y.size
    loc = jnp.broadcast_to(joint.loc, joint.shape()).ravel()
    matrix = joint.covariance_matrix.reshape(size, size)
    root = jnp.linalg.cholesky(matrix[:count, :count])
    across = solve_triangular(root, matrix[:count, count:], lower=True)
    residuals = solve_triangular(root, context.y.ravel() - loc[:count], lower=True)
    loc = loc[count:] + jnp.matmul(residuals, across, precision="highest")
    if not isinstance(joint, dist.MultivariateStudentT):
        return loc, matrix[count:, count:], across, None
    df = jnp.reshape(joint.df, ())
    factor = (df + jnp.sum(residuals**2)) / (df + count)
    return loc, factor * matrix[count:, count:], jnp.sqrt(factor) * across, df + count


def _marginal_conditionals(name: str, point: Values, context: Context) -> tuple[Any, None]:
    loc, matrix, across, df = _conditional(name, point, context)
    prior = jnp.diagonal(matrix)
    scale = jnp.sqrt(jnp.maximum(prior - (across**2).sum(axis=0), jnp.finfo(loc.dtype).eps * prior))
    return dist.Normal(loc, scale) if df is None else dist.StudentT(df, loc, scale), None


def _joint_conditional(name: str, point: Values, context: Context) -> tuple[Any, None]:
    loc, matrix, across, df = _conditional(name, point, context)
    # Rounding can leave the difference just short of positive definite, so no Cholesky factor.
    values, vectors = jnp.linalg.eigh(matrix - jnp.matmul(across.T, across, precision="highest"))
    root = jnp.linalg.qr((vectors * jnp.sqrt(jnp.maximum(values, 0))).T, mode="r").T
    if df is None:
        return dist.MultivariateNormal(loc, scale_tril=root, validate_args=False), None
    return dist.MultivariateStudentT(df, loc, root, validate_args=False), None
