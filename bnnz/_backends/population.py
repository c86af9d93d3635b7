"""Populations of points, with which the evidence backends start at the prior."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.compilation import jit_once
from bnnz._core.errors import SamplingError
from bnnz._target.target import Target


class Points(NamedTuple):
    """Positions, one to a row, and their log densities."""

    position: jax.Array
    log_prior: jax.Array
    log_likelihood: jax.Array


def share_out(total: int, num_lanes: int, lane: int) -> int:
    """A lane's share of `total` points."""
    return total // num_lanes + (lane < total % num_lanes)


def evaluate(target: Target, position: jax.Array) -> Points:
    """The log densities at each row of `position`."""
    return Points(position, *jax.vmap(target.densities)(position))


def select(mask: jax.Array, chosen: Any, other: Any) -> Any:
    """Row by row, `chosen` where `mask` holds and `other` elsewhere."""
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other
    )


def take(points: Any, rows: Any) -> Any:
    """The given rows of every array."""
    return jax.tree.map(lambda array: array[rows], points)


def count_nans(proposal: Points, origin: Points) -> jax.Array:
    """NaN likelihoods at plausible points. A diverged trajectory's overflow is not the model's."""
    return jnp.sum(
        jnp.isnan(proposal.log_likelihood) & (proposal.log_prior > origin.log_prior - 30)
    )


def draw_prior(target: Target, key: jax.Array, count: int) -> tuple[Points, int]:
    """Points from the prior, with NaN likelihoods set to zero, and the number of those."""
    points = jax.device_get(_draw_prior(target, key, count))
    for latent in target.program.latents:
        if not np.isfinite(points.position[:, latent.start : latent.stop]).all():
            raise SamplingError(
                f"Draws from the prior of site {latent.name!r} are NaN or overflow. Check its "
                "parameters, narrow it, or use float64 (jax_enable_x64)."
            )
    if np.isposinf(points.log_likelihood).any():
        raise SamplingError("The likelihood is infinite at a draw from the prior. Bound it.")
    undefined = np.isnan(points.log_likelihood)
    log_likelihood = np.where(undefined, -np.inf, points.log_likelihood)
    return points._replace(log_likelihood=log_likelihood), int(undefined.sum())


def nothing_found(count: int, num_nans: int) -> SamplingError:
    """The error for a run in which no point had any likelihood."""
    return SamplingError(
        f"The likelihood is zero or NaN at all {count} draws from the prior ({num_nans} NaN). "
        "Check that y lies in the support of the observed site and that its scales are positive, "
        "or use more points."
    )


@jit_once("count")
def _draw_prior(target: Target, key: jax.Array, count: int) -> Points:
    # Without the barriers XLA would copy each step into every use of its result.
    barrier = jax.lax.optimization_barrier
    keys = jax.random.split(key, count + 1)
    scores = barrier(jax.random.normal(keys[0], (count, target.dimension)))
    return evaluate(target, barrier(jax.vmap(target.draw)(scores, keys[1:])))
