"""The log probability of a distribution's tail, however far out it lies.

NumPyro has only distribution functions. 1 - F is zero beyond 5 standard deviations of a normal in
float32, and beyond 8 in float64, so the usual families have formulas of their own here.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy import special

_SMALL_LOG = -20.0  # below this log H, 1 - exp(-H) is H to the precision of float32
_RESOLUTION = 100  # times the rounding of 1 - F, so that a probability above it is right to 1%


class Tails(NamedTuple):
    """log P(Y <= value) and log P(Y > value). Either is unreliable if it lies below its floor."""

    lower: jax.Array
    upper: jax.Array
    lower_floor: Any = -math.inf
    upper_floor: Any = -math.inf


def tails_of(base: Any, value: jax.Array) -> Tails:
    """Both tails of a univariate distribution that has a `cdf`."""
    value, support = jnp.asarray(value, float), base.support
    least, most = (
        getattr(support, "lower_bound", -jnp.inf),
        getattr(support, "upper_bound", jnp.inf),
    )
    is_below, is_above = value < least if support.is_discrete else value <= least, value >= most
    is_outside = is_below | is_above
    tails = _within_support(base, jnp.where(is_outside, support.feasible_like(value), value))
    return Tails(
        jnp.select([is_below, is_above], [-jnp.inf, 0.0], tails.lower),
        jnp.select([is_below, is_above], [0.0, -jnp.inf], tails.upper),
        *(jnp.where(is_outside, -jnp.inf, floor) for floor in tails[2:]),
    )


def _within_support(base: Any, value: jax.Array) -> Tails:
    if isinstance(base, dist.ExpandedDistribution):
        return tails_of(base.base_dist, value)
    if (log_cdf := _SYMMETRIC.get(type(base))) is not None:
        score = (value - base.loc) / base.scale
        return Tails(log_cdf(score), log_cdf(-score))
    if (formula := _OTHERS.get(type(base))) is not None:
        return formula(base, value)
    if type(base) in _MONOTONE:
        return _transformed(base, value)
    below = base.cdf(value)
    return _of_probabilities(below, 1 - below, _RESOLUTION * jnp.finfo(value.dtype).eps)


def log_one_minus(log_p: jax.Array) -> jax.Array:
    """log(1 - p), without cancellation at either end (Mächler 2012)."""
    is_large = log_p > -math.log(2)
    large, small = jnp.where(is_large, log_p, -1.0), jnp.where(is_large, -1.0, log_p)
    return jnp.where(is_large, jnp.log(-jnp.expm1(large)), jnp.log1p(-jnp.exp(small)))


def _of_probabilities(below: jax.Array, above: jax.Array, least_above: Any = None) -> Tails:
    """Each is kept above zero, as NumPyro keeps it, so that a sampler can find its way back."""
    least = _RESOLUTION * jnp.finfo(below.dtype).tiny
    floors = least, least if least_above is None else least_above
    pairs = zip((below, above), floors, strict=True)
    lower, upper = (jnp.log(jnp.clip(p, floor / _RESOLUTION, 1.0)) for p, floor in pairs)
    return Tails(lower, upper, *map(math.log, floors))


def _of_log_hazard(log_hazard: jax.Array) -> Tails:
    """From log H, where the survival function is exp(-H)."""
    lower = log_one_minus(-jnp.exp(jnp.maximum(log_hazard, _SMALL_LOG)))
    return Tails(jnp.where(log_hazard < _SMALL_LOG, log_hazard, lower), -jnp.exp(log_hazard))


def _transformed(base: Any, value: jax.Array) -> Tails:
    sign: Any = 1
    for transform in reversed(base.transforms):
        sign, value = sign * transform.sign, transform.inv(value)
    tails = tails_of(base.base_dist, value)
    pairs = zip(tails, _mirrored(tails), strict=True)
    return Tails(*(jnp.where(sign < 0, other, own) for own, other in pairs))


def _mirrored(tails: Tails) -> Tails:
    return Tails(tails.upper, tails.lower, tails.upper_floor, tails.lower_floor)


def _laplace(score: jax.Array) -> jax.Array:
    smaller = jnp.where(score < 0, score, -score) - math.log(2)
    return jnp.where(score < 0, smaller, jnp.log1p(-jnp.exp(smaller)))


def _cauchy(score: jax.Array) -> jax.Array:
    return jnp.log(jnp.arctan2(1.0, -score) / math.pi)


def _student(base: Any, value: jax.Array) -> Tails:
    return _of_probabilities(base.cdf(value), base.cdf(2 * base.loc - value))


def _half_normal(base: Any, value: jax.Array) -> Tails:
    score = value / base.scale
    return Tails(jnp.log(special.erf(score / math.sqrt(2))), math.log(2) + special.log_ndtr(-score))


def _gamma(shape: Any, scaled: Any) -> Tails:
    return _of_probabilities(special.gammainc(shape, scaled), special.gammaincc(shape, scaled))


_SYMMETRIC: dict[type, Callable[[jax.Array], jax.Array]] = {
    dist.Normal: special.log_ndtr,
    dist.Logistic: jax.nn.log_sigmoid,
    dist.Laplace: _laplace,
    dist.Cauchy: _cauchy,
}
_OTHERS: dict[type, Callable[[Any, jax.Array], Tails]] = {
    dist.Exponential: lambda base, t: _of_log_hazard(jnp.log(base.rate * t)),
    dist.Weibull: lambda base, t: _of_log_hazard(base.concentration * jnp.log(t / base.scale)),
    dist.Gompertz: lambda base, t: _of_log_hazard(
        jnp.log(base.concentration * jnp.expm1(base.rate * t))
    ),
    dist.Gumbel: lambda base, t: _mirrored(_of_log_hazard((base.loc - t) / base.scale)),
    dist.HalfNormal: _half_normal,
    dist.StudentT: _student,
    dist.Gamma: lambda base, t: _gamma(base.concentration, base.rate * t),
    dist.Poisson: lambda base, k: _mirrored(_gamma(jnp.floor(k) + 1, base.rate)),
}
_MONOTONE = (dist.TransformedDistribution, dist.LogNormal, dist.Pareto, dist.InverseGamma)
