"""The change of variables between a site's value and the real coordinates that samplers move."""

import copy

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from bnnz._model import vague
from bnnz._model.prior import Prior

_LOCATION_SCALE = (dist.Normal, dist.Laplace, dist.Logistic, dist.StudentT, dist.Cauchy)
# A location-scale site has the value loc + scale^power * coordinate, with a power such as these.
CENTRED, HALF_CENTRED, NON_CENTRED = 0.0, 0.5, 1.0
# In place of a power, a traced flag may choose between NON_CENTRED (true) and CENTRED (false).
Power = float | jax.Array


def has_location_and_scale(prior: Prior) -> bool:
    """Whether the prior is a fixed shape on the real line, moved by `loc` and `scale`."""
    return type(prior.base) in _LOCATION_SCALE


def is_unbounded(prior: Prior) -> bool:
    """Whether any real values will do. A flat prior wraps that support in another."""
    support = prior.base.support
    return getattr(support, "base_constraint", support) is dist.constraints.real


def coordinate_shape(prior: Prior) -> tuple[int, ...]:
    """The shape of a site's free coordinates, which for a simplex, say, is not its own."""
    return tuple(biject_to(prior.base.support).inverse_shape(prior.shape))


def constrain(prior: Prior, free: jax.Array, power: Power) -> tuple[jax.Array, jax.Array]:
    """The site's value at the coordinates `free`, and the log Jacobian of that map.

    A location-scale site has the value loc + scale^power * free, or if centred, free itself.
    Where a scale is itself latent, w / scale suits the prior and w suits a sharp posterior, and a
    run that crosses from the one to the other mixes best half way. Other sites take NumPyro's
    bijection to their support.
    """
    if vague.is_known(prior.base):
        return vague.value_at(prior.base, free)
    transform = _transform(prior, power)
    value = transform(free)
    return value, jnp.sum(transform.log_abs_det_jacobian(free, value))


def log_prior_at(prior: Prior, free: jax.Array, value: jax.Array, power: Power) -> jax.Array:
    """The log density of the value that `constrain` gave for `free`, without that value's rounding.

    In a funnel's neck a value rounds to its location, whose density would grow without bound.
    """
    if vague.is_known(prior.base):
        return vague.log_prob(prior.base, free)
    if not _is_rescaled(prior, power):
        return prior.log_prob(value)
    at_zero = copy.copy(prior.base)
    at_zero.loc = 0.0
    residual = _unit(at_zero, power) * free
    if isinstance(power, jax.Array):
        residual -= jnp.where(power, 0.0, prior.base.loc)
    return jnp.sum(at_zero.log_prob(residual))


def unconstrain(prior: Prior, value: jax.Array, power: Power) -> jax.Array:
    """The inverse of `constrain`."""
    if vague.is_known(prior.base):
        return vague.coordinates_of(prior.base, value)
    return _transform(prior, power).inv(value)


def typical_value(prior: Prior) -> jax.Array:
    """A fixed value in the support, off its centre, for a site that no posterior covers."""
    if prior.base.support.is_discrete:
        return jnp.ones(prior.shape, int)
    return constrain(prior, jnp.full(coordinate_shape(prior), 0.5), CENTRED)[0]


def _transform(prior: Prior, power: Power) -> dist.transforms.Transform:
    base = prior.base
    if not _is_rescaled(prior, power):
        return biject_to(base.support)
    offset = jnp.where(power, base.loc, 0.0) if isinstance(power, jax.Array) else base.loc
    return dist.transforms.AffineTransform(offset, _unit(base, power))


def _is_rescaled(prior: Prior, power: Power) -> bool:
    return has_location_and_scale(prior) and (isinstance(power, jax.Array) or power != CENTRED)


def _unit(base: dist.Distribution, power: Power) -> jax.Array:
    if isinstance(power, jax.Array):
        return jnp.where(power, base.scale, 1.0)
    if power == HALF_CENTRED:
        return jnp.sqrt(base.scale)
    return base.scale if power == NON_CENTRED else base.scale**power
