"""The two deep networks of Wenzel et al. (2020), as NumPyro models around Flax modules."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.module import random_flax_module

from bnnz._core.errors import require_choice, require_count, require_flag, require_fraction
from bnnz._core.records import stored_as
from bnnz._networks.base import Conventions, Network
from bnnz._networks.likelihoods import Classification, Likelihood
from bnnz._networks.priors import HierarchicalPrior, NormalPrior, Prior

_STANDARD_NORMAL, _CLASSES = NormalPrior(), Classification()


@stored_as("ResNet")
@dataclasses.dataclass(frozen=True)
class ResNet(Network):
    """A residual network for images of shape (rows, height, width, channels).

    Pixel values should lie in [0, 1]. A 3x3 convolution is followed by three stages, each with
    twice the channels and half the resolution of the one before, and then by global average pooling
    and a dense layer. The defaults give 273,258 parameters for ten classes. The sites have names
    such as `net/stage1_block1.conv1.kernel`.

    Args:
        depth: The number of layers, 6n + 2 for n blocks in each stage: 8, 14, 20 and so on.
        width: The number of channels in the first stage.
        norm: "batch" for batch normalisation, "frn" for filter response normalisation, which treats
            each image separately, or None. The normalisation's own parameters have a flat prior.
        augment: In training, flip each image horizontally with probability 1/2, and shift it by up
            to an eighth of its side, filling with zeros. At 32 pixels this means padding by 4 and
            cropping.
        dropout: The fraction of units dropped in training, between each block's two convolutions.
        prior: A `NormalPrior`, `LaplacePrior`, `StudentTPrior`, or `HierarchicalPrior` with the
            granularity "single" or "layer". "layer" gives each tensor its own precision, in a site
            such as `net/dense.bias_precision`.
        likelihood: A `Classification` or a `Regression`.

    Batch norm, augmentation and dropout need `SGHMC` or `MAP`.

    Reference:
        He, Zhang, Ren and Sun (2016), Deep residual learning for image recognition.
    """

    depth: int = 20
    _: dataclasses.KW_ONLY
    width: int = 16
    norm: str | None = "batch"
    augment: bool = False
    dropout: float = 0.0
    prior: Prior = _STANDARD_NORMAL
    likelihood: Likelihood = _CLASSES

    def __post_init__(self) -> None:
        require_count("depth", self.depth, 8)
        if self.depth % 6 != 2:
            raise ValueError(f"depth must be 6n + 2, such as 8, 14 or 20, not {self.depth}.")
        require_count("width", self.width)
        if self.norm is not None:
            require_choice("norm, unless it is None,", self.norm, ("batch", "frn"))
        require_flag("augment", self.augment)
        _require_settings(self)

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        from bnnz._networks import layers  # Flax is slow to import, and most users need none

        x = jnp.asarray(x, float).reshape(*x.shape[:3], -1)
        if self.augment and y is not None:
            x = layers.augment(numpyro.prng_key(), x)
        outputs = self.likelihood.num_outputs(y)
        module = layers.ResNet(self.depth // 6, self.width, self.norm, self.dropout, outputs)
        _observe(self, module, x, y, ["batch_stats"] if self.norm == "batch" else None)

    def _row_shape(self, x: np.ndarray) -> tuple[int, ...]:
        if x.ndim not in (3, 4):
            raise ValueError(
                "ResNet needs images, of shape (rows, height, width, channels) or "
                f"(rows, height, width), but x has shape {x.shape}."
            )
        if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
            raise ValueError(
                f"x has shape {x.shape}, which looks like channels first. ResNet needs the "
                "channels last: pass np.moveaxis(x, 1, -1)."
            )
        return x.shape[1:]


@stored_as("CNNLSTM")
@dataclasses.dataclass(frozen=True, kw_only=True)
class CNNLSTM(Network):
    """A CNN-LSTM network for sequences of word indices, such as those of `datasets.imdb`.

    An embedding is followed by a convolution with ReLU, max pooling, an LSTM, and a dense layer on
    the LSTM's last state. The defaults give 2,638,966 parameters for two classes. The sites have
    names such as `net/lstm.hf.kernel`. Under a `fan_in` prior the embedding has a fan-in of 1.

    Args:
        num_words: The size of the vocabulary. x holds integers from 0 to `num_words` - 1.
        embedding_size: The dimension of each word's embedding.
        num_filters, kernel_size: The convolution's number of channels, and its width in words.
        pool_size: The width of the max pooling window.
        lstm_size: The number of units in the LSTM.
        dropout: The fraction of the embedded values dropped in training. It needs `SGHMC` or `MAP`.
        prior, likelihood: As for `ResNet`.
    """

    num_words: int = 20_000
    embedding_size: int = 128
    num_filters: int = 64
    kernel_size: int = 5
    pool_size: int = 4
    lstm_size: int = 70
    dropout: float = 0.0
    prior: Prior = _STANDARD_NORMAL
    likelihood: Likelihood = _CLASSES

    def __post_init__(self) -> None:
        for name, size in self._sizes.items():
            require_count(name, size)
        _require_settings(self)

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        from bnnz._networks import layers

        outputs = self.likelihood.num_outputs(y)
        module = layers.CNNLSTM(**self._sizes, dropout=self.dropout, num_outputs=outputs)
        _observe(self, module, jnp.asarray(x).astype(jnp.int32), y, None)

    def _conventions(self) -> Conventions:
        return dataclasses.replace(super()._conventions(), takes_integers=True)

    @property
    def _sizes(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(CNNLSTM) if f.type is int}

    def _row_shape(self, x: np.ndarray) -> tuple[int, ...]:
        shortest = self.kernel_size + self.pool_size - 1
        if x.ndim != 2 or x.shape[1] < shortest:
            raise ValueError(
                f"CNNLSTM needs rows of at least {shortest} word numbers, but x has shape "
                f"{x.shape}."
            )
        if (wrong := (x < 0) | (x >= self.num_words) | (x % 1 != 0)).any():
            row, column = np.argwhere(wrong)[0]
            raise ValueError(
                f"x holds {x[row, column]} in row {row}, but word numbers are integers from 0 to "
                f"{self.num_words - 1}. Give rare words one number, or raise num_words."
            )
        return x.shape[1:]


def _require_settings(network: ResNet | CNNLSTM) -> None:
    if network.dropout != 0:
        require_fraction("dropout", network.dropout)
    network._require_parts(Prior)
    if isinstance(network.prior, HierarchicalPrior):
        require_choice(
            "A deep network's granularity", network.prior.granularity, ("single", "layer")
        )


def _observe(network: ResNet | CNNLSTM, module: Any, x: jax.Array, y: Any, state: Any) -> None:
    """Put the network's prior on the module's parameters, and observe y through it."""
    learned = (
        network.prior._tensor_scales() if isinstance(network.prior, HierarchicalPrior) else None
    )

    def prior(name: str, shape: tuple[int, ...]) -> dist.Distribution:
        layer, kind = name.split(".")[-2:]
        if "norm" in layer or kind == "threshold":
            # Flat, but with a value for NumPyro's prior draws.
            return dist.Delta(float(kind == "scale")).mask(False)
        fan_in = math.prod(shape[:-1]) if kind == "kernel" else 1
        if learned:
            return network.prior._family(learned(name, 1 if name.startswith("stem") else fan_in))
        (scales,) = network.prior._scales([fan_in])
        return network.prior._family(scales.bias if kind == "bias" else scales.weight)

    example, training = jnp.zeros_like(x[:1]), y is not None
    forward = random_flax_module("net", module, prior, example, mutable=state, training=False)
    keys = {"dropout": numpyro.prng_key()} if training and network.dropout else None
    network.likelihood._observe(forward(x, training=training, rngs=keys), y)
