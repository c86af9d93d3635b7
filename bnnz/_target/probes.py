"""A model's densities at a few points, by which a saved result knows it again."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._target.execution import execute, log_likelihood
from bnnz._target.rows import blocks_of, each, mean_over, predicted_terms, splits_by_rows
from bnnz._target.target import Target, Values, map_points, positions_of

_PROBED_ROWS = 64  # part of the file format


def densities_at(target: Target, points: dict[str, np.ndarray]) -> np.ndarray:
    """Each point's log prior and log-likelihood, as the model states them: with no temperature.

    With chance or batch statistics there is no such likelihood, and predictions stand for it.
    """
    points = {latent.name: points[latent.name] for latent in target.program.latents}
    num_rows, size = len(target.x), target.program.block_size
    if not target.program.is_pure:
        few = dataclasses.replace(target, x=target.x[:_PROBED_ROWS], y=target.y[:_PROBED_ROWS])
        try:
            return map_points(_predicted_densities, few, points)["densities"]
        except (ValueError, TypeError, AssertionError):  # sizes written into the model
            return map_points(_predicted_densities, target, points)["densities"]
    if size < num_rows and splits_by_rows(target, positions_of(target, points)[0], size):
        blocks = blocks_of(num_rows, size)
        return np.array([mean_over(blocks, _on_block, target, point) for point in each(points)])
    return map_points(_stated_densities, target, points)["densities"]


@jax.jit
def _on_block(target: Target, rows: jax.Array, words: jax.Array, values: Values) -> jax.Array:
    densities = _stated_densities(target.on_rows(rows), values)["densities"]
    return densities * jnp.array([1, len(target.x) / len(rows)])


def _stated_densities(target: Target, values: Values) -> Values:
    sites = execute(target.program.model, target.x, target.y, lambda prior: values[prior.name])
    log_prior = sum(jnp.sum(sites[name]["fn"].log_prob(value)) for name, value in values.items())
    return {"densities": jnp.stack([log_prior, log_likelihood(sites)])}


def _predicted_densities(target: Target, values: Values) -> Values:
    """NaN stands for predictions that are random or absent: JAX's random numbers may change."""
    stated = _stated_densities(target, values)["densities"]
    try:
        one, other = (
            predicted_terms(target.on_rows(None, jnp.full(2, word, jnp.uint32)), values).sum()
            for word in (0, 1)
        )
    except (TypeError, AttributeError):  # it needs y
        one = other = jnp.array(jnp.nan)
    return {"densities": stated.at[1].set(jnp.where(one == other, one, jnp.nan))}
