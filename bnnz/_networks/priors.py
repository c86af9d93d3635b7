"""Priors on a network's weights and biases."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from bnnz._core.errors import require_choice, require_count, require_flag, require_positive
from bnnz._core.records import stored_as


class Scales(NamedTuple):
    """The prior scales of one layer. `weight` may have one entry per input."""

    weight: jax.Array | float
    bias: jax.Array | float


def gamma_scale(name: str, shape: float, rate: Any, size: tuple[int, ...] = ()) -> jax.Array:
    """Sample a precision from Gamma(shape, rate), and return the standard deviation."""
    # Gamma(1, rate) is the exponential, whose draws and quantiles have a closed form.
    rate = rate if isinstance(rate, jax.Array) else float(rate)
    prior = dist.Exponential(rate) if shape == 1 else dist.Gamma(float(shape), rate)
    prior = prior.expand(size).to_event(len(size))
    return jax.lax.rsqrt(numpyro.sample(name, prior, infer={"tempered": False}))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FixedScales:
    weight_scale: float = 1.0
    bias_scale: float = 1.0
    fan_in: bool = False

    def __post_init__(self) -> None:
        require_positive("weight_scale", self.weight_scale)
        require_positive("bias_scale", self.bias_scale)
        require_flag("fan_in", self.fan_in)

    def _scales(self, fan_ins: Sequence[int], has_skip: bool = False) -> list[Scales]:
        """The prior scales of each layer, and then of any skip connection from the inputs."""
        return [
            Scales(self.weight_scale / math.sqrt(n if self.fan_in else 1), float(self.bias_scale))
            for n in (*fan_ins, *fan_ins[:has_skip])
        ]


@stored_as("NormalPrior")
@dataclasses.dataclass(frozen=True, kw_only=True)
class NormalPrior(_FixedScales):
    """Independent zero-mean normal weights and biases with fixed scales.

    Args:
        weight_scale: The weights' standard deviation.
        bias_scale: The biases' standard deviation.
        fan_in: Divide `weight_scale` by the square root of each layer's number of inputs.
            With `weight_scale=2**0.5` that is the He prior.
    """

    def _family(self, scale: jax.Array | float) -> dist.Distribution:
        return dist.Normal(0.0, scale)


@stored_as("LaplacePrior")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LaplacePrior(_FixedScales):
    """Independent weights and biases with density proportional to exp(-|w| / scale).

    The standard deviation is sqrt(2) times the scale. The arguments are those of `NormalPrior`.
    """

    def _family(self, scale: jax.Array | float) -> dist.Distribution:
        return dist.Laplace(0.0, scale)


@stored_as("StudentTPrior")
@dataclasses.dataclass(frozen=True, kw_only=True)
class StudentTPrior(_FixedScales):
    """Independent weights and biases, each its scale times a Student-t variable.

    Args:
        df: The degrees of freedom. 1 is the Cauchy prior. Above 2, the standard deviation is
            sqrt(df / (df - 2)) times the scale.
        weight_scale, bias_scale, fan_in: The scales, as for `NormalPrior`.
    """

    df: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("df", self.df)

    def _family(self, scale: jax.Array | float) -> dist.Distribution:
        return dist.StudentT(float(self.df), 0.0, scale)


@stored_as("HierarchicalPrior")
@dataclasses.dataclass(frozen=True)
class HierarchicalPrior:
    """Zero-mean normal weights and biases, with Gamma(shape, rate) priors on their precisions.

    Args:
        granularity: Which parameters share a precision. With "single", all weights and biases share
            one. With "layer", each layer has one for its weights and one for its biases. "input" is
            like "layer", but has one weight precision for each input of each layer. "pooled" is
            like "layer", but each of the network's inputs has its own precision, whose prior mean
            is the first layer's shared precision. "column" is designed for tables: the inputs that
            come from one column, such as a category's dummy variables, share a precision with the
            prior Gamma(shape, shape * s^2). Here s is the site `input_scale`, which is half-normal
            with the scale sqrt(rate / number of columns). Under "column", each later layer's
            standard deviation, in the site `layer_scale`, is exponential with the mean sqrt(rate /
            fan-in), and the biases have the fixed variance `rate`.
        shape: The shape of the Gamma prior on every precision.
        rate: The rate of that Gamma prior. Except under "single", the weights after the first layer
            use rate / fan-in, so that a layer's output does not grow with its width.
        groups: Under "column", the index of each input's group, counted from 0. By default `fit`
            finds the groups from the table. A column's `ramps` features form a group of their own.

    Reference:
        Javid, Handley, Hobson and Lasenby (2020), arXiv:2004.12211, appendix A.5. The second
        level of "pooled" is Neal's (1996), which their appendix A.3 describes.
    """

    granularity: str
    _: dataclasses.KW_ONLY
    shape: float = 1.0
    rate: float = 1.0
    groups: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        choices = ("single", "layer", "input", "pooled", "column")
        require_choice("granularity", self.granularity, choices)
        if self.groups is not None:
            if self.granularity != "column":
                raise ValueError('groups needs HierarchicalPrior("column").')
            for group in self.groups:
                require_count("Each entry of groups", group, 0)
            object.__setattr__(self, "groups", tuple(map(int, self.groups)))
        require_positive("shape", self.shape)
        require_positive("rate", self.rate)

    def _family(self, scale: jax.Array | float) -> dist.Distribution:
        return dist.Normal(0.0, scale)

    def _scales(self, fan_ins: Sequence[int], has_skip: bool = False) -> list[Scales]:
        """The prior scales of each layer, and then of any skip connection from the inputs."""
        if self.granularity == "single":
            scale = gamma_scale("precision", self.shape, self.rate)
            return [Scales(scale, scale)] * (len(fan_ins) + has_skip)
        if self.granularity == "column":
            return self._by_column(fan_ins, has_skip)
        layers = [
            Scales(
                self._input_scale("weight_precision_1", "input", fan_in)
                if layer == 1
                else self._hidden_scale(f"weight_precision_{layer}", fan_in),
                gamma_scale(f"bias_precision_{layer}", self.shape, self.rate),
            )
            for layer, fan_in in enumerate(fan_ins, start=1)
        ]
        if has_skip:
            layers.append(Scales(self._input_scale("skip_precision", "skip_input", fan_ins[0]), 0))
        return layers

    def _tensor_scales(self) -> Callable[[str, int], jax.Array]:
        """For a network of named tensors: a tensor's scale, from its name and its fan-in."""
        if self.granularity == "single":
            scale = gamma_scale("precision", self.shape, self.rate)
            return lambda name, fan_in: scale
        return lambda name, fan_in: gamma_scale(f"{name}_precision", self.shape, self.rate / fan_in)

    def _by_column(self, fan_ins: Sequence[int], has_skip: bool) -> list[Scales]:
        """Light tails on the scales keep an unadjusted chain from inflating them without limit."""
        first = self._column_scale("weight_precision_1", "input", fan_ins[0])
        later = []
        if len(fan_ins) > 1:
            prior = dist.Exponential(np.sqrt(np.array(fan_ins[1:]) / self.rate)).to_event(1)
            later = list(numpyro.sample("layer_scale", prior, infer={"tempered": False}))
        skip = [self._column_scale("skip_precision", "skip_input", fan_ins[0])] if has_skip else []
        return [Scales(scale, math.sqrt(self.rate)) for scale in (first, *later, *skip)]

    def _hidden_scale(self, name: str, fan_in: int) -> jax.Array:
        size = (fan_in,) if self.granularity == "input" else ()
        return gamma_scale(name, self.shape, self.rate / fan_in, size)

    def _input_scale(self, name: str, pool: str, fan_in: int) -> jax.Array:
        """The prior scale of weights on the network's inputs. `pool` names their shared site."""
        rate: Any = self.rate
        if self.granularity == "pooled":
            rate = self.shape * gamma_scale(f"{pool}_precision", self.shape, rate) ** 2
        return gamma_scale(name, self.shape, rate, () if self.granularity == "layer" else (fan_in,))

    def _column_scale(self, name: str, pool: str, fan_in: int) -> jax.Array:
        """The shared scale is half-normal, so it can fall to nothing if no column matters."""
        groups = np.arange(fan_in) if self.groups is None else np.array(self.groups)
        if len(groups) != fan_in:
            raise ValueError(
                f"groups has {len(groups)} entries, but the network has {fan_in} inputs, dummies "
                "and ramps included. Leave it out, to group them by column."
            )
        count = int(groups.max()) + 1
        prior = dist.HalfNormal(math.sqrt(self.rate / count))
        shared = numpyro.sample(f"{pool}_scale", prior, infer={"tempered": False})
        return gamma_scale(name, self.shape, self.shape * shared**2, (count,))[groups]


FixedPrior = NormalPrior | LaplacePrior | StudentTPrior
Prior = FixedPrior | HierarchicalPrior
