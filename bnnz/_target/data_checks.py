"""What a model makes of some data, whatever its latents are: their weights, and their indices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from bnnz._compile import indices
from bnnz._compile.cache import jit_once
from bnnz._core.errors import warn
from bnnz._model import censoring, observed
from bnnz._model.execution import execute, from_values, log_density_of, probing, site_named
from bnnz._target.rows import blocks_of, head, predicted_terms, treats_rows_alone
from bnnz._target.target import Target, Values

_NUM_POINTS = 8  # at any one, a unit that an index feeds may be dead


def with_rows(target: Target, x: Any, y: Any = None) -> Target:
    """The target on other rows. Any y serves to compare densities, so they may borrow its."""
    if y is None:  # outside compiled code, NumPy does it with nothing to compile
        resize = jnp.resize if isinstance(target.y, jax.core.Tracer) else np.resize
        y = resize(target.y, (len(x), *target.y.shape[1:]))
    return dataclasses.replace(target, x=x, y=y, padding=None, row_weights=None)


def some_points(target: Target, count: int) -> list[Values]:
    """Fixed values of the latents, with nothing special about them."""
    positions = np.random.default_rng(0).normal(0, 0.5, (count, target.dimension))
    return [_values(head(target), position) for position in positions]


@jit_once()
def _values(target: Target, position: jax.Array) -> Values:
    return target.values(position)


def weights_in(target: Target, point: Values, predicting: bool = False) -> np.ndarray:
    """The weight of each entry of y, from `handlers.mask` and `handlers.scale`."""
    return np.asarray(_weights(target, point, predicting), float) * ~np.isnan(target.y)


@jit_once()
def censored_sides(target: Target, point: Values) -> jax.Array:
    """For every censored site's entries, whether each is open below, and whether above."""
    sites = execute(target.program.model, target.x, target.y, from_values(point))
    censored = (sites[name] for name in target.program.censored)
    ends = [censoring.bounds(observed.base_of(site["fn"]), site["value"]) for site in censored]
    return jnp.concatenate([jnp.isinf(end).ravel() for end in jax.tree.leaves(ends)])


def observes_inputs(target: Target) -> bool:
    """Whether a site observes a function of x alone, as one that imputes x does."""

    def values(x: jax.Array, y: jax.Array, point: Values) -> list[jax.Array]:
        sites = execute(target.program.model, x, y, from_values(point))
        return [site["value"] for site in sites.values() if site.get("is_observed")]

    point = jax.eval_shape(target.values, np.zeros(target.dimension))
    return {"x"} in eval_provenance(values, x=target.x, y=target.y, point=point)


def require_missing_observed(target: Target) -> None:
    """Raise unless the observed sites get as many NaNs as y has, or else mask as many entries."""
    found, wanted = (
        _count_missing(target, some_points(target, 1)[0]).tolist(),
        np.isnan(target.y).sum(),
    )
    if wanted not in found:
        raise ValueError(
            f"y has {wanted} missing values, but the model's observed sites get {found[0]}. Pass "
            "each missing value unchanged to the obs of exactly one site, without casting it to "
            "an integer, or drop those rows."
        )


@jit_once()
def _count_missing(target: Target, point: Values) -> jax.Array:
    sites = execute(target.program.model, target.x, target.y, from_values(point))
    seen = [(s["fn"], s["value"]) for s in sites.values() if s.get("is_observed")]
    counts = [(jnp.isnan(v).sum(), (~observed.mask_of(fn, jnp.shape(v))).sum()) for fn, v in seen]
    return jnp.array(counts).sum(axis=0)


def require_indices(target: Target, x: np.ndarray | None = None) -> None:
    """Raise if a density rests on an index past the end of an array. Warn of a negative one.

    With `x`, they are the densities of predictions there.
    """
    points, predicting = some_points(target, _NUM_POINTS), x is not None
    target = target if x is None else with_rows(target, x)
    size, num_rows = target.program.block_size, len(target.x)
    splits = size < num_rows and treats_rows_alone(target, points[0], size, predicting)
    blocks = blocks_of(num_rows, size) if splits else None
    changed = np.zeros((2, num_rows + 1), bool)  # the last column is for all but the rows' terms
    for rows in blocks.rows if blocks else [np.arange(num_rows)]:
        found = [_changes(target, rows, point, predicting) for point in points]
        changed[:, np.append(rows, num_rows)] |= np.any(found, axis=0)
    excess, negative = (
        "" if (row := found.argmax()) == num_rows else f" in row {row}" for found in changed
    )
    if changed[0].any():
        raise ValueError(
            f"The model indexes an array past its end{excess}, where JAX would give the last "
            "entry or NaN. Codes must count from 0, as those of pandas.factorize do. A new group "
            "has no entry, so give it a code in range, and name the group's site in the fresh "
            "argument of predict. If you mean the last entry, write a.at[i].get(mode='clip')."
        )
    if changed[1].any():
        warn(
            f"The model indexes an array with a negative number from the data{negative}, which "
            "counts from the array's end. Check whether it is a code for a missing or unknown "
            "group, or whether the codes are too low by one."
        )


@jit_once("predicting")
def _weights(target: Target, point: Values, predicting: bool) -> jax.Array:
    assert target.program.response is not None
    y = None if predicting else target.y
    sites = execute(target.program.model, target.x, y, probing(point), None, point)
    site = site_named(sites, target.program.response.name)
    is_whole = np.prod(site["fn"].shape()) == target.y.size
    shape = (
        site["fn"].shape() if is_whole else target.y.shape if predicting else site["value"].shape
    )
    return observed.weights_of(site, shape).reshape(target.y.shape)


@jit_once("predicting")
def _changes(target: Target, rows: jax.Array, point: Values, predicting: bool) -> jax.Array:
    """Which rows' terms the two kinds of index change, and last, whether they change any other."""

    def densities(x: jax.Array, y: jax.Array) -> list[jax.Array]:
        if predicting:
            return [predicted_terms(with_rows(target, x, y), probing(point), point)]
        sites = execute(target.program.model, x, y, from_values(point))
        return [log_density_of(site) for site in sites.values() if site["type"] == "sample"]

    def changed(marking: Any) -> jax.Array:
        found = jnp.zeros(len(rows) + 1, bool)
        for old, new in zip(plain, marking(densities, *data), strict=True):
            differs = ~jnp.isclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True) & ~jnp.isnan(new)
            if differs.shape[:1] == rows.shape:
                found |= jnp.append(differs.reshape(len(rows), -1).any(axis=1), False)
            else:
                found = found.at[-1].max(differs.any())
        return found

    data = target.x[rows], target.y[rows]
    plain = densities(*data)
    return jnp.stack([changed(indices.marking_excess), changed(indices.marking_negatives)])
