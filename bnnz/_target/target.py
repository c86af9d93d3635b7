"""The distribution that every backend samples."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._target import coordinates, quantiles
from bnnz._target.execution import Choose, Prior, Sites, execute, log_likelihood
from bnnz._target.inspection import Program

Values = dict[str, jax.Array]


@partial(
    jax.tree_util.register_dataclass, data_fields=("x", "y"), meta_fields=("program", "centring")
)
@dataclasses.dataclass(frozen=True)
class Target:
    """A model and its data, as densities on one flat real vector, the position.

    A target is a pytree. Its data are traced, so targets that differ only in the values of their
    data share compiled code. Every method takes one point.
    """

    program: Program
    x: jax.Array
    y: jax.Array
    centring: float = coordinates.HALF_CENTRED

    @property
    def dimension(self) -> int:
        return self.program.dimension

    @jax.jit
    def densities(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log prior density of the position, and the log-likelihood there."""
        sites, log_prior = self._at(position)
        return log_prior, log_likelihood(sites)

    def values(self, position: jax.Array) -> Values:
        """Each latent site's value at a position."""
        return self._latent_values(self._at(position)[0])

    def derived(self, values: Values) -> Values:
        """The deterministic sites, given the latent ones."""
        sites = self._execute(lambda prior: values[prior.name])
        return {n: site["value"] for n, site in sites.items() if site["type"] == "deterministic"}

    def draw(self, scores: jax.Array, key: jax.Array) -> jax.Array:
        """A position from the prior, given standard normal scores, and a key for harder sites."""
        pieces = []

        def choose(prior: Prior) -> jax.Array:
            latent = self.program.latent(prior.name)
            if not latent.proper:  # a start for a chain; evidence backends have refused the site
                value, _ = coordinates.constrain(prior, latent.read(scores), self.centring)
            elif quantiles.has_quick_quantile(prior):
                value = quantiles.from_scores(prior, latent.read(scores))
            else:
                batch_shape = prior.shape[: len(prior.shape) - prior.base.event_dim]
                value = prior.base.expand(batch_shape).sample(jax.random.fold_in(key, latent.start))
            pieces.append(coordinates.unconstrain(prior, value, self.centring).ravel())
            return value

        self._execute(choose)
        return jnp.concatenate(pieces)

    def from_scores(self, scores: jax.Array) -> tuple[Values, jax.Array]:
        """The latent values and the log-likelihood at the point ndtr(scores) of the unit cube."""
        sites = self._execute(
            lambda prior: quantiles.from_scores(prior, self.program.latent(prior.name).read(scores))
        )
        return self._latent_values(sites), log_likelihood(sites)

    def _at(self, position: jax.Array) -> tuple[Sites, jax.Array]:
        terms = []

        def choose(prior: Prior) -> jax.Array:
            free = self.program.latent(prior.name).read(position)
            value, log_jacobian = coordinates.constrain(prior, free, self.centring)
            terms.append(prior.log_prob(value) + log_jacobian)
            return value

        return self._execute(choose), sum(terms, start=jnp.zeros(()))

    def _execute(self, choose: Choose) -> Sites:
        return execute(self.program.model, self.x, self.y, choose)

    def _latent_values(self, sites: Sites) -> Values:
        return {latent.name: sites[latent.name]["value"] for latent in self.program.latents}


def map_points(
    method: Callable[..., Values], target: Target, points: np.ndarray | dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Apply a method of `Target` to many points, in blocks of one size that compile once."""
    count = len(jax.tree.leaves(points)[0])
    block = int(np.clip(2**22 // max(target.dimension, len(target.x)), 1, 1024))
    parts = []
    for start in range(0, count, block):
        rows = np.minimum(np.arange(start, start + block), count - 1)
        some = jax.tree.map(lambda array, rows=rows: array[rows], points)
        parts.append(jax.device_get(_map_block(method, target, some)))
    names = [latent.name for latent in target.program.latents if latent.name in parts[0]]
    return {n: np.concatenate([part[n] for part in parts])[:count] for n in names or parts[0]}


@partial(jax.jit, static_argnums=0)
def _map_block(method: Callable[..., Values], target: Target, points: jax.Array) -> Values:
    return jax.vmap(partial(method, target))(points)
