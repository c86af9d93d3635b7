"""Where a chain or an optimiser starts."""

import dataclasses

import jax
import jax.numpy as jnp

from bnnz._compile.blocks import Blocks
from bnnz._compile.cache import jit_once
from bnnz._core.errors import SamplingError
from bnnz._target.rows import head
from bnnz._target.target import Target, Values


def first_position(target: Target, key: jax.Array) -> jax.Array:
    """A flat position near the prior's centre, with a finite density and gradient."""
    for attempt in range(100):
        position, usable = _try_origin(target, key, attempt)
        if usable:
            return position
    raise SamplingError(
        "The log density or its gradient is NaN or infinite at 100 starting points. Check that y "
        "lies in the support of the observed site, and that its scales are positive."
        + (" So must every value in start lie in its prior's support." if target.start else "")
    )


def first_pieces(target: Target, key: jax.Array, blocks: Blocks | None) -> Values:
    """`first_position`, by site. It is cut in NumPy, where a slice needs no compilation."""
    position = first_position(target if blocks is None else head(target), key)
    return jax.device_put(target.split(jax.device_get(position)))


@jit_once()
def _try_origin(target: Target, key: jax.Array, attempt: int) -> tuple[jax.Array, jax.Array]:
    scores = jax.random.normal(jax.random.fold_in(key, attempt), (target.dimension,))
    barrier = jax.lax.optimization_barrier
    words = jax.random.bits(jax.random.fold_in(key, attempt + 100), (2,), jnp.uint32)
    position = barrier(dataclasses.replace(target, words=words).origin(barrier(scores)))
    value, gradient = jax.value_and_grad(target.log_density)(position)
    return position, jnp.isfinite(value) & jnp.isfinite(gradient).all()
