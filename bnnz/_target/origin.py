"""Where a run starts: at draws from the prior, or for a chain or an optimiser, near its centre."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bnnz._compile.blocks import Blocks
from bnnz._compile.cache import jit_once
from bnnz._core.errors import SamplingError
from bnnz._model import coordinates, quantiles, vague
from bnnz._model.execution import as_key
from bnnz._model.prior import Prior
from bnnz._target.rows import head
from bnnz._target.target import Target, Values


def prior_position(target: Target, scores: jax.Array, key: jax.Array) -> jax.Array:
    """A position from the prior, given standard normal scores, and a key for harder sites."""

    exact: Values = {}

    def value(prior: Prior) -> jax.Array:
        latent = target.program.latent(prior.name)
        if not latent.proper:
            return _initial_value(prior)
        if quantiles.has_quick_quantile(prior):
            return quantiles.from_scores(prior, latent.read(scores))
        own = jax.random.fold_in(key, latent.start)
        if not vague.is_known(prior.base):
            return prior.sample(own)
        exact[prior.name] = vague.draw(prior.base, prior.shape, own)
        return vague.value_at(prior.base, exact[prior.name])[0]

    return target.position_of(value, exact)


def values_from_prior(target: Target, key_data: jax.Array) -> Values:
    """One draw of the latent sites."""
    scores_key, key = jax.random.split(as_key(key_data))
    scores = jax.random.normal(scores_key, (target.dimension,), jnp.result_type(float))
    return target.values(prior_position(target, scores, key))


def near_centre(target: Target, scores: jax.Array) -> jax.Array:
    """Where a chain or an optimiser starts, given standard normal scores.

    A draw from a wide prior would saturate a network. So a tensor starts near its prior's
    centre, with a spread of at most size^(-1/4), which for a square matrix is 1/sqrt(fan-in).
    A Flax network starts near its own initial values, which `key_data` decides.
    """

    def value(prior: Prior) -> jax.Array:
        own = target.program.latent(prior.name).read(scores)
        if target.start and prior.name in target.start:
            return target.start[prior.name][0]
        if prior.is_param and not coordinates.is_unbounded(prior):
            return _initial_value(prior)
        if prior.initial is not None and coordinates.is_unbounded(prior):
            return prior.initial + 0.1 * jnp.std(prior.initial) * own
        if coordinates.has_location_and_scale(prior):
            spread = jnp.minimum(prior.base.scale, math.prod(prior.shape) ** -0.25)
            return prior.base.loc + spread * own
        return coordinates.constrain(prior, own / 2, coordinates.CENTRED)[0]

    return target.position_of(value)


def first_position(
    target: Target, key: jax.Array, is_usable: Callable[[jax.Array], Any] | None = None
) -> jax.Array:
    """A flat position near the prior's centre, with a finite density and gradient.

    A sampler that can test that with code of its own gives `is_usable`, and saves a compilation.
    """
    is_usable = is_usable or partial(_is_usable, target)
    for attempt in range(100):
        if is_usable(position := _try_origin(target, key, attempt)):
            return position
    raise SamplingError(
        "The log density or its gradient is NaN or infinite at 100 starting points. Check that y "
        "lies in the support of the observed site, and that its scales are positive."
        + (" Check also that start lies in the prior's support." if target.start else "")
    )


def first_pieces(target: Target, key: jax.Array, blocks: Blocks | None) -> Values:
    """`first_position`, by site. It is cut in NumPy, where a slice needs no compilation."""
    position = first_position(target if blocks is None else head(target), key)
    return jax.device_put(target.split(jax.device_get(position)))


@jit_once()
def _try_origin(target: Target, key: jax.Array, attempt: int) -> jax.Array:
    scores = jax.random.normal(jax.random.fold_in(key, attempt), (target.dimension,))
    key_data = jax.random.bits(jax.random.fold_in(key, attempt + 100), (2,), jnp.uint32)
    scores = jax.lax.optimization_barrier(scores)  # or XLA would draw them anew for each site
    return near_centre(dataclasses.replace(target, key_data=key_data), scores)


@jit_once()
def _is_usable(target: Target, position: jax.Array) -> jax.Array:
    value, gradient = jax.value_and_grad(target.log_density)(position)
    return jnp.isfinite(value) & jnp.isfinite(gradient).all()


def _initial_value(prior: Prior) -> jax.Array:
    if prior.initial is None:
        raise ValueError(
            f"Site {prior.name!r} has an improper prior, which has no draws. Give it a proper one."
        )
    return prior.initial
