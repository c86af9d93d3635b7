"""NumPyro's censored distributions, whose own densities clip a small tail probability."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.batch_util import promote_batch_shape

from bnnz._model.tails import log_one_minus, tails_of

_ONE_SIDED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)


def is_censored(base: dist.Distribution) -> bool:
    """Whether it is one of those. A subclass may have a density of its own."""
    return type(base) in (*_ONE_SIDED, dist.IntervalCensoredDistribution)


def uncensored(base: Any) -> dist.Distribution:
    """The distribution of the true value."""
    return _with_batch_shape(base.base_dist)


def log_prob(base: Any, value: jax.Array) -> jax.Array:
    """`base.log_prob(value)`, without the clip wherever `tails` has a formula."""
    return _evaluated(base, value)[0]


def is_clipped(base: Any, value: jax.Array) -> jax.Array:
    """The entries whose probability is too small for `log_prob` to resolve."""
    return _evaluated(base, value)[1]


def bounds(base: Any, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest that each entry's true value can be, in the shape of `value`."""
    if type(base) is dist.LeftCensoredDistribution:
        return jnp.where(base.censored, -jnp.inf, value), value
    if type(base) is dist.RightCensoredDistribution:
        return value, jnp.where(base.censored, jnp.inf, value)
    low = jnp.where(base.left_censored, -jnp.inf, value[..., 0])
    high = jnp.where(base.right_censored, jnp.inf, value[..., 1])
    return jnp.stack([low, low], axis=-1), jnp.stack([high, high], axis=-1)


def _with_batch_shape(fn: Any) -> Any:
    """NumPyro gives the parameters more axes when it censors, and leaves the batch shape behind."""
    fn = copy.copy(fn)
    parts = {
        n: _with_batch_shape(p) for n, p in vars(fn).items() if isinstance(p, dist.Distribution)
    }
    vars(fn).update(parts)
    fn._batch_shape = jnp.broadcast_shapes(fn.batch_shape, *(p.batch_shape for p in parts.values()))
    return promote_batch_shape(fn)


def _evaluated(base: Any, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    if type(base) not in _ONE_SIDED:
        return _of_intervals(base, value[..., 0], value[..., 1])
    tails = tails_of(base.base_dist, value)
    is_left = type(base) is dist.LeftCensoredDistribution
    tail, floor = (tails.lower, tails.lower_floor) if is_left else (tails.upper, tails.upper_floor)
    density = base.base_dist.log_prob(value)
    return jnp.where(base.censored, tail, density), base.censored & (tail < floor)


def _of_intervals(base: Any, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An interval's mass is a difference of two tails, taken on the side where they are small."""
    left, right = base.left_censored, base.right_censored
    low, high = jnp.where(left & ~right, high, low), jnp.where(right & ~left, low, high)
    first, second = tails_of(base.base_dist, low), tails_of(base.base_dist, high)
    is_point = ~left & ~right & jnp.isclose(low, high)
    uses_upper = jnp.where(left == right, first.upper < second.lower, right)
    outer = jnp.where(uses_upper, first.upper, second.lower)
    inner = jnp.where(uses_upper, second.upper, first.lower)
    tiny = jnp.finfo(outer.dtype).tiny
    is_unused = left | right | is_point | jnp.isneginf(outer)
    ratio = jnp.where(is_unused, -1.0, jnp.minimum(inner - outer, -tiny))
    found = jnp.select(
        [is_point, left & right, left | right],
        [base.base_dist.log_prob(low), jnp.logaddexp(first.lower, second.upper), outer],
        outer + log_one_minus(ratio),
    )
    return found, ~is_point & (found < jnp.where(uses_upper, first.upper_floor, second.lower_floor))
