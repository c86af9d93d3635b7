"""A latent site's prior, as the samplers see it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bnnz._model import observed, reparameterised

IMPUTED = "_unobserved"  # NumPyro's suffix for the latent that `obs_mask` adds to a site
_NEUTRAL = {"loc": 0.0, "scale": 1.0, "rate": 1.0, "concentration": 1.0}


class Prior(NamedTuple):
    """That of one site, given the sites before it. `base` broadcasts to `shape`.

    `initial` is the value of a `param` site, or that from a Flax network's own initialiser.
    """

    name: str
    base: dist.Distribution
    shape: tuple[int, ...]
    tempered: bool = True
    initial: jax.Array | None = None
    is_param: bool = False

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jnp.sum(self.base.log_prob(value))

    def sample(self, key: jax.Array) -> jax.Array:
        return self.base.expand(self.shape[: len(self.shape) - self.base.event_dim]).sample(key)

    def filler(self) -> jax.Array:
        """A value of the right type, for a site that has none and that no answer rests on."""
        return jnp.zeros(self.shape, int if self.base.support.is_discrete else float)


def unwrap(fn: dist.Distribution) -> dist.Distribution:
    """The distribution inside any `expand` and `to_event`."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def prior_of(msg: dict[str, Any], initial: jax.Array | None = None) -> Prior:
    """That of a `sample` message."""
    name, fn = msg["name"], msg["fn"]
    shape = tuple(fn.shape(msg["kwargs"].get("sample_shape", ())))
    if is_imputed(msg):
        return Prior(name, _of_imputed(fn), shape, tempered=False)
    tempered = bool((reparameterised.settings() | msg["infer"]).get("tempered", True))
    return Prior(name, unwrap(fn), shape, tempered, initial)


def is_imputed(msg: dict[str, Any]) -> bool:
    """Whether it is the latent of an `obs_mask`."""
    return msg["name"].endswith(IMPUTED) and observed.is_masked(msg["fn"])


def _of_imputed(fn: dist.Distribution) -> dist.Distribution:
    """NumPyro leaves the entries that stand behind observed ones flat. No density rests on them.

    So any proper prior serves there, and one that ignores the other latents hinders them least.
    """
    base = observed.base_of(fn)
    if base.event_shape or not base.arg_constraints.keys() <= _NEUTRAL.keys():
        return base
    if type(base).__module__ != dist.Normal.__module__ or not base.arg_constraints:
        return base
    counts = observed.mask_of(fn, fn.shape())
    return type(base)(
        **{n: jnp.where(counts, getattr(base, n), _NEUTRAL[n]) for n in base.arg_constraints}
    )
