"""The distribution of y under one draw of the latents."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bnnz._model import censoring, moments, observed, special_cdfs

# The joint distributions whose marginals and conditionals are known.
PROCESSES = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.MultivariateStudentT)
_CATEGORICALS = (dist.CategoricalLogits, dist.CategoricalProbs)


def joins_rows(fn: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether one event of the distribution spans several rows of a y of this shape."""
    return math.prod(observed.base_of(fn).event_shape) > math.prod(shape[1:])


@dataclasses.dataclass(frozen=True)
class Component:
    """The response site's distribution, for a y of the given shape.

    Its methods are the statistics that a posterior can average. Each takes one argument, whether it
    needs it or not, and gives rows on the leading axis. A mask hides a row's y, not its prediction.
    A censored distribution predicts the true value, and scores what was observed.

    With `key_data`, moments that have no formula are estimated.
    """

    fn: dist.Distribution
    shape: tuple[int, ...]
    num_classes: int | None
    key_data: jax.Array | None = None

    def moments(self, _: None) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of y, or of each class's indicator."""
        if self.num_classes is None:
            mean, variance = moments.of(self._uncensored, self._base_shape, self.key_data)
            return self._as_rows(self._widened(mean)), self._as_rows(self._widened(variance))
        if isinstance(base := observed.base_of(self.fn), _CATEGORICALS) and self._is_whole:
            every = jnp.broadcast_to(base.probs, (*self.fn.shape(), self.num_classes))
            probabilities = every.reshape(self.shape[0], -1)
            return probabilities, probabilities * (1 - probabilities)
        seen = jnp.ones(self.shape, bool) if observed.is_masked(self.fn) else None
        labels = [(jnp.full(self.shape, label), seen) for label in range(self.num_classes)]
        probabilities = jnp.exp(jnp.stack([self.log_prob(label) for label in labels], axis=1))
        return probabilities, probabilities * (1 - probabilities)

    def log_prob(self, targets: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        """Of y, and its entries' mask or weights. None leaves those to the site's own masks.

        Where the distribution joins the rows, these are their marginal densities.
        """
        y, seen = jax.tree.map(self._as_site, targets)
        if seen is None and observed.is_masked(self.fn):
            seen = observed.mask_of(self.fn, y.shape)
        base = observed.base_of(self.fn)
        if joins_rows(base, self.shape):
            if not isinstance(base, PROCESSES):
                raise ValueError(
                    f"y is one event of a {type(base).__name__}, whose rows have no densities of "
                    "their own, so they cannot be scored. Put the rows on the distribution's "
                    "batch axis."
                )
            base = _marginals(base)
        return observed.weighted_terms(base, y, seen).reshape(self.shape[0], -1).sum(axis=1)

    def cdf(self, y: jax.Array) -> jax.Array | special_cdfs.Arguments:
        """The marginal distribution function of a y that holds numbers, to be finished."""
        base, y = self._uncensored, self._as_site(y)
        if self._has_two_ends:
            base = jax.tree.map(lambda parameter: jnp.expand_dims(parameter, -1), base)
        base = _marginals(base) if isinstance(base, PROCESSES) else base
        if base.event_shape:
            raise NotImplementedError
        y = jnp.floor(y) if base.support.is_discrete else y
        if arguments := special_cdfs.arguments_of(base, y):
            return jax.tree.map(self._as_rows, arguments)
        # Outside the support a formula may give anything.
        above = y >= getattr(base.support, "upper_bound", jnp.inf)
        return self._as_rows(jnp.where(base.support(y), jnp.clip(base.cdf(y), 0, 1), above))

    def sample(self, key: jax.Array) -> jax.Array:
        fn, base = self.fn, observed.base_of(self.fn)
        if isinstance(base, dist.BinomialLogits | dist.BinomialProbs):  # whose trials may be floats
            trials = jnp.asarray(base.total_count).astype(int)
            fn = dist.BinomialProbs(base.probs, trials).expand(fn.shape())
        if self._has_two_ends:
            return self._as_rows(
                self._widened(self._uncensored.expand(self._base_shape).sample(key))
            )
        if self._is_whole:
            return fn.sample(key).reshape(self.shape)
        return fn.expand(self.shape[: len(self.shape) - fn.event_dim]).sample(key)

    def bounds(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest true value that a censored distribution allows for y."""
        low, high = censoring.bounds(observed.base_of(self.fn), self._as_site(y))
        return self._as_rows(low), self._as_rows(high)

    def samples_moments(self) -> bool:
        """Whether `moments` would estimate them from draws."""
        return moments.need_samples(self._uncensored, self._base_shape)

    @property
    def _uncensored(self) -> dist.Distribution:
        base = observed.base_of(self.fn)
        return observed.base_of(censoring.uncensored(base)) if censoring.is_censored(base) else base

    @property
    def _has_two_ends(self) -> bool:
        """Whether y's last axis holds the two ends of an interval. Both predict its one value."""
        return type(observed.base_of(self.fn)) is dist.IntervalCensoredDistribution

    @property
    def _base_shape(self) -> tuple[int, ...]:
        shape = self.fn.shape() if self._is_whole else self.shape
        return shape[:-1] if self._has_two_ends else shape

    def _widened(self, values: jax.Array) -> jax.Array:
        return jnp.expand_dims(values, -1) if self._has_two_ends else values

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


def _marginals(joint: Any) -> dist.Distribution:
    if isinstance(joint, dist.MultivariateStudentT):
        scale = jnp.linalg.norm(joint.scale_tril, axis=-1)
        return dist.StudentT(jnp.expand_dims(joint.df, -1), joint.loc, scale)
    return dist.Normal(joint.mean, jnp.sqrt(joint.variance))
