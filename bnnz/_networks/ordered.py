"""Sorted normal draws, which remove the permutation symmetry of a hidden layer."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import ndtri
from numpyro.distributions import constraints


class OrderedNormal(dist.Distribution):
    """The order statistics of `size` independent N(0, scale^2) variables.

    The density is size! times the unordered one, on 1/size! of the space. A likelihood that is
    symmetric in the units therefore has the same evidence under either prior.
    """

    arg_constraints: ClassVar = {"scale": constraints.positive}
    support = constraints.ordered_vector
    pytree_data_fields = ("scale",)

    def __init__(self, scale: jax.Array | float, size: int) -> None:
        self.scale = scale
        super().__init__(event_shape=(size,))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.scale * jnp.sort(jax.random.normal(key, self.shape(sample_shape)))

    def log_prob(self, value: jax.Array) -> jax.Array:
        density = dist.Normal(0.0, self.scale).log_prob(value).sum(-1)
        density += math.lgamma(self.event_shape[0] + 1)
        return jnp.where((jnp.diff(value) >= 0).all(-1), density, -jnp.inf)

    def at_temperature(self, temperature: jax.Array) -> "OrderedNormal":
        """This density to the power 1 / temperature, normalised."""
        return OrderedNormal(self.scale * jnp.sqrt(temperature), self.event_shape[0])

    def icdf(self, q: jax.Array) -> jax.Array:
        """Map the unit cube to this distribution (Javid et al. 2020, appendix A.4).

        The largest of i uniform variables is distributed as u^(1/i), and given the largest the
        others are uniform below it.
        """
        steps = jnp.log(q) / jnp.arange(1, self.event_shape[0] + 1)
        log_u = jax.lax.cumsum(steps, axis=steps.ndim - 1, reverse=True)
        upper = -ndtri(-jnp.expm1(log_u))  # exact where u itself would round to 1
        return self.scale * jnp.where(log_u < math.log(0.5), ndtri(jnp.exp(log_u)), upper)
