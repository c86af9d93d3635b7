"""A dense metric, learned from gradients as a run goes.

The metric is held as a whitener A: a momentum p moves the position along p @ A, and a gradient g
acts on the momentum as g @ A.T. It is kept such that whitened gradients have unit covariance.
Gradients measure the width of a mode. Positions would measure the distance between a network's
many symmetric modes instead.
"""

import jax
import jax.numpy as jnp
import numpy as np

_JITTER = 0.3


def initial_whitener(position: np.ndarray | jax.Array) -> np.ndarray:
    """A diagonal whitener from draws of the prior, whose tails may be heavy."""
    lower, upper = np.quantile(position, [0.25, 0.75], axis=0)
    return np.diag(np.where(upper > lower, (upper - lower) / 1.349, 1.0)).astype(position.dtype)


def updated_whitener(whitener: jax.Array, *forces: jax.Array) -> jax.Array:
    """Take one step toward whitening a batch of gradients, or of several terms of the gradient.

    The step needs only matrix products, and is cut short so that no direction shrinks by more
    than half.
    """
    count, dimension = forces[0].shape
    whitened = jnp.concatenate([_clip(force @ whitener.T) for force in forces]) / count**0.5
    largest = jnp.linalg.norm(whitened @ whitened.T)  # bounds the second moment's eigenvalues
    steady = min(0.1, count / (20 * dimension))  # remembers about 20 gradients per dimension
    rate = jnp.where(largest > 0, jnp.minimum(steady, 0.5 / largest), 0.0)
    return whitener + rate * (whitener - whitened.T @ (whitened @ whitener))


def trajectory_noise(
    key: jax.Array, step_size: jax.Array, count: int, dimension: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Momenta, a column of step sizes, and the logs of uniform variables for the accept step.

    The step sizes' spread breaks resonances and frees points in narrow places. All three come from
    one draw, behind a barrier, because XLA compiles a generator anew wherever it is used.
    """
    noise = jax.lax.optimization_barrier(jax.random.normal(key, (count, dimension + 3)))
    steps = step_size * jnp.exp(_JITTER * noise[:, :1])
    return noise[:, 3:], steps, -(noise[:, 1] ** 2 + noise[:, 2] ** 2) / 2


def _clip(force: jax.Array) -> jax.Array:
    """Cap each squared norm at four times the typical one, so that no outlier sets the metric."""
    size = jnp.sum(force**2, axis=1, keepdims=True)
    usable = jnp.isfinite(size) & (size > 0)
    size = jnp.where(usable, size, 1.0)
    typical = jnp.exp(jnp.sum(jnp.log(size)) / jnp.maximum(usable.sum(), 1))
    return jnp.where(usable, force * jnp.sqrt(jnp.minimum(1.0, 4 * typical / size)), 0.0)
