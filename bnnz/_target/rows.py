"""Take a target's rows a block at a time, where all at once would not fit in memory."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._target.execution import execute, log_density_of, log_likelihood, state_of
from bnnz._target.target import Target, Values, map_points, positions_of

Blocks = Sequence[np.ndarray | None]  # None stands for all the rows
WHOLE: Blocks = (None,)

_STATISTICS_ROWS = 4096  # enough to fix a mean to 2% of its standard deviation
_PROBED_ROWS = 64  # part of the file format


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

    Of a model with chance or batch statistics in it, only the shapes can be asked to fit.
    """
    if target.program.response is None:
        return False
    target, rng = head(target), np.random.default_rng(0)
    rows = rng.permutation(len(target.x))[: min(size, max(1, len(target.x) - 1))]
    try:
        if not target.program.is_pure:
            return bool(_terms_of_whole_and_batch.eval_shape(target, position, rows))
        whole, batch = jax.device_get(_terms_of_whole_and_batch(target, position, rows))
    except (ValueError, TypeError, AssertionError):  # sizes written into the model
        return False
    return np.allclose(whole, batch, rtol=1e-3, atol=1e-4)


def head(target: Target) -> Target:
    """The target on no more of its first rows than fit in memory at once."""
    size = target.program.block_size
    if size >= len(target.x):
        return target
    return dataclasses.replace(target, x=target.x[:size], y=target.y[:size])


def with_statistics(
    target: Target, points: dict[str, np.ndarray], blocks: Blocks
) -> dict[str, np.ndarray]:
    """The points, each with its own running statistics, such as batch norm's.

    They are where the running averages would settle if the point stood still. So they never lag
    behind a chain, and do not depend on the momentum of the averages.
    """
    if not target.program.statistics:
        return points
    some = blocks if blocks[0] is None else blocks[: -(-_STATISTICS_ROWS // len(blocks[0]))]
    found = [jax.device_get(mean_over(some, _settled, target, point)) for point in _each(points)]
    return points | {name: np.stack([own[name] for own in found]) for name in found[0]}


def densities_at(target: Target, points: dict[str, np.ndarray]) -> np.ndarray:
    """Each point's log prior and log-likelihood, as the model states them: with no temperature.

    With chance or batch statistics there is no such likelihood, and a few rows stand for it.
    """
    points = {latent.name: points[latent.name] for latent in target.program.latents}
    num_rows, size = len(target.x), target.program.block_size
    if not target.program.is_pure:
        target = dataclasses.replace(target, x=target.x[:_PROBED_ROWS], y=target.y[:_PROBED_ROWS])
    elif size < num_rows and splits_by_rows(target, positions_of(target, points)[0], size):
        blocks = blocks_of(num_rows, size)
        return np.array([mean_over(blocks, _on_block, target, point) for point in _each(points)])
    return map_points(_stated_densities, target, points)["densities"]


def _each(points: dict[str, np.ndarray]) -> Any:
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
        (site,) = (site for site in part.sites(position).values() if site.get("is_observed"))
        by_row = log_density_of(site).reshape(len(part.x), -1).sum(axis=1)
        terms.append(jnp.append(by_row[chosen], part.densities(position)[0]))
    return terms


@jax.jit
def _settled(target: Target, rows: jax.Array | None, words: jax.Array, values: Values) -> Values:
    """The fixed point of s -> momentum * s + news, from its values at two starts."""
    program, batch, far = target.program, target.on_rows(rows), 2.0**60

    def renewed(given: Values) -> Values:
        sites = execute(program.model, batch.x, batch.y, lambda p: values[p.name], words, given)
        return {name: value for name, value in state_of(sites).items() if name in given}

    shapes = {name: jnp.zeros(shape) for name, shape in program.statistics}
    news, kept = renewed(shapes), renewed({name: zeros + far for name, zeros in shapes.items()})
    return {name: news[name] / (1 - (kept[name] - news[name]) / far) for name in news}


@jax.jit
def _on_block(target: Target, rows: jax.Array, words: jax.Array, values: Values) -> jax.Array:
    densities = _stated_densities(target.on_rows(rows), values)["densities"]
    return densities * jnp.array([1, len(target.x) / len(rows)])


def _stated_densities(target: Target, values: Values) -> Values:
    sites = execute(target.program.model, target.x, target.y, lambda prior: values[prior.name])
    log_prior = sum(jnp.sum(sites[name]["fn"].log_prob(value)) for name, value in values.items())
    return {"densities": jnp.stack([log_prior, log_likelihood(sites)])}
