"""A network's mirror images: the other settings of its weights that are the same network."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Mirrors(NamedTuple):
    """Any order of a hidden layer's units has the same prior and the same likelihood.

    Attributes:
        units: From the latent sites' values and x, values that tell each hidden layer's units
            apart, as (units, rows). They change order and sign with the units.
        has_signs: Whether a unit may change its sign too.
    """

    units: Callable[[dict[str, jax.Array], jax.Array], list[jax.Array]]
    has_signs: bool


class Mirrored(abc.ABC):
    """A model that may know all its mirror images."""

    @abc.abstractmethod
    def _mirrors(self) -> Mirrors | None:
        """See `mirrors_of`."""


def mirrors_of(model: Any) -> Mirrors | None:
    """None if they are unknown."""
    return model._mirrors() if isinstance(model, Mirrored) else None
