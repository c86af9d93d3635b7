"""Log probabilities of counts that keep their digits, however large the counts are.

The usual formulas subtract terms of size k log k, which in float32 are each rounded by a nat at
k = 1e6. These are the saddle-point forms of Loader (2000), Fast and accurate computation of
binomial probabilities, whose terms are no larger than the answer. Each family is a product or ratio
of Poisson probabilities.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln

_SERIES_FROM = 30  # from here three terms of Stirling's series are exact to 3e-14


def is_known(base: dist.Distribution) -> bool:
    """Whether there is a formula here. A subclass may have a density of its own."""
    return type(base) in _FAMILIES


def log_prob(base: dist.Distribution, value: jax.Array) -> jax.Array:
    """`base.log_prob(value)`, for a known family."""
    inside = base.support(value)
    own = jnp.reshape(inside, jnp.shape(inside) + (1,) * base.event_dim)
    counts = jnp.where(own, value, 0).astype(jnp.result_type(float))
    return jnp.where(inside, _FAMILIES[type(base)](base, counts), -jnp.inf)


def _at_own_mean(k: Any) -> jax.Array:
    """log(k^k e^-k / k!), the Poisson log probability of k where k is the mean."""
    small, large = jnp.where(k > 0, jnp.minimum(k, _SERIES_FROM), 1.0), jnp.maximum(k, _SERIES_FROM)
    direct = jnp.where(k > 0, small * jnp.log(small) - small - gammaln(small + 1), 0.0)
    remainder = (1 / 12 - (1 / 360 - 1 / 1260 / large / large) / large / large) / large
    return jnp.where(k < _SERIES_FROM, direct, -jnp.log(2 * math.pi * large) / 2 - remainder)


def _poisson(k: Any, mean: Any, log_mean: Any = None) -> jax.Array:
    """`log_mean` serves where the mean itself would underflow."""
    is_near = (k >= 1) & (jnp.abs(mean - k) < k / 2)
    excess = jnp.where(is_near, mean - k, 0.0) / jnp.where(is_near, k, 1.0)
    if log_mean is None:  # with no slope at 0, which a mask could not hide
        log_mean = jnp.where(mean > 0, jnp.log(jnp.where(mean > 0, mean, 1.0)), -jnp.inf)
    far = k * jnp.where(k > 0, log_mean - jnp.log(jnp.where(k > 0, k, 1.0)), 0.0) + k - mean
    found = _at_own_mean(k) + jnp.where(is_near, k * (jnp.log1p(excess) - excess), far)
    return jnp.where(mean < 0, jnp.nan, jnp.where(mean == jnp.inf, -jnp.inf, found))


def _binomial(ones: Any, zeros: Any, logit: Any) -> jax.Array:
    """The counts may be any positive numbers."""
    total = ones + zeros
    log_total = jnp.log(jnp.where(total > 0, total, 1.0))
    parts = (
        _poisson(k, total * jax.nn.sigmoid(z), log_total + jax.nn.log_sigmoid(z))
        for k, z in ((ones, logit), (zeros, -logit))
    )
    return sum(parts) - _at_own_mean(total)


def _binomial_probs(base: Any, k: jax.Array) -> jax.Array:
    n, p = base.total_count * jnp.ones_like(k), base.probs
    return _poisson(k, n * p) + _poisson(n - k, n * (1 - p)) - _at_own_mean(n)


def _negative_binomial(k: jax.Array, shape: Any, logit: Any) -> jax.Array:
    return _binomial(k, shape * jnp.ones_like(k), logit) + jnp.log(shape) - jnp.log(k + shape)


def _beta_binomial(base: Any, k: jax.Array) -> jax.Array:
    """The likelihood times the prior over the posterior, at the posterior's mean."""
    a, b, rest = base.concentration1, base.concentration0, base.total_count - k
    logit = jnp.log(a + k) - jnp.log(b + rest)

    def beta(a: Any, b: Any) -> jax.Array:  # but for a factor that cancels
        return _binomial(a, b, logit) + jnp.log(a) + jnp.log(b) - jnp.log(a + b)

    ones = jnp.ones_like(logit)
    return _binomial(k, rest, logit) + beta(a * ones, b * ones) - beta(a + k, b + rest)


def _multinomial(k: jax.Array, probs: Any, log_probs: Any = None) -> jax.Array:
    total = k.sum(axis=-1, keepdims=True)
    log_mean = None if log_probs is None else jnp.log(jnp.maximum(total, 1)) + log_probs
    return _poisson(k, total * probs, log_mean).sum(axis=-1) - _at_own_mean(total[..., 0])


def _gamma_poisson(base: Any, k: jax.Array) -> jax.Array:
    return _negative_binomial(k, base.concentration, -jnp.log(base.rate))


_FAMILIES: dict[type, Callable[[Any, jax.Array], jax.Array]] = {
    dist.Poisson: lambda base, k: _poisson(k, base.rate),
    dist.BinomialProbs: _binomial_probs,
    dist.BinomialLogits: lambda base, k: _binomial(k, base.total_count - k, base.logits),
    dist.BetaBinomial: _beta_binomial,
    dist.GammaPoisson: _gamma_poisson,
    dist.NegativeBinomial2: _gamma_poisson,
    dist.NegativeBinomialProbs: _gamma_poisson,
    dist.NegativeBinomialLogits: lambda base, k: _negative_binomial(
        k, base.total_count, base.logits
    ),
    dist.MultinomialProbs: lambda base, k: _multinomial(k, base.probs),
    dist.MultinomialLogits: lambda base, k: _multinomial(
        k, jax.nn.softmax(base.logits), jax.nn.log_softmax(base.logits)
    ),
}
