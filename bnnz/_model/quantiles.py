"""Map independent standard normal scores to a site's prior.

A score s stands for the point ndtr(s) of the unit cube. Single precision cannot tell 1 - 1e-9
from 1, but it can hold that point's score, so both tails of a normal prior stay in reach.
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import erfc, ndtr
from numpyro.distributions.transforms import biject_to

from bnnz._model.prior import Prior, unwrap

_BISECTIONS = 48


def has_quick_quantile(prior: Prior) -> bool:
    """Whether `from_scores` is a plain formula, which compiles faster than a random draw."""
    return type(prior.base) in (dist.Normal, dist.Exponential)


def from_scores(prior: Prior, scores: jax.Array) -> jax.Array:
    """The site's value. `scores` has the shape of its free coordinates.

    Raises:
        ValueError: If the prior has neither a quantile function nor a distribution function.
    """
    try:
        return _quantile(prior.base, scores)
    except NotImplementedError as error:
        raise ValueError(
            f"Site {prior.name!r} has a {type(prior.base).__name__} prior, for which there is no "
            "map from the unit cube. Give the distribution an icdf or a cdf method, or use "
            "backend='nested' or 'smc', which do not need such a map."
        ) from error


def of_innovation(prior: Prior, scores: jax.Array) -> jax.Array:
    """Likewise, for a step of a loop."""
    try:
        return _quantile(prior.base, scores)
    except NotImplementedError as error:
        raise ValueError(
            f"Site {prior.name!r}, inside a scan or cond, has a {type(prior.base).__name__} prior, "
            "which has no quantiles. Sample it outside, or give it an icdf or a cdf method."
        ) from error


def by_formula(base: dist.Distribution, scores: jax.Array) -> jax.Array:
    """Likewise for any distribution. Raises NotImplementedError where that would take a search."""
    return _quantile(base, scores, searches=False)


def _quantile(base: dist.Distribution, scores: jax.Array, searches: bool = True) -> jax.Array:
    if type(base) is dist.Normal:
        return base.loc + base.scale * scores
    if type(base) is dist.Exponential:
        tail = erfc(jnp.abs(scores) / 2**0.5) / 2
        return -jnp.where(scores > 0, jnp.log(tail), jnp.log1p(-tail)) / base.rate
    if isinstance(base, dist.MultivariateNormal):
        return base.loc + jnp.einsum("...ij,...j->...i", base.scale_tril, scores)
    if isinstance(base, dist.Dirichlet):
        return _break_stick(base.concentration, scores)
    if isinstance(base, dist.FoldedDistribution):
        return jnp.abs(_quantile(unwrap(base.base_dist), scores, searches))
    if isinstance(base, dist.TransformedDistribution):
        value = _quantile(unwrap(base.base_dist), scores, searches)
        for transform in base.transforms:
            value = transform(value)
        return value
    limits = jnp.finfo(scores.dtype)
    cube = jnp.clip(ndtr(scores), limits.tiny, 1 - limits.epsneg)
    try:
        return base.icdf(cube)
    except (NotImplementedError, ImportError):  # several need TensorFlow Probability
        if base.event_shape or not searches:
            raise NotImplementedError from None
        return _invert_cdf(base, cube)


def _invert_cdf(base: dist.Distribution, cube: jax.Array) -> jax.Array:
    """Bisect the distribution function. The sinh lets one bracket cover every magnitude."""
    to_support = biject_to(base.support)
    reach = 40.0 if base.support is dist.constraints.real else 5.0

    def halve(i: int, middle: jax.Array) -> jax.Array:
        below = base.cdf(to_support(jnp.sinh(middle))) < cube
        return middle + jnp.where(below, reach, -reach) * 0.5 ** (i + 1)

    base.cdf(to_support(cube))  # fail here, outside the loop, if there is no cdf
    middle = jax.lax.fori_loop(0, _BISECTIONS, halve, jnp.zeros_like(cube))
    value = jax.lax.stop_gradient(to_support(jnp.sinh(middle)))
    # Bisection has no gradient. This term is zero, and has that of the implicit function.
    density = jnp.maximum(jnp.exp(base.log_prob(value)), jnp.finfo(cube.dtype).tiny)
    miss = cube - base.cdf(value)
    return value + (miss - jax.lax.stop_gradient(miss)) / jax.lax.stop_gradient(density)


def _break_stick(concentration: jax.Array, scores: jax.Array) -> jax.Array:
    """Each share of a Dirichlet, out of what the earlier ones left, has a Beta distribution."""
    later = jnp.cumsum(concentration[..., ::-1], axis=-1)[..., -2::-1]
    shares = _quantile(dist.Beta(concentration[..., :-1], later), scores)
    one = jnp.ones_like(shares[..., :1])
    left = jnp.concatenate([one, jnp.cumprod(1 - shares, axis=-1)], axis=-1)
    return jnp.concatenate([shares, one], axis=-1) * left
