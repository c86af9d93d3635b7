"""Take a target's rows a block at a time, and find whether its model allows that."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import Blocks, take
from bnnz._compile.cache import jit, jit_once
from bnnz._model.component import Component
from bnnz._model.execution import (
    Choose,
    execute,
    from_values,
    log_density_of,
    log_prior_of,
    site_named,
)
from bnnz._target.target import Target, Values

# What a model raises if it has the number of its rows written into it.
SIZE_ERRORS = (ValueError, TypeError, IndexError, AssertionError)


def blocks_of(num_rows: int, size: int) -> Blocks | None:
    """Blocks of at most `size` rows. Here and below, None stands for all the rows at once."""
    return Blocks.shuffled(num_rows, size) if size < num_rows else None


def mean_over(
    blocks: Blocks | None, function: Callable[..., Any], target: Target, *arguments: Any
) -> Any:
    """The mean of `function(target, rows, key_data, *arguments)`, weighted by the blocks' sizes.

    A density of `target.on_rows(rows, key_data)`, or its gradient, averages to that of the target.
    """

    def on_block(number: int, rows: np.ndarray | None) -> Any:
        return function(target, rows, np.array([0, number], np.uint32), *arguments)

    if blocks is None:
        return on_block(0, None)
    mean = None
    for rows, value in blocks.each(on_block):
        mean = _add(target, mean, value, len(rows) / blocks.count)
    return mean


def score_in_blocks(target: Target, position: Values, size: int | None) -> Values:
    """The gradient of the log density, within compiled code, from `size` rows at a time.

    Blocks need a model that treats its rows alone, and uses no random numbers.
    """
    if size is None:
        return jax.grad(target.log_density)(position)
    rows = jnp.arange(len(target.x))

    def add(total: Values, some: jax.Array) -> tuple[Values, None]:
        block, share = target.on_rows(some), len(some) / target.num_rows
        score = jax.grad(lambda point: share * block.densities(point)[1])(position)
        return jax.tree.map(jnp.add, total, score), None

    whole, rest = jnp.split(rows, [len(rows) // size * size])
    of_prior = jax.grad(lambda point: target.densities(point)[0])(position)
    total, _ = jax.lax.scan(add, of_prior, whole.reshape(-1, size))
    return add(total, rest)[0] if len(rest) else total


def treats_rows_alone(
    target: Target, point: Values, size: int, predicting: bool = False
) -> bool | None:
    """Whether rows keep their log densities, and the prior its own, in a shuffled batch.

    Chance goes by a row's place, so there some rows keep their places while the others change.
    Batch statistics are meant to mix the rows, so there the predictions must keep their densities.
    None means that the model does not say.
    """
    program, target = target.program, head(target)
    if program.response is None or program.response.joins_rows:
        return None
    if program.predicting.row_latents or (program.discrete and not predicting):
        return None
    if program.is_built_in:
        return True
    everyone = np.arange(len(target.x))
    some = np.random.default_rng(0).permutation(everyone)[: min(size, max(1, len(everyone) - 1))]
    try:
        terms, log_prior = jax.device_get(_densities(target, everyone, point, predicting))
        again, batch_log_prior = jax.device_get(_densities(target, some, point, predicting))
    except SIZE_ERRORS:
        return None
    if program.is_random:
        some, company = some[::2], np.roll(everyone, 1)
        company[some] = some
        again = np.asarray(_densities(target, company, point, predicting)[0])[some]
    before, after = np.append(terms[some], log_prior), np.append(again, batch_log_prior)
    return (
        np.allclose(before, after, 1e-3, 1e-4, equal_nan=True) if np.isfinite(terms).any() else None
    )


def predicted_terms(target: Target, choose: Choose, statistics: Values | None = None) -> jax.Array:
    """Each row's log density as at prediction, when the model is not given y."""
    if (response := target.program.response) is None:
        return jnp.full(len(target.x), jnp.nan)
    sites = execute(target.program.model, target.x, None, choose, target.key_data, statistics)
    return Component(site_named(sites, response.name)["fn"], target.y.shape, None).log_prob(
        (target.y, None)
    )


def head(target: Target, size: int | None = None) -> Target:
    """The target on its first rows alone: by default, no more than fit in memory at once."""
    if (size := size or target.program.block_size) >= len(target.x):
        return target
    x, y, weights = take((target.x, target.y, target.row_weights), slice(size))
    return dataclasses.replace(target, x=x, y=y, row_weights=weights)


def each(points: dict[str, np.ndarray]) -> Iterator[Values]:
    """The points one at a time, on the device."""
    for values in zip(*points.values(), strict=True):
        yield jax.device_put(dict(zip(points, values, strict=True)))


@jit()
def _add(target: Target, total: Any, value: Any, weight: float) -> Any:
    weighted = jax.tree.map(lambda part: weight * part, value)
    return weighted if total is None else jax.tree.map(jnp.add, total, weighted)


@jit_once("predicting")
def _densities(target: Target, rows: jax.Array, point: Values, predicting: bool) -> Any:
    """Each of these rows' log density, and the log prior."""
    batch, choose = target.on_rows(rows), from_values(point)
    if predicting:
        return predicted_terms(batch, choose, point), 0.0
    sites = execute(target.program.model, batch.x, batch.y, choose)
    log_prior = log_prior_of(sites)
    if target.program.statistics:
        return predicted_terms(batch, choose), log_prior
    (terms,) = (log_density_of(site) for site in sites.values() if site.get("is_observed"))
    return terms.reshape(len(rows), -1).sum(axis=1), log_prior
