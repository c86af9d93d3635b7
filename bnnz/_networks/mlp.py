"""The fully connected network."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from bnnz._core.dense import Dense
from bnnz._core.errors import require_choice, require_count, require_flag
from bnnz._core.layers import HiddenLayer, Layered
from bnnz._core.records import stored_as
from bnnz._networks.base import Conventions, Model, Network
from bnnz._networks.likelihoods import Likelihood, Regression
from bnnz._networks.ordered import OrderedNormal
from bnnz._networks.priors import HierarchicalPrior, NormalPrior, Prior
from bnnz._tables.encoding import Encoding

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    # GELU's shape, with the distribution function of a Student-t of two degrees as its gate.
    "smooth_relu": lambda a: 0.5 * a * (1 + a * jax.lax.rsqrt(1 + a * a)),
}
_LAYER_PRIOR = HierarchicalPrior("layer")
_LEARNED_NOISE = Regression()


@stored_as("MLP")
@dataclasses.dataclass(frozen=True)
class MLP(Network, Layered, Dense):
    """A multilayer perceptron, as a NumPyro model `model(x, y=None)`.

    Layer i, counted from 1, has the sites `weight_i`, of shape (outputs, inputs), and `bias_i`.

    Args:
        hidden: The widths of the hidden layers. `()` gives a linear model.
        activation: "tanh", "relu" or "smooth_relu". The last is f(a) = a (1 + a / sqrt(1 + a^2)) /
            2. Gradient-based samplers can take longer steps with a smooth activation.
        prior: A `HierarchicalPrior`, `NormalPrior`, `LaplacePrior` or `StudentTPrior`.
        likelihood: A `Regression`, `MixtureDensity`, `Counts`, `Classification`, or your own
            `Likelihood`.
        ordered_biases: Keep each hidden layer's biases in ascending order. This removes the
            permutation symmetry of the units, and leaves the evidence and the predictions
            unchanged. It needs a normal prior on the biases.
        skip: Add a linear function of the inputs to the outputs for the location of y. Its weights
            are the site `skip_weight`, whose prior has the same form as the first layer's.
        robust: Make `fit` reduce the skewness of each numeric column, standardise it, and clip it
            softly at five standard deviations, so that a few outliers cannot dominate.
        ramps: Make `fit` add up to this many piecewise-linear features for each numeric column.
            Each rises from 0 to 1 between two quantiles of the column. They make sharp changes
            easier to learn (Gorishniy, Rubachev and Babenko 2022).

    Examples:
        >>> import bnnz
        >>> bnnz.MLP([4, 4], activation="relu", prior=bnnz.NormalPrior()).hidden
        (4, 4)
    """

    hidden: Sequence[int]
    _: dataclasses.KW_ONLY
    activation: str = "tanh"
    prior: Prior = _LAYER_PRIOR
    likelihood: Likelihood = _LEARNED_NOISE
    ordered_biases: bool = False
    skip: bool = False
    robust: bool = False
    ramps: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.hidden, str) or not isinstance(self.hidden, Iterable):
            raise TypeError(
                f"hidden must be a sequence of widths, such as (4,) or (), not {self.hidden!r}."
            )
        hidden = tuple(self.hidden)
        for width in hidden:
            require_count("Each width in hidden", width)
        object.__setattr__(self, "hidden", tuple(map(int, hidden)))
        require_choice("activation", self.activation, _ACTIVATIONS)
        for name in ("ordered_biases", "skip", "robust"):
            require_flag(name, getattr(self, name))
        require_count("ramps", self.ramps, 0)
        if self.skip and not hidden:
            raise ValueError("A network with no hidden layer is linear already. Leave out skip.")
        self._require_parts(Prior)
        if self.ordered_biases and not isinstance(self.prior, NormalPrior | HierarchicalPrior):
            raise ValueError("ordered_biases needs a NormalPrior or a HierarchicalPrior.")

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        outputs = self._forward(x, self.likelihood.num_outputs(y), self.likelihood)
        self.likelihood._observe(outputs, y)

    def outputs(self, x: jax.Array, num_outputs: int = 1) -> jax.Array:
        """Sample the weights and return the last layer's outputs, for use in your own model.

        The outputs have the shape (rows, outputs). The network's likelihood is not used. To put two
        networks in one model, use `numpyro.handlers.scope`.
        """
        require_count("num_outputs", num_outputs)
        if self.robust or self.ramps:
            raise ValueError(
                "robust and ramps are learned from the table by bnnz.fit, so they work only if the "
                "network is the whole model. Leave them out, and transform x yourself."
            )
        return self._forward(x, num_outputs)

    def _forward(
        self, x: jax.Array, num_outputs: int, likelihood: Likelihood = _LEARNED_NOISE
    ) -> jax.Array:
        """The last layer, of shape (rows, outputs). The likelihood says what the outputs are."""
        # Rows go on the last axis, where they fill the processor's vector registers.
        units = inputs = jnp.asarray(x).reshape(len(x), -1).T
        fan_ins = (len(units), *self.hidden)
        fan_outs = (*self.hidden, num_outputs)
        every_scale = self.prior._scales(fan_ins, self.skip)
        layers = zip(fan_ins, fan_outs, every_scale, strict=False)
        for layer, (fan_in, fan_out, scales) in enumerate(layers, start=1):
            is_hidden = layer <= len(self.hidden)
            shape = fan_out, fan_in
            scale = scales.weight if is_hidden else likelihood._weight_scales(scales.weight, shape)
            weight_prior = self.prior._family(scale).expand(shape).to_event(2)
            if is_hidden and self.ordered_biases and fan_out > 1:
                bias_prior = OrderedNormal(scales.bias, fan_out)
            else:
                bias_prior = self.prior._family(scales.bias).expand((fan_out,)).to_event(1)
            weight = numpyro.sample(f"weight_{layer}", weight_prior)
            bias = numpyro.sample(f"bias_{layer}", bias_prior)
            units = weight @ units + bias[:, None]
            if self.skip and not is_hidden:
                shape = likelihood._num_locations(len(units)), len(inputs)
                prior = self.prior._family(every_scale[-1].weight).expand(shape).to_event(2)
                linear = numpyro.sample("skip_weight", prior) @ inputs
                units += jnp.pad(linear, ((0, len(units) - len(linear)), (0, 0)))
            if is_hidden:
                units = _ACTIVATIONS[self.activation](units)
        return units.T

    def _hidden_layers(self) -> list[HiddenLayer]:
        if self.ordered_biases:  # the ordering already removes the permutation symmetry
            return []
        has_scales = isinstance(self.prior, HierarchicalPrior) and self.prior.granularity == "input"
        return [
            HiddenLayer(
                incoming=(f"weight_{layer}", f"bias_{layer}"),
                outgoing=f"weight_{layer + 1}",
                scales=(f"weight_precision_{layer + 1}",) if has_scales else (),
                has_signs=self.activation == "tanh",
            )
            for layer in range(1, len(self.hidden) + 1)
        ]

    def _conventions(self) -> Conventions:
        conventions = super()._conventions()
        dims = dict(conventions.dims)
        last = "output" if self.likelihood._outputs_are_columns else "last_layer"
        units = ("input", *(f"hidden_{i + 1}" for i in range(len(self.hidden))), last)
        for layer, (inputs, outputs) in enumerate(pairwise(units), start=1):
            dims[f"weight_{layer}"] = (outputs, inputs)
            dims[f"bias_{layer}"], dims[f"weight_precision_{layer}"] = (outputs,), (inputs,)
        dims["skip_weight"], dims["skip_precision"] = ("location", "input"), ("input",)
        if self._has_groups:
            dims["weight_precision_1"] = dims["skip_precision"] = ("group",)
        return dataclasses.replace(
            conventions,
            standardises=True,
            codes_categories=True,
            robust=self.robust,
            ramps=self.ramps,
            dims=dims,
        )

    @property
    def _has_groups(self) -> bool:
        return isinstance(self.prior, HierarchicalPrior) and self.prior.granularity == "column"

    def _sized(self, encoding: Encoding, y: np.ndarray) -> Model:
        network: Any = super()._sized(encoding, y)
        if not self._has_groups or network.prior.groups is not None:
            return network
        prior = dataclasses.replace(network.prior, groups=tuple(encoding.x.groups()[0]))
        return dataclasses.replace(network, prior=prior)

    def _unadapted(self) -> Model:
        network: Any = super()._unadapted()
        if not self._has_groups:
            return network
        return dataclasses.replace(network, prior=dataclasses.replace(network.prior, groups=None))

    def _row_shape(self, x: np.ndarray) -> tuple[int, ...]:
        if x.ndim > 2:
            raise ValueError(f"MLP needs one row of features per case, but x has shape {x.shape}.")
        return (x[0].size,)
