"""How a network's outputs explain the targets."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bnnz._core import tables
from bnnz._core.encoding import Labels
from bnnz._core.errors import require_count, require_positive
from bnnz._core.records import stored_as
from bnnz._networks.priors import gamma_scale

# From the first share of the noise's variance on, its prior widens intervals by half or more. The
# second is beyond any posterior, and so shows a fit that left the prior out.
_PRIOR_SHARES = (0.55, 1.2)
_FEWEST_ROWS = 20  # with fewer, a prior should matter


class Likelihood(abc.ABC):
    """The base of the likelihoods, each a frozen dataclass. Only `_distribution` is required.

    The rest follows from that distribution: y is checked against its support, stays in integers if
    it is discrete, and is standardised only if it covers the real line.

    Attributes:
        _dims: Names for the axes of the likelihood's own latent sites.
    """

    _dims: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    @abc.abstractmethod
    def _distribution(self, outputs: jax.Array) -> dist.Distribution:
        """That of y, with its rows first and independent, from outputs of shape (outputs, rows).

        It may sample latents of its own, such as a noise scale.
        """

    def _num_outputs(self, y: jax.Array | None) -> int:
        """The width of the network's last layer. Without y, the weights' shapes overrule it."""
        return 1 if y is None else math.prod(np.shape(y)[1:])

    @property
    def _needs_targets(self) -> bool:
        """Whether `_adapted` has anything to fill in."""
        return False

    def _adapted(self, y: Any) -> tuple["Likelihood", Labels | None]:
        """Check the user's y. Return this likelihood as it applies to them, and any classes."""
        try:
            targets = tables.as_numbers("y", y)
        except ValueError as error:
            if not tables.holds_text("y", y):
                raise
            advice = "For class labels, use likelihood=Classification()."
            raise ValueError(f"{error} {advice}") from None
        if targets.ndim > 2:
            raise ValueError(
                f"y must hold one row of targets per case, but has shape {targets.shape}."
            )
        return self, None

    def _unadapted(self) -> "Likelihood":
        """This likelihood without what `_adapted` fills in."""
        return self

    def _advice(self, means: Mapping[str, np.ndarray], num_rows: float) -> str | None:
        """Any warning about a fit, from its sites' posterior means and its tempered row count."""
        return None

    def _observe(self, outputs: jax.Array, y: jax.Array | None) -> None:
        fn = self._distribution(outputs)
        numpyro.sample("y", fn, obs=None if y is None else jnp.reshape(y, fn.shape()))


@stored_as("Regression")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(Likelihood):
    """Normal noise around the outputs. The network has one output for each column of y.

    Args:
        noise_scale: The noise's standard deviation. None learns one for each output.
        noise_shape, noise_rate: Its precision then has the prior Gamma(shape, rate). With n rows
            that keeps the standard deviation above about sqrt(2 rate / n), so lower the rate for
            clean data.
    """

    noise_scale: float | None = None
    noise_shape: float = 1.0
    noise_rate: float = 1.0

    _dims: ClassVar = {"noise_precision": ("output",)}

    def __post_init__(self) -> None:
        require_positive("noise_scale", self.noise_scale, optional=True)
        require_positive("noise_shape", self.noise_shape)
        require_positive("noise_rate", self.noise_rate)
        if self.noise_scale is not None and (self.noise_shape, self.noise_rate) != (1, 1):
            raise ValueError(
                "A fixed noise_scale has no prior. Leave out noise_shape and noise_rate."
            )

    def _advice(self, means: Mapping[str, np.ndarray], num_rows: float) -> str | None:
        """Given the residuals, the precision is Gamma(shape + n / 2, rate + their squares / 2)."""
        if self.noise_scale is not None or num_rows < _FEWEST_ROWS:
            return None
        share = (
            self.noise_rate * np.max(means["noise_precision"]) / (self.noise_shape + num_rows / 2)
        )
        if not _PRIOR_SHARES[0] < share < _PRIOR_SHARES[1]:
            return None
        return (
            f"The noise's prior, not the data, sets its size: noise_rate={self.noise_rate:g} makes "
            f"up {min(share, 1):.0%} of the variance, so intervals are too wide. Free it with "
            f"likelihood=Regression(noise_rate={self.noise_rate / 1e6:g})."
        )

    def _distribution(self, outputs: jax.Array) -> dist.Distribution:
        mean = outputs[0] if len(outputs) == 1 else outputs.T
        if self.noise_scale is None:
            scale: jax.Array | float = gamma_scale(
                "noise_precision", self.noise_shape, self.noise_rate, mean.shape[1:]
            )
        else:
            scale = float(self.noise_scale)
        return dist.Normal(mean, scale).to_event(mean.ndim - 1)


@stored_as("Classification")
@dataclasses.dataclass(frozen=True)
class Classification(Likelihood):
    """A softmax over one output for each class.

    Args:
        num_classes: The number of classes. None counts them in the training labels.
    """

    num_classes: int | None = None

    def __post_init__(self) -> None:
        require_count("num_classes", self.num_classes, 2, optional=True)

    def _num_outputs(self, y: jax.Array | None) -> int:
        if self.num_classes is not None:
            return self.num_classes
        if isinstance(y, jax.core.Tracer):
            raise ValueError("Classes cannot be counted under jit. Pass num_classes.")
        return 2 if y is None else max(2, int(np.max(np.asarray(y))) + 1)

    def _distribution(self, outputs: jax.Array) -> dist.Distribution:
        return _Softmax(outputs.T)

    @property
    def _needs_targets(self) -> bool:
        return self.num_classes is None

    def _adapted(self, y: Any) -> tuple[Likelihood, Labels]:
        labels = Labels.learn(y, self.num_classes)
        return dataclasses.replace(self, num_classes=len(labels.classes)), labels

    def _unadapted(self) -> Likelihood:
        return dataclasses.replace(self, num_classes=None)


class _Softmax(dist.CategoricalLogits):
    """A categorical whose density needs no gather: a gather's gradient is a slow scatter."""

    def log_prob(self, value: jax.Array) -> jax.Array:
        chosen = jnp.expand_dims(value, -1) == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0.0).sum(-1)
