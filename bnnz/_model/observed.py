"""An observed site's distribution, its log density, and the weights of its entries."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bnnz._model import censoring, counts

_WRAPPERS = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)


def base_of(fn: dist.Distribution) -> dist.Distribution:
    """The distribution inside any `expand`, `to_event` and `mask`."""
    return _layers(fn)[-1]


def is_factor(site: dict[str, Any]) -> bool:
    """Whether a sample site comes from `numpyro.factor`."""
    return isinstance(base_of(site["fn"]), dist.Unit)


def unmasked(fn: dist.Distribution) -> dist.Distribution:
    """The distribution without its masks."""
    if not is_masked(fn):
        return fn
    event_dims = fn.event_dim - base_of(fn).event_dim
    return base_of(fn).expand(fn.shape()[: len(fn.batch_shape) + event_dims]).to_event(event_dims)


def is_masked(fn: dist.Distribution) -> bool:
    """Whether any entry may be left out."""
    return any(isinstance(layer, dist.MaskedDistribution) for layer in _layers(fn))


def mask_of(fn: dist.Distribution, shape: tuple[int, ...]) -> jax.Array:
    """For a value of this shape, which entries count."""
    mask = jnp.ones(shape, bool)
    for layer in _layers(fn):
        if isinstance(layer, dist.MaskedDistribution):
            mask &= _by_entry(layer._mask, layer)
    return mask


def weights_of(site: dict[str, Any], shape: tuple[int, ...]) -> jax.Array:
    """For a value of this shape, each entry's weight from `handlers.mask` and `handlers.scale`."""
    scale = 1.0 if site["scale"] is None else _by_entry(site["scale"], site["fn"])
    return jnp.where(mask_of(site["fn"], shape), scale, 0.0)


def log_prob(fn: dist.Distribution, value: jax.Array) -> jax.Array:
    """`fn.log_prob(value)`, without its loss of digits at large counts and in censored tails."""
    if not has_own_formula(fn):
        return fn.log_prob(value)
    base = base_of(fn)
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), fn.shape()))
    terms = weighted_terms(base, value, mask_of(fn, value.shape) if is_masked(fn) else None)
    return terms.sum(axis=tuple(range(base.event_dim - fn.event_dim, 0)))


def has_own_formula(fn: dist.Distribution) -> bool:
    """Whether `log_prob` replaces NumPyro's formula for this distribution."""
    return counts.is_known(base_of(fn)) or censoring.is_censored(base_of(fn))


def weighted_terms(
    base: dist.Distribution, value: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """The log density of each of a bare distribution's events, times its mask or weight."""
    if weights is not None:  # the gradient of a masked NaN would be NaN
        value = jnp.where((weights == 0) & jnp.isnan(value), 0, value)
    if censoring.is_censored(base):
        terms = censoring.log_prob(base, value)
    else:
        terms = counts.log_prob(base, value) if counts.is_known(base) else base.log_prob(value)
    if weights is None:
        return terms
    weights = weights.max(tuple(range(-base.event_dim, 0)))
    return weights * jnp.where(weights != 0, terms, 0.0)


def _layers(fn: dist.Distribution) -> list[dist.Distribution]:
    return [fn, *_layers(fn.base_dist)] if isinstance(fn, _WRAPPERS) else [fn]


def _by_entry(array: Any, fn: dist.Distribution) -> jax.Array:
    return jnp.reshape(array, jnp.shape(array) + (1,) * fn.event_dim)
