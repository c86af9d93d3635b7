"""A dense metric, learned from gradients as a run goes.

The metric is held as a whitener A: a momentum p moves the position along p @ A, and a gradient g
acts on the momentum as g @ A.T. It is kept such that whitened gradients have unit covariance.
Gradients measure the width of a mode. Positions would measure the distance between a network's
many symmetric modes instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

_JITTER = 0.3


def initial_whitener(position: np.ndarray) -> np.ndarray:
    """A diagonal whitener from draws of the prior, whose tails may be heavy."""
    lower, upper = np.quantile(position, [0.25, 0.75], axis=0)
    return np.diag(np.where(upper > lower, (upper - lower) / 1.349, 1.0)).astype(position.dtype)


def updated_whitener(whitener: jax.Array, *forces: jax.Array) -> jax.Array:
    """Blend in a batch of gradients, or of several terms of the gradient."""
    count, dimension = forces[0].shape
    rate = min(0.2, count / (10 * dimension))  # remembers about 20 gradients for each dimension
    whitened = jnp.concatenate([_clip(force @ whitener.T) for force in forces])
    moment = (1 - rate) * jnp.eye(dimension) + rate * whitened.T @ whitened / count
    return solve_triangular(jnp.linalg.cholesky(moment), whitener, lower=True)


def jittered(key: jax.Array, step_size: jax.Array, count: int) -> jax.Array:
    """A column of step sizes. Their spread breaks resonances and frees points in narrow places."""
    return step_size * jnp.exp(_JITTER * jax.random.normal(key, (count, 1)))


def _clip(force: jax.Array) -> jax.Array:
    """Cap each squared norm at four times the typical one, so that no outlier sets the metric."""
    size = jnp.sum(force**2, axis=1, keepdims=True)
    usable = jnp.isfinite(size) & (size > 0)
    size = jnp.where(usable, size, 1.0)
    typical = jnp.exp(jnp.sum(jnp.log(size)) / jnp.maximum(usable.sum(), 1))
    return jnp.where(usable, force * jnp.sqrt(jnp.minimum(1.0, 4 * typical / size)), 0.0)
