"""The distribution of y under one draw of the latents."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bnnz._model.execution import unwrap


@dataclasses.dataclass(frozen=True)
class Component:
    """The response site's distribution, for a y of the given shape.

    Its methods are the statistics that a posterior can average. Each takes one argument, whether it
    needs it or not, and gives rows on the leading axis.
    """

    fn: dist.Distribution
    shape: tuple[int, ...]
    num_classes: int | None

    def moments(self, _: None) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of y, or of each class's indicator."""
        if self.num_classes is None:
            return self._as_rows(self.fn.mean), self._as_rows(self.fn.variance)
        labels = [jnp.full(self.shape, label) for label in range(self.num_classes)]
        probabilities = jnp.exp(jnp.stack([self.log_prob(label) for label in labels], axis=1))
        return probabilities, probabilities * (1 - probabilities)

    def log_prob(self, y: jax.Array) -> jax.Array:
        return self.fn.log_prob(self._as_site(y)).reshape(self.shape[0], -1).sum(axis=1)

    def cdf(self, y: jax.Array) -> jax.Array:
        """The marginal distribution function of y, or of the class probabilities."""
        if self.num_classes is not None:
            return (self.moments(None)[0] <= y).astype(y.dtype)
        base, y = unwrap(self.fn), self._as_site(y)
        if isinstance(base, dist.MultivariateNormal):
            base = dist.Normal(base.mean, jnp.sqrt(base.variance))
        if base.event_shape:
            raise NotImplementedError
        y = jnp.floor(y) if base.support.is_discrete else y
        beyond = y > getattr(base.support, "lower_bound", 0.0)
        return self._as_rows(jnp.where(base.support(y), base.cdf(y), beyond))

    def sample(self, key: jax.Array) -> jax.Array:
        if self._is_whole:
            return self.fn.sample(key).reshape(self.shape)
        return self.fn.expand(self.shape[: len(self.shape) - self.fn.event_dim]).sample(key)

    @property
    def _is_whole(self) -> bool:
        """False for a distribution that reaches all the rows only by broadcasting."""
        return math.prod(self.fn.shape()) == math.prod(self.shape)

    def _as_site(self, y: jax.Array) -> jax.Array:
        return y.reshape(self.fn.shape()) if self._is_whole else y

    def _as_rows(self, values: jax.Array) -> jax.Array:
        if self._is_whole:
            return jnp.broadcast_to(values, self.fn.shape()).reshape(self.shape)
        return jnp.broadcast_to(values, self.shape)
