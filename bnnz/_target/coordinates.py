"""The change of variables between a site's value and the real coordinates that samplers move."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from bnnz._target.execution import Prior

_LOCATION_SCALE = (dist.Normal, dist.Laplace, dist.Logistic, dist.StudentT, dist.Cauchy)

# Where a scale is itself latent, coordinates w / scale suit the prior, and w suits a sharp
# posterior. An evidence run crosses from the one to the other, and mixes best half way.
HALF_CENTRED = 0.5


def has_location_and_scale(prior: Prior) -> bool:
    """Whether the prior is a fixed shape on the real line, moved by `loc` and `scale`."""
    return type(prior.base) in _LOCATION_SCALE


def coordinate_shape(prior: Prior) -> tuple[int, ...]:
    """The shape of a site's free coordinates, which for a simplex, say, is not its own."""
    return tuple(biject_to(prior.base.support).inverse_shape(prior.shape))


def constrain(prior: Prior, free: jax.Array, centring: float) -> tuple[jax.Array, jax.Array]:
    """The site's value at the coordinates `free`, and the log Jacobian of that map.

    A location-scale site has the value loc + scale^(1 - centring) * free, and is left as it is
    at centring 1. Other sites take NumPyro's bijection to their support.
    """
    transform = _transform(prior, centring)
    value = transform(free)
    return value, jnp.sum(transform.log_abs_det_jacobian(free, value))


def unconstrain(prior: Prior, value: jax.Array, centring: float) -> jax.Array:
    """The inverse of `constrain`."""
    return _transform(prior, centring).inv(value)


def _transform(prior: Prior, centring: float) -> dist.transforms.Transform:
    base = prior.base
    if centring < 1 and has_location_and_scale(prior):
        return dist.transforms.AffineTransform(base.loc, base.scale ** (1 - centring))
    return biject_to(base.support)
