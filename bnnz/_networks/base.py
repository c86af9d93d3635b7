"""What the built-in networks have in common, and what other packages may ask of a model."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, get_args

import jax
import numpy as np

from bnnz._networks.likelihoods import Likelihood
from bnnz._tables.encoding import Encoding, Numbers
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Targets

Model = Callable[..., Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a model takes its data. The defaults are those of a user's function.

    Attributes:
        row_shape: The shape in which it takes one row of an x. It raises ValueError for an x that
            the model cannot take.
        standardises: Whether its data are standardised by default.
        takes_integers: Whether x holds codes, which stay integers.
        takes_bundles: Whether x and y may be dicts, or None.
        codes_categories: Whether a categorical column of x becomes dummies.
        needs_targets: Whether the network's size depends on the values in y.
        rescales_targets: Whether standardising divides y by its geometric mean.
        target_encoding: As `Likelihood._target_encoding`.
        robust, ramps: As for `MLP`.
        advice: As `Likelihood._advice`.
        dims: Names for the axes of sites. "input" and "output" go with the columns of x and y.
    """

    row_shape: Callable[[np.ndarray], tuple[int, ...]] = lambda x: x.shape[1:]
    standardises: bool = False
    takes_integers: bool = False
    takes_bundles: bool = True
    codes_categories: bool = False
    needs_targets: bool = False
    rescales_targets: bool = False
    target_encoding: Callable[..., Numbers | None] = lambda plain, y, weights: None
    robust: bool = False
    ramps: int = 0
    advice: Callable[[Mapping[str, np.ndarray], float], str | None] | None = None
    dims: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)


class BuiltIn(abc.ABC):
    """A NumPyro model `model(x, y=None)`, as a dataclass that can be saved."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        """Sample the weights, and observe y."""

    @abc.abstractmethod
    def _conventions(self) -> Conventions:
        """How it takes its data."""

    @abc.abstractmethod
    def _adapted(self, y: Targets) -> tuple[Model, Labels | None]:
        """See `adapted`."""

    @abc.abstractmethod
    def _sized(self, encoding: Encoding, y: np.ndarray) -> Model:
        """See `sized`."""

    @abc.abstractmethod
    def _unadapted(self) -> Model:
        """See `unadapted`."""


class Network(BuiltIn):
    """A built-in model with a prior and a likelihood."""

    prior: Any
    likelihood: Likelihood

    @abc.abstractmethod
    def _row_shape(self, x: np.ndarray) -> tuple[int, ...]:
        """See `Conventions.row_shape`."""

    def _conventions(self) -> Conventions:
        return Conventions(
            row_shape=self._row_shape,
            takes_bundles=False,
            needs_targets=self.likelihood._needs_targets,
            rescales_targets=self.likelihood._rescales_targets,
            target_encoding=self.likelihood._target_encoding,
            advice=self.likelihood._advice,
            dims={"y": ("row", "output"), **self.likelihood._dims},
        )

    def _adapted(self, y: Targets) -> tuple[Model, Labels | None]:
        likelihood, labels = self.likelihood._adapted(y)
        return _with_likelihood(self, likelihood), labels

    def _sized(self, encoding: Encoding, y: np.ndarray) -> Model:
        return _with_likelihood(self, self.likelihood._sized(y))

    def _unadapted(self) -> Model:
        return _with_likelihood(self, self.likelihood._unadapted())

    def _require_parts(self, priors: Any) -> None:
        """Raise unless the prior is in the union `priors` and the likelihood is a `Likelihood`."""
        if not isinstance(self.prior, priors):
            kinds = ", ".join(f"{kind.__name__}(...)" for kind in get_args(priors))
            raise TypeError(f"prior must be one of {kinds}, not {self.prior!r}.")
        if not isinstance(self.likelihood, Likelihood):
            raise TypeError(
                "likelihood must be one such as Regression(...) or Classification(...), "
                f"not {self.likelihood!r}."
            )


def conventions_of(model: Model) -> Conventions:
    """The conventions of a network, or of a user's function."""
    return model._conventions() if isinstance(model, BuiltIn) else Conventions()


def adapted(model: Any, y: Targets) -> tuple[Model, Labels | None]:
    """Fill in the settings that depend on the user's y. Return the model and any classes."""
    return model._adapted(y) if isinstance(model, BuiltIn) else (model, None)


def sized(model: Any, encoding: Encoding, y: np.ndarray) -> Model:
    """Fill in the model's settings that depend on the encoding and on the encoded y."""
    return model._sized(encoding, y) if isinstance(model, BuiltIn) else model


def unadapted(model: Any) -> Model:
    """The model without what `adapted` and `sized` would fill in."""
    return model._unadapted() if isinstance(model, BuiltIn) else model


def _with_likelihood(network: Any, likelihood: Likelihood) -> Model:
    is_same = likelihood is network.likelihood
    return network if is_same else dataclasses.replace(network, likelihood=likelihood)
