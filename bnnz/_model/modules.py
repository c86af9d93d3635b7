"""What `numpyro.contrib.module` needs from a handler: a Flax network's parameters and state."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.contrib.module import ParamShape, random_flax_module, random_nnx_module

from bnnz._core.stack import locals_of

SUFFIX = "$params"


class Module:
    """A network's `param` site, whose tensors NumPyro goes on to replace with latent sites."""

    def __init__(self, site: str, params: dict[str, Any]) -> None:
        self.name, self.params = site.removesuffix(SUFFIX), params
        self.initial = {name: holder[key] for name, holder, key in _entries(params)}
        if unknown := [name for name in _names_with_priors() if name not in self.initial]:
            raise ValueError(
                f"Network {self.name!r} has no parameter {unknown[0]!r}, for which a prior is "
                f"given. Its parameters are {list(self.initial)}."
            )

    def initial_value(self, site: str) -> jax.Array | None:
        """What the network's own initialiser gave this site, if it is one of its parameters."""
        prefix = f"{self.name}/"
        return self.initial.get(site.removeprefix(prefix)) if site.startswith(prefix) else None

    def require_priors(self) -> None:
        """Raise, once the model has run, if any tensor was left at its initial value."""
        left = [n for n, at, key in _entries(self.params) if not isinstance(at[key], ParamShape)]
        if left:
            raise ValueError(
                f"Site '{self.name}{SUFFIX}' is a param site, and {left} in it have no prior. Use "
                "random_flax_module or random_nnx_module, with a prior for every parameter. A flat "
                "one is dist.ImproperUniform(dist.constraints.real, (), ())."
            )


def is_given_priors() -> bool:
    """Whether the present `param` site is one whose tensors are about to get priors."""
    return bool(locals_of(random_flax_module, random_nnx_module))


def load_state(
    site: str, state: dict[str, Any], given: dict[str, Any], next_key: Callable[[], jax.Array]
) -> None:
    """Put any `given` statistics into a `mutable` site's dict, and renew its random keys."""
    for name, holder, key in _entries(state, f"{site}/"):
        if name in given:
            holder[key] = given[name]
        elif jnp.issubdtype(jnp.result_type(holder[key]), jax.dtypes.prng_key):
            holder[key] = jax.random.split(next_key(), holder[key].shape)


def read_state(site: str, state: dict[str, Any]) -> dict[str, jax.Array]:
    """The real arrays in a `mutable` site's dict, by their full names."""
    arrays = {name: jnp.asarray(holder[key]) for name, holder, key in _entries(state, f"{site}/")}
    return {name: a for name, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}


def _entries(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Each leaf's dotted name, the dict that holds it, and its key there."""
    for key, item in tree.items():
        if isinstance(item, dict):
            yield from _entries(item, f"{prefix}{key}.")
        elif item is not None:
            yield f"{prefix}{key}", tree, key


def _names_with_priors() -> list[str]:
    """The keys of the `prior` being applied.

    NumPyro ignores a key that matches nothing, and tells no handler of it. So it is read from the
    call that is under way.
    """
    prior = locals_of(random_flax_module, random_nnx_module).get("prior")
    return list(prior) if isinstance(prior, dict) else []
