"""The Flax modules inside `ResNet` and `CNNLSTM`, and the augmentation of images."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bnnz._core.errors import needing_extra

with needing_extra("deep", "A ResNet or a CNNLSTM"):
    import flax.linen as nn

# The initial values of Wenzel et al.: He's for the ResNet, and Keras's defaults otherwise.
_HE, _GLOROT = nn.initializers.he_normal(), nn.initializers.glorot_uniform()
_EMBEDDING_RANGE = 0.05
_Conv = partial(nn.Conv, kernel_init=_HE)


def augment(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirror each image with probability 1/2, pad it by an eighth, and crop it at random."""
    count, *sides, _ = images.shape
    mirror_key, shift_key = jax.random.split(key)
    margins = [max(1, side // 8) for side in sides]
    mirrored = jax.random.bernoulli(mirror_key, shape=(count, 1, 1, 1))
    images = jnp.where(mirrored, images[:, :, ::-1], images)
    padded = jnp.pad(images, [(0, 0), *((margin, margin) for margin in margins), (0, 0)])
    corners = jax.random.randint(shift_key, (count, 3), 0, 2 * jnp.array([*margins, 0]) + 1)
    return jax.vmap(partial(jax.lax.dynamic_slice, slice_sizes=images.shape[1:]))(padded, corners)


def _head(module: nn.Module, num_outputs: int, initializer: Any) -> nn.Dense:
    """The last layer. At prediction there is no y, so its width comes from the parameters."""
    given: Any = module.get_variable("params", "dense")
    return nn.Dense(
        len(given["bias"]) if given else num_outputs, kernel_init=initializer, name="dense"
    )


def _gate(key: jax.Array, shape: Any, dtype: Any = float) -> jax.Array:
    """Initialise one LSTM gate as a quarter of a single Glorot matrix for all four gates."""
    return _GLOROT(key, (shape[0], 4 * shape[1]), dtype)[:, : shape[1]]


def _embedding(key: jax.Array, shape: Any, dtype: Any = float) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, -_EMBEDDING_RANGE, _EMBEDDING_RANGE)


class _FilterResponseNorm(nn.Module):
    """Divide each channel of each image by its root mean square (Singh and Krishnan 2020)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.RMSNorm(1e-6, use_scale=False, reduction_axes=(1, 2))(x)
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return scale * x + self.param("bias", nn.initializers.zeros, x.shape[-1:])


class _Block(nn.Module):
    """Two convolutions beside a shortcut. The stem is the first convolution alone."""

    width: int
    norm: str | None
    stride: int = 1
    dropout: float = 0.0
    is_stem: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layer(x: jax.Array, name: str, size: int, stride: int) -> jax.Array:
            x = _Conv(self.width, (size, size), stride, name=f"conv{name}")(x)
            if self.norm == "batch":
                return nn.BatchNorm(not training, epsilon=1e-3, name=f"norm{name}")(x)
            return _FilterResponseNorm(name=f"norm{name}")(x) if self.norm else x

        inner = nn.relu(layer(x, "1", 3, self.stride))
        if self.is_stem:
            return inner
        inner = layer(nn.Dropout(self.dropout)(inner, not training), "2", 3, 1)
        x = inner + (layer(x, "_shortcut", 1, self.stride) if self.stride > 1 else x)
        if self.norm == "frn":  # FRN does not centre its input, so the rectifier learns a threshold
            return jnp.maximum(x, self.param("threshold", nn.initializers.zeros, (self.width,)))
        return nn.relu(x)


class ResNet(nn.Module):
    """See `bnnz.ResNet`."""

    num_blocks: int
    width: int
    norm: str | None
    dropout: float
    num_outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = _Block(self.width, self.norm, is_stem=True, name="stem")(x, training)
        for stage in range(3):
            for block in range(self.num_blocks):
                name, stride = f"stage{stage + 1}_block{block + 1}", 2 if stage and not block else 1
                x = _Block(self.width * 2**stage, self.norm, stride, self.dropout, name=name)(
                    x, training
                )
        return _head(self, self.num_outputs, _HE)(x.mean(axis=(1, 2)))


class CNNLSTM(nn.Module):
    """See `bnnz.CNNLSTM`."""

    num_words: int
    embedding_size: int
    num_filters: int
    kernel_size: int
    pool_size: int
    lstm_size: int
    dropout: float
    num_outputs: int

    @nn.compact
    def __call__(self, words: jax.Array, training: bool) -> jax.Array:
        x = nn.Embed(self.num_words, self.embedding_size, embedding_init=_embedding, name="embed")(
            words
        )
        x = nn.Dropout(self.dropout)(x, not training)
        span = (self.kernel_size,)
        x = nn.relu(
            nn.Conv(self.num_filters, span, padding="VALID", kernel_init=_GLOROT, name="conv")(x)
        )
        # A reshape pools as `nn.max_pool` does, and has the second derivative that tuning the step
        # size needs.
        length = x.shape[1] // self.pool_size
        x = x[:, : length * self.pool_size].reshape(len(x), length, self.pool_size, -1).max(axis=2)
        cell = nn.OptimizedLSTMCell(
            self.lstm_size, param_dtype=x.dtype, kernel_init=_gate, name="lstm"
        )
        states: Any = nn.RNN(cell)(x)
        if self.is_initializing():  # start the forget gate's bias at 1
            gates: Any = self.get_variable("params", "lstm")
            forget = {**gates["hf"], "bias": jnp.ones_like(gates["hf"]["bias"])}
            self.put_variable("params", "lstm", {**gates, "hf": forget})
        return _head(self, self.num_outputs, _GLOROT)(states[:, -1])
