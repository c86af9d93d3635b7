"""A distribution's mean and variance: by formula, by quadrature, or failing those from draws."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bnnz._model import quantiles
from bnnz._model.execution import as_key

NUM_SAMPLES = 32  # for each posterior draw
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


def of(
    base: dist.Distribution, shape: tuple[int, ...], key_data: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Those of a bare distribution that broadcasts to `shape`.

    Raises:
        NotImplementedError: If it has no formula for them, and `key_data` is None.
    """
    if key_data is None:
        return base.mean, base.variance
    with contextlib.suppress(NotImplementedError):
        return _without_samples(base, shape)
    key = as_key(~key_data)  # not the model's own stream
    draws = base.expand(shape[: len(shape) - base.event_dim]).sample(key, (NUM_SAMPLES,))
    return draws.mean(axis=0), draws.var(axis=0, ddof=1)


def need_samples(base: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether `of` would estimate them from draws."""
    try:
        jax.eval_shape(lambda: _without_samples(base, shape))
    except NotImplementedError:
        return True
    return False


def _without_samples(
    base: dist.Distribution, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    with contextlib.suppress(NotImplementedError):
        return base.mean, base.variance
    if base.event_shape or base.support.is_discrete or isinstance(base, dist.FoldedDistribution):
        raise NotImplementedError  # Gauss-Hermite quadrature needs a smooth quantile function
    values = jax.vmap(lambda node: quantiles.by_formula(base, jnp.full(shape, node)))(_NODES)
    # At the outermost nodes, a probability can round to 1, whose quantile is infinite.
    weights = jnp.isfinite(values) * _WEIGHTS.reshape(-1, *[1] * len(shape))
    weights, values = weights / weights.sum(axis=0), jnp.where(weights > 0, values, 0.0)
    mean = (weights * values).sum(axis=0)
    return mean, (weights * (values - mean) ** 2).sum(axis=0)
