"""The distribution behind `MixtureDensity`: a mixture of normals, perhaps on a log scale."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from numpyro.distributions import constraints

_NARROW = 0.05  # below this standard deviation of log y, the delta method gives that of y to 0.2%


class LogScale(NamedTuple):
    """The logarithm from exp(low) to exp(high), continued by its tangents, and divided by `unit`.

    A network that is uncertain of a log-normal's scale has an enormous mean, or none. With the
    tangents, all that lies beyond the data adds about as much to the mean as one extreme row would.
    Each field has an entry for each column of y. Where `is_used` is false, y is left as it is.
    """

    is_used: Any
    low: Any
    high: Any
    unit: Any

    def forward(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The transformed value, and the log of its derivative."""
        nearest = jnp.clip(y, jnp.exp(self.low), jnp.exp(self.high))
        value = (jnp.log(nearest) + (y - nearest) / nearest) / self.unit
        log_slope = -jnp.log(nearest * self.unit)
        return jnp.where(self.is_used, value, y), jnp.where(self.is_used, log_slope, 0.0)

    def inverse(self, value: jax.Array) -> jax.Array:
        nearest = jnp.clip(value * self.unit, self.low, self.high)
        return jnp.where(self.is_used, jnp.exp(nearest) * (1 + value * self.unit - nearest), value)

    def moments(self, loc: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of y, if its transformed value is normal."""
        centre, sd = loc * self.unit, scale * self.unit
        # The leading axis is of the two ends, and the next of the powers 0, 1 and 2.
        ends = jnp.stack([jnp.broadcast_to(end, centre.shape) for end in (self.low, self.high)])
        edges, powers = (ends - centre) / sd, np.arange(3.0).reshape(-1, *[1] * centre.ndim)
        below = ndtr(edges[:, None] - powers * sd)
        log_mass = jnp.log(jnp.maximum(below[1] - below[0], 0))
        _, first, second = jnp.exp(powers * centre + (powers * sd) ** 2 / 2 + log_mass)
        # Beyond an end, y is exp(end) (offset + sd Z) for a standard normal Z.
        mass, offset = ndtr(jnp.stack([edges[0], -edges[1]])), 1 + centre - ends
        pull = jnp.stack([-sd, sd]) * norm.pdf(edges)
        first += jnp.sum(jnp.exp(ends) * (offset * mass + pull), axis=0)
        squares = (offset**2 + sd**2) * mass + (1 + offset) * pull
        second += jnp.sum(jnp.exp(2 * ends) * squares, axis=0)
        # For a narrow normal the difference of moments cancels, so the delta method is used.
        slope = jnp.exp(jnp.clip(centre, self.low, self.high))
        variance = jnp.where(sd < _NARROW, (slope * sd) ** 2, second - first**2)
        return jnp.where(self.is_used, first, loc), jnp.where(self.is_used, variance, scale**2)


class NormalMixture(dist.Distribution):
    """Zero with some probability, and otherwise a mixture of normals on some scale.

    With a point mass, `log_prob` is the log of a probability at zero, and of a density elsewhere.

    Args:
        logits, locs, scales: The parameters of the components, which are on the leading axis.
        zero_logit: The log odds of zero, or None if no column has a point mass.
        has_mass: Which columns have one.
        log_scale: The scale on which the components are normal. None is that of y.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real
    pytree_data_fields = ("logits", "locs", "scales", "zero_logit", "has_mass", "log_scale")

    def __init__(
        self,
        logits: jax.Array,
        locs: jax.Array,
        scales: jax.Array,
        zero_logit: jax.Array | None = None,
        has_mass: Any = False,
        log_scale: LogScale | None = None,
    ) -> None:
        self.logits, self.locs, self.scales = logits, locs, scales
        self.zero_logit, self.has_mass, self.log_scale = zero_logit, has_mass, log_scale
        super().__init__(batch_shape=locs.shape[1:])

    def log_prob(self, value: jax.Array) -> jax.Array:
        if jnp.ndim(value) > len(self.batch_shape):  # an axis of samples
            return jax.vmap(self.log_prob)(value)
        scores, log_slope = self._scores(value)
        terms = self.logits - jnp.log(self.scales) - scores**2 / 2
        density = _log_sum(terms) - _log_sum(self.logits) + log_slope - np.log(2 * np.pi) / 2
        if self.zero_logit is None:
            return density
        hurdle = jnp.where(value == 0, self.zero_logit, density) - jax.nn.softplus(self.zero_logit)
        return jnp.where(self.has_mass, hurdle, density)

    def cdf(self, value: jax.Array) -> jax.Array:
        if jnp.ndim(value) > len(self.batch_shape):
            return jax.vmap(self.cdf)(value)
        rest = jnp.sum(self._weights * ndtr(self._scores(value)[0]), axis=0)
        return rest + self._zero_probability * (value >= 0)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        choice_key, noise_key = jax.random.split(key)
        shape = self.shape(sample_shape)
        level, noise = jax.random.uniform(choice_key, shape), jax.random.normal(noise_key, shape)
        values = [loc + scale * noise for loc, scale in zip(self.locs, self.scales, strict=True)]
        is_below = [level < end for end in jnp.cumsum(self._weights, axis=0)]
        value = jnp.select(is_below, values, values[-1])
        value = value if self.log_scale is None else self.log_scale.inverse(value)
        return jnp.where(level >= 1 - self._zero_probability, 0.0, value)

    @property
    def mean(self) -> jax.Array:
        return jnp.sum(self._weights * self._moments[0], axis=0)

    @property
    def variance(self) -> jax.Array:
        (means, variances), mean = self._moments, self.mean
        rest = jnp.sum(self._weights * (variances + (means - mean) ** 2), axis=0)
        return rest + self._zero_probability * mean**2

    @property
    def _zero_probability(self) -> Any:
        return 0.0 if self.zero_logit is None else self.has_mass * jax.nn.sigmoid(self.zero_logit)

    @property
    def _weights(self) -> jax.Array:
        """The components' probabilities, which with that of zero sum to 1."""
        return jax.nn.softmax(self.logits, axis=0) * (1 - self._zero_probability)

    @property
    def _moments(self) -> tuple[jax.Array, jax.Array]:
        if self.log_scale is None:
            return self.locs, self.scales**2
        return self.log_scale.moments(self.locs, self.scales)

    def _scores(self, value: jax.Array) -> tuple[jax.Array, Any]:
        """The value in each component's standard deviations, and the log of the scale's slope."""
        own, log_slope = (value, 0.0) if self.log_scale is None else self.log_scale.forward(value)
        return (own - self.locs) / self.scales, log_slope


def _log_sum(terms: jax.Array) -> jax.Array:
    """`logsumexp` over a few leading entries, as elementwise code that XLA fuses."""
    first, *others = terms
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, others, first))
    return peak + jnp.log(sum(jnp.exp(term - peak) for term in (first, *others)))
