"""How a network's outputs explain the targets."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bnnz._core.errors import require_count, require_positive
from bnnz._networks.priors import gamma_scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression:
    """Normal noise around the outputs. The network has one output for each column of y.

    Args:
        noise_scale: The noise's standard deviation. None learns one for each output, with a
            Gamma(1, 1) prior on its precision.
    """

    noise_scale: float | None = None

    def __post_init__(self) -> None:
        require_positive("noise_scale", self.noise_scale, optional=True)

    def _num_outputs(self, y: jax.Array | None) -> int:
        return 1 if y is None else math.prod(np.shape(y)[1:])

    def _observe(self, outputs: jax.Array, y: jax.Array | None) -> None:
        """Observe y, given outputs with the rows on the last axis."""
        mean = outputs[0] if len(outputs) == 1 else outputs.T
        if self.noise_scale is None:
            scale: jax.Array | float = gamma_scale("noise_precision", 1, 1, mean.shape[1:])
        else:
            scale = float(self.noise_scale)
        noise = dist.Normal(mean, scale).to_event(mean.ndim - 1)
        numpyro.sample("y", noise, obs=None if y is None else jnp.reshape(y, mean.shape))


@dataclasses.dataclass(frozen=True)
class Classification:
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

    def _observe(self, outputs: jax.Array, y: jax.Array | None) -> None:
        """Observe y, given outputs with the rows on the last axis."""
        labels = None if y is None else jnp.reshape(y, outputs.shape[1:])
        numpyro.sample("y", _Softmax(outputs.T), obs=labels)


class _Softmax(dist.CategoricalLogits):
    """A categorical whose density needs no gather: a gather's gradient is a slow scatter."""

    def log_prob(self, value: jax.Array) -> jax.Array:
        chosen = jnp.expand_dims(value, -1) == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0.0).sum(-1)
