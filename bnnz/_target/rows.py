"""Take a target's rows a block at a time, where all at once would not fit in memory."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._target.component import Component
from bnnz._target.execution import execute, from_values, log_density_of
from bnnz._target.target import Target, Values

Blocks = Sequence[np.ndarray | None]  # None stands for all the rows
WHOLE: Blocks = (None,)


def blocks_of(num_rows: int, size: int) -> Blocks:
    """Every row once, in nearly equal blocks. They are shuffled, as batch norm needs."""
    if size >= num_rows:
        return WHOLE
    order = np.random.default_rng(0).permutation(num_rows).astype(np.int32)
    return np.array_split(order, -(-num_rows // size))


def mean_over(blocks: Blocks, function: Callable[..., Any], target: Target, *arguments: Any) -> Any:
    """The mean of `function(target, rows, words, *arguments)`, weighted by the blocks' sizes.

    A density of `target.on_rows(rows, words)`, or its gradient, averages to that of the target.
    """
    total = sum(len(target.x if rows is None else rows) for rows in blocks)
    mean = None
    for number, rows in enumerate(blocks):
        value = function(target, rows, np.array([0, number], np.uint32), *arguments)
        if len(blocks) == 1:
            return value
        mean = _add(mean, value, len(target.x if rows is None else rows) / total)
    return mean


def splits_by_rows(target: Target, position: jax.Array, size: int) -> bool:
    """Whether a shuffled batch has the same prior, and row by row the same likelihood.

    Chance gives a batch other terms in any case. There, some rows must keep their terms when the
    others change. Batch statistics are meant to mix the rows, so there the predictions must.
    """
    if target.program.response is None:
        return False
    if getattr(target.program.model, "_is_constant", False):  # a built-in network
        return True
    target, rng = head(target), np.random.default_rng(0)
    rows = rng.permutation(len(target.x))[: min(size, max(1, len(target.x) - 1))]
    try:
        whole, batch = np.array(_terms_of_whole_and_batch(target, position, rows))
        if not target.program.is_pure:
            own, among_others = _terms_in_two_companies(target, position, rows[::2])
            whole, batch = np.append(own, whole[-1]), np.append(among_others, batch[-1])
    except (ValueError, TypeError, AssertionError):  # sizes written into the model
        return False
    return np.allclose(whole, batch, rtol=1e-3, atol=1e-4)


def predicted_terms(target: Target, values: Values) -> jax.Array:
    """Each row's log density as at prediction, when the model is not given y."""
    if (response := target.program.response) is None:
        return jnp.full(len(target.x), jnp.nan)
    sites = execute(target.program.model, target.x, None, from_values(values), target.words)
    return Component(sites[response.name]["fn"], target.y.shape, None).log_prob(target.y)


def head(target: Target) -> Target:
    """The target on no more of its first rows than fit in memory at once."""
    size = target.program.block_size
    if size >= len(target.x):
        return target
    return dataclasses.replace(target, x=target.x[:size], y=target.y[:size])


def each(points: dict[str, np.ndarray]) -> Iterator[Values]:
    """The points one at a time, on the device."""
    for values in zip(*points.values(), strict=True):
        yield jax.device_put(dict(zip(points, values, strict=True)))


@partial(jax.jit, donate_argnums=0)
def _add(total: Any, value: Any, weight: float) -> Any:
    weighted = jax.tree.map(lambda part: weight * part, value)
    return weighted if total is None else jax.tree.map(jnp.add, total, weighted)


@jax.jit
def _terms_of_whole_and_batch(target: Target, position: jax.Array, rows: jax.Array) -> Any:
    terms = []
    for part, chosen in ((target, rows), (target.on_rows(rows), slice(None))):
        terms.append(jnp.append(_terms(part, position)[chosen], part.densities(position)[0]))
    return terms


@jax.jit
def _terms_in_two_companies(target: Target, position: jax.Array, rows: jax.Array) -> Any:
    others = jnp.roll(target.x, 1, axis=0).at[rows].set(target.x[rows])
    both = target, dataclasses.replace(target, x=others)
    if target.program.statistics:
        return [predicted_terms(part, target.values(position))[rows] for part in both]
    return [_terms(part, position)[rows] for part in both]


def _terms(target: Target, position: jax.Array) -> jax.Array:
    (site,) = (site for site in target.sites(position).values() if site.get("is_observed"))
    return log_density_of(site).reshape(len(target.x), -1).sum(axis=1)
