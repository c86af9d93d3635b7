"""How a chain or an optimiser starts, and how much work it does in one call."""

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.compilation import jit_once
from bnnz._core.errors import SamplingError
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
    )


def first_pieces(target: Target, key: jax.Array) -> Values:
    """`first_position`, by site. It is cut in NumPy, where a slice needs no compilation."""
    return jax.device_put(target.split(jax.device_get(first_position(target, key))))


@jit_once()
def _try_origin(target: Target, key: jax.Array, attempt: int) -> tuple[jax.Array, jax.Array]:
    scores = jax.random.normal(jax.random.fold_in(key, attempt), (target.dimension,))
    barrier = jax.lax.optimization_barrier
    position = barrier(target.origin(barrier(scores)))
    value, gradient = jax.value_and_grad(target.log_density)(position)
    return position, jnp.isfinite(value) & jnp.isfinite(gradient).all()


def gradients_per_call(target: Target, num_rows: int) -> int:
    """About how many gradients take a fraction of a second."""
    return int(np.clip(3e9 / (target.dimension * (num_rows + 16)), 1, 10_000))
