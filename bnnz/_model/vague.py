"""Priors so vague that their draws lie beyond the range of floats, though their logs do not.

Nine in ten draws from Gamma(0.001, 0.001) underflow in float32. So these families are drawn, and
their densities taken, in the free coordinates themselves: a log or a logit. The value that the
model sees stops short of 0 and of infinity, where a likelihood has long since vanished or levelled
off.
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


def is_known(base: dist.Distribution) -> bool:
    """Whether the functions here serve. A subclass may have a density of its own."""
    return type(base) in _FAMILIES


def value_at(base: dist.Distribution, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The site's value, and the log Jacobian of the map from `free`."""
    limits = jnp.finfo(jnp.result_type(free))
    reach = _REACH * float(np.log(limits.max))
    bounded = jnp.where(jnp.abs(free) < reach, free, jax.lax.stop_gradient(jnp.sign(free) * reach))
    if type(base) is not dist.Beta:
        return jnp.exp(bounded), jnp.sum(free)
    log_jacobian = jnp.sum(jax.nn.log_sigmoid(free) + jax.nn.log_sigmoid(-free))
    return jnp.minimum(jax.nn.sigmoid(bounded), 1 - limits.eps), log_jacobian


def log_prob(base: Any, free: jax.Array) -> jax.Array:
    """The log density of the site's value, from its coordinates."""
    if type(base) is dist.LogNormal:
        return jnp.sum(dist.Normal(base.loc, base.scale).log_prob(free) - free)
    if type(base) is dist.Beta:
        a, b = base.concentration1, base.concentration0
        terms = (a - 1) * jax.nn.log_sigmoid(free) + (b - 1) * jax.nn.log_sigmoid(-free)
        return jnp.sum(terms - betaln(a, b))
    log_gamma = jnp.log(base.rate) + (free if type(base) in _GAMMAS else -free)
    shape = base.concentration * 1.0
    return jnp.sum(shape * log_gamma - jnp.exp(log_gamma) - gammaln(shape) - free)


def draw(base: Any, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    """The coordinates of a draw."""
    if type(base) is dist.LogNormal:
        return base.loc + base.scale * jax.random.normal(key, shape)
    if type(base) is dist.Beta:
        both = [
            jnp.broadcast_to(c * 1.0, shape) for c in (base.concentration1, base.concentration0)
        ]
        ones, zeros = jax.random.loggamma(key, jnp.stack(both))
        return ones - zeros
    log_gamma = jax.random.loggamma(key, base.concentration * 1.0, shape) - jnp.log(base.rate)
    return log_gamma if type(base) in _GAMMAS else -log_gamma
