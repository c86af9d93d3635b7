"""What the built-in networks have in common."""

import abc
from typing import Any, ClassVar, get_args

import jax
import numpy as np

from bnnz._networks.likelihoods import Classification, Regression


class Network(abc.ABC):
    """A NumPyro model `model(x, y=None)` whose fields say what it computes."""

    prior: Any
    likelihood: Regression | Classification

    _whitens: ClassVar[bool] = False  # by default
    _takes_integers: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        """Sample the weights, and observe y."""

    @abc.abstractmethod
    def _row_shape(self, x: np.ndarray) -> tuple[int, ...]:
        """The shape in which it takes one row of x. Raises ValueError if it cannot take this x."""

    @property
    def _dims(self) -> dict[str, tuple[str, ...]]:
        """Names for the axes of its sites. "input" and "output" go with the columns of x and y."""
        return {"y": ("row", "output"), "noise_precision": ("output",)}

    @property
    def _is_constant(self) -> bool:
        """Whether its fields say all that it computes. A user's subclass may compute anything."""
        parts = (self, self.prior, self.likelihood)
        return all(type(part).__module__.startswith("bnnz.") for part in parts)

    def _require_parts(self, priors: Any) -> None:
        """Raise unless the prior is in the union `priors`, and the likelihood is one."""
        if not isinstance(self.prior, priors):
            kinds = ", ".join(f"{kind.__name__}(...)" for kind in get_args(priors))
            raise TypeError(f"prior must be one of {kinds}, not {self.prior!r}.")
        if not isinstance(self.likelihood, Regression | Classification):
            raise TypeError(
                "likelihood must be Regression(...) or Classification(...), "
                f"not {self.likelihood!r}."
            )


def is_built_in(model: object) -> bool:
    """Whether a model can be rebuilt from its fields. Any other counts as the user's own."""
    return isinstance(model, Network) and model._is_constant
