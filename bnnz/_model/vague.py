"""Priors so vague that their draws lie beyond the range of floats, though their logs do not.

Nine in ten draws from Gamma(0.001, 0.001) underflow in float32. So these families are drawn, and
their densities taken, by the log or the logit of their value. That spans thousands under such a
prior and a few units under a posterior, so its tails are compressed to make the free coordinate.
The value that the model sees stops short of 0 and of infinity, where a likelihood has as a rule
vanished or levelled off. The `precision` check looks whether it has.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import betaln, gammaln

_GAMMAS = (dist.Gamma, dist.Chi2)
_FAMILIES = (*_GAMMAS, dist.InverseGamma, dist.LogNormal, dist.Beta)
_REACH = 0.9  # of the log of the largest float, which leaves room for a product or two
# The coordinate is the log itself up to about this much, plus so much for each unit of the prior's
# shape, and then grows as the log of that. From a shape of 0.1 on, no draw gets that far.
_LINEAR, _LINEAR_PER_SHAPE = 12.0, 1000.0


def is_known(base: dist.Distribution) -> bool:
    """Whether the functions here serve. A subclass may have a density of its own."""
    return type(base) in _FAMILIES


def value_at(base: dist.Distribution, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The site's value, and the log Jacobian of the map from `free`."""
    log, reach = _log_at(base, free), _reach(jnp.result_type(free))
    bounded = jnp.where(jnp.abs(log) < reach, log, jax.lax.stop_gradient(jnp.sign(log) * reach))
    stretch = jnp.sum(jnp.log(jnp.cosh(free / _linear_range(base, free))))
    if type(base) is not dist.Beta:
        return jnp.exp(bounded), stretch + jnp.sum(log)
    log_jacobian = stretch + jnp.sum(jax.nn.log_sigmoid(log) + jax.nn.log_sigmoid(-log))
    return jnp.minimum(jax.nn.sigmoid(bounded), 1 - jnp.finfo(log.dtype).eps), log_jacobian


def past_its_stop(base: dist.Distribution, value: jax.Array) -> jax.Array:
    """A float32 value in float64, and much farther out if `value_at` stopped it short."""
    if type(base) is dist.Beta:
        value = jnp.where(value >= 1 - np.finfo(np.float32).eps, 1 - 1e-14, value)
    return jnp.where(jnp.abs(jnp.log(value)) > _reach(np.float32) - 0.01, value**2, value)


def coordinates_of(base: dist.Distribution, value: jax.Array) -> jax.Array:
    """The inverse of `value_at`."""
    return _free_at(base, jnp.log(value) - (jnp.log1p(-value) if type(base) is dist.Beta else 0))


def log_prob(base: Any, free: jax.Array) -> jax.Array:
    """The log density of the site's value, from its coordinates."""
    log = _log_at(base, free)
    if type(base) is dist.LogNormal:
        return jnp.sum(dist.Normal(base.loc, base.scale).log_prob(log) - log)
    if type(base) is dist.Beta:
        a, b = base.concentration1, base.concentration0
        terms = (a - 1) * jax.nn.log_sigmoid(log) + (b - 1) * jax.nn.log_sigmoid(-log)
        return jnp.sum(terms - betaln(a, b))
    log_gamma = jnp.log(base.rate) + (log if type(base) in _GAMMAS else -log)
    shape = base.concentration * 1.0
    return jnp.sum(shape * log_gamma - jnp.exp(log_gamma) - gammaln(shape) - log)


def draw(base: Any, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    """The coordinates of a draw."""
    if type(base) is dist.LogNormal:
        return _free_at(base, base.loc + base.scale * jax.random.normal(key, shape))
    if type(base) is dist.Beta:
        both = [
            jnp.broadcast_to(c * 1.0, shape) for c in (base.concentration1, base.concentration0)
        ]
        ones, zeros = jax.random.loggamma(key, jnp.stack(both))
        return _free_at(base, ones - zeros)
    log_gamma = jax.random.loggamma(key, base.concentration * 1.0, shape) - jnp.log(base.rate)
    return _free_at(base, log_gamma if type(base) in _GAMMAS else -log_gamma)


def _reach(dtype: Any) -> float:
    return _REACH * float(np.log(np.finfo(dtype).max))


def _linear_range(base: Any, side: jax.Array) -> jax.Array:
    """A Gamma's log has a long tail on one side alone, and a cliff on the other."""
    if type(base) is dist.Beta:
        below, above = base.concentration1, base.concentration0
    elif type(base) is dist.LogNormal:
        below = above = 1 / base.scale
    else:
        below, above = (
            (base.concentration, 1.0) if type(base) in _GAMMAS else (1.0, base.concentration)
        )
    return _LINEAR + _LINEAR_PER_SHAPE * jnp.minimum(jnp.where(side < 0, below, above), 1.0)


def _log_at(base: dist.Distribution, free: jax.Array) -> jax.Array:
    return _linear_range(base, free) * jnp.sinh(free / _linear_range(base, free))


def _free_at(base: dist.Distribution, log: jax.Array) -> jax.Array:
    return _linear_range(base, log) * jnp.arcsinh(log / _linear_range(base, log))
