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

from bnnz._core.errors import require_count, require_flag, require_positive
from bnnz._core.records import stored_as
from bnnz._networks.priors import gamma_scale
from bnnz._tables.encoding import Numbers
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Targets

# Limits on the fraction of the noise variance that comes from its prior. Above the first, the prior
# widens intervals by half or more. No posterior reaches the second, so a fit above it has left the
# prior out.
_PRIOR_SHARES = (0.55, 1.2)
_FEWEST_ROWS = 20  # with fewer, a prior should matter
# These keep densities and their gradients finite in float32, under any draw from a prior.
_LEAST_DISPERSION, _MOST_LOG_MEAN = 1e-5, 25.0


class Likelihood(abc.ABC):
    """The base class of the likelihoods. For your own, subclass it and define `distribution`.

    Everything else follows from that distribution. y is checked against its support, stays an
    integer if it is discrete, and is standardised only if the support is the whole real line. A
    network with your own likelihood counts as your own model, so you must pass it to `load` as
    `model`.

    Examples:
        >>> import bnnz, numpyro, numpyro.distributions as dist
        >>> class LaplaceNoise(bnnz.Likelihood):
        ...     def distribution(self, outputs):
        ...         return dist.Laplace(outputs[:, 0], numpyro.sample("noise", dist.HalfNormal()))
        >>> net = bnnz.MLP((8,), likelihood=LaplaceNoise())
    """

    _dims: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # names for the axes of its latent sites

    @abc.abstractmethod
    def distribution(self, outputs: jax.Array) -> dist.Distribution:
        """Return the distribution of y, given the network's outputs of shape (rows, outputs).

        The rows must be on the distribution's first axis, and be independent. The method may sample
        latents of its own, such as a noise scale.
        """

    def num_outputs(self, y: jax.Array | None) -> int:
        """Return the width of the last layer, which by default is the number of columns of y.

        In prediction, the shape of the fitted weights takes precedence.
        """
        return 1 if y is None else math.prod(np.shape(y)[1:])

    @property
    def _rescales_targets(self) -> bool:
        """Whether standardising divides y, which is positive, by its geometric mean."""
        return False

    @property
    def _outputs_are_columns(self) -> bool:
        """Whether the outputs go with y's columns or classes, one to one."""
        return self.num_outputs(None) == 1

    @property
    def _needs_targets(self) -> bool:
        """Whether `_adapted` has anything to fill in."""
        return False

    def _adapted(self, y: Targets) -> tuple["Likelihood", Labels | None]:
        """Check the user's y. Return this likelihood as it applies to them, and any classes."""
        try:
            targets = y.numbers
        except ValueError as error:
            if not y.holds_text:
                raise
            advice = "For class labels, use likelihood=Classification()."
            raise ValueError(f"{error} {advice}") from None
        if targets.ndim > 2:
            raise ValueError(
                f"y must hold one row of targets per case, but has shape {targets.shape}."
            )
        return self, None

    def _target_encoding(
        self, plain: Numbers, y: np.ndarray, weights: np.ndarray
    ) -> Numbers | None:
        """The shift and scale of a y with these row weights, if this likelihood needs its own."""
        return None

    def _sized(self, y: np.ndarray) -> "Likelihood":
        """This likelihood with what it takes from the encoded y filled in."""
        return self

    def _num_locations(self, num_outputs: int) -> int:
        """How many of the first outputs say where y lies, rather than how it spreads."""
        return num_outputs

    def _weight_scales(self, usual: Any, shape: tuple[int, int]) -> Any:
        """The prior scales of a dense last layer's weights, given those of the network's prior."""
        return usual

    def _unadapted(self) -> "Likelihood":
        """This likelihood without what `_adapted` and `_sized` fill in."""
        return self

    def _advice(self, means: Mapping[str, np.ndarray], num_rows: float) -> str | None:
        """Any warning about a fit, from its sites' posterior means and its tempered row count."""
        return None

    def _observe(self, outputs: jax.Array, y: jax.Array | None) -> None:
        fn = self.distribution(outputs)
        numpyro.sample("y", fn, obs=None if y is None else jnp.reshape(y, fn.shape()))


@stored_as("Regression")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(Likelihood):
    """A regression likelihood, with normal noise by default and one output per column of y.

    Args:
        noise_scale: The noise's standard deviation. None learns one for each output.
        noise_shape, noise_rate: The shape and rate of the Gamma prior on a learned noise precision.
            With n rows, this prior keeps the standard deviation above about sqrt(2 rate / n), so
            lower the rate for data with little noise.
        heteroscedastic: Let the noise depend on x. Each column of y gets a second output a, and the
            noise's scale is multiplied by a + sqrt(1 + a^2).
        df: The degrees of freedom of Student-t noise, which is robust to outliers. The noise scale
            is then the Student-t scale parameter, not the standard deviation. None gives normal
            noise.
        positive: Model the logarithm of a positive y. The other arguments then describe log y, and
            standardising divides y by its geometric mean. Predictions, scores and the evidence
            still refer to y itself.
    """

    noise_scale: float | None = None
    noise_shape: float = 1.0
    noise_rate: float = 1.0
    heteroscedastic: bool = False
    df: float | None = None
    positive: bool = False

    _dims: ClassVar = {"noise_precision": ("output",)}

    def __post_init__(self) -> None:
        require_positive("noise_scale", self.noise_scale, optional=True)
        require_positive("noise_shape", self.noise_shape)
        require_positive("noise_rate", self.noise_rate)
        if self.noise_scale is not None and (self.noise_shape, self.noise_rate) != (1, 1):
            raise ValueError(
                "A fixed noise_scale has no prior. Leave out noise_shape and noise_rate."
            )
        require_flag("heteroscedastic", self.heteroscedastic)
        require_flag("positive", self.positive)
        require_positive("df", self.df, optional=True)
        if self.df is not None and self.df <= 2:
            raise ValueError(f"df must be above 2, for y to have a variance, not {self.df!r}.")
        if self.df is not None and self.positive:
            raise ValueError(
                "With Student-t noise on its log, y would have no mean. Leave out df or positive."
            )

    def num_outputs(self, y: jax.Array | None) -> int:
        """Return one output for each column of y, or two if the noise depends on x."""
        return super().num_outputs(y) * (1 + self.heteroscedastic)

    def distribution(self, outputs: jax.Array) -> dist.Distribution:
        """Return the normal, Student-t or log-normal distribution of y."""
        location, *others = map(as_columns, jnp.split(outputs, 1 + self.heteroscedastic, axis=1))
        scale: Any = self.noise_scale and float(self.noise_scale)
        if scale is None:
            size = location.shape[1:]
            scale = gamma_scale("noise_precision", self.noise_shape, self.noise_rate, size)
        if self.heteroscedastic:
            scale *= _exp_arcsinh(others[0])
        if self.df is not None:
            return dist.StudentT(float(self.df), location, scale).to_event(location.ndim - 1)
        family = dist.LogNormal if self.positive else dist.Normal
        return family(location, scale).to_event(location.ndim - 1)

    @property
    def _rescales_targets(self) -> bool:
        return self.positive

    def _num_locations(self, num_outputs: int) -> int:
        return num_outputs // (1 + self.heteroscedastic)

    def _adapted(self, y: Targets) -> tuple[Likelihood, Labels | None]:
        found = super()._adapted(y)
        if self.positive and (outside := (targets := y.numbers) <= 0).any():
            row = int(np.argwhere(outside)[0, 0])
            raise ValueError(
                f"y is {targets[row]} in row {row}, but positive=True needs values above zero. "
                "For counts, use likelihood=Counts()."
            )
        return found

    def _advice(self, means: Mapping[str, np.ndarray], num_rows: float) -> str | None:
        """Warn if the prior dominates the noise variance.

        Given n residuals with the sum of squares S, the precision is Gamma(shape + n / 2, rate + S
        / 2).
        """
        if self.noise_scale is not None or self.heteroscedastic or num_rows < _FEWEST_ROWS:
            return None
        share = (
            self.noise_rate * np.max(means["noise_precision"]) / (self.noise_shape + num_rows / 2)
        )
        if not _PRIOR_SHARES[0] < share < _PRIOR_SHARES[1]:
            return None
        kept = "".join(
            f", {field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)
            if field.name != "noise_rate" and getattr(self, field.name) != field.default
        )
        return (
            "The noise's prior, not the data, sets the noise level: "
            f"noise_rate={self.noise_rate:g} makes up {min(share, 1):.0%} of the variance, so "
            "intervals are too wide, and a ranking by evidence can mislead. Weaken the prior with "
            f"likelihood=Regression(noise_rate={self.noise_rate / 1e6:g}{kept}), and use the same "
            "noise_rate in every model that you compare."
        )


@stored_as("Counts")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Counts(Likelihood):
    """A likelihood for counts, with a log link and one output for each column of y.

    Args:
        overdispersed: True gives a negative binomial, of variance mean + (dispersion * mean)^2.
            The site `dispersion` has an Exponential(1) prior. False gives a Poisson, whose variance
            is its mean.
    """

    overdispersed: bool = True

    _dims: ClassVar = {"dispersion": ("output",)}

    def __post_init__(self) -> None:
        require_flag("overdispersed", self.overdispersed)

    def distribution(self, outputs: jax.Array) -> dist.Distribution:
        """Return the negative binomial or Poisson distribution of y."""
        mean = jnp.exp(jnp.clip(as_columns(outputs), -_MOST_LOG_MEAN, _MOST_LOG_MEAN))
        columns = mean.shape[1:]
        if not self.overdispersed:
            return dist.Poisson(mean).to_event(len(columns))
        prior = dist.Exponential().expand(columns).to_event(len(columns))
        dispersion = numpyro.sample("dispersion", prior, infer={"tempered": False})
        shape = jnp.maximum(dispersion, _LEAST_DISPERSION) ** -2
        return dist.NegativeBinomial2(mean, shape).to_event(len(columns))


@stored_as("Classification")
@dataclasses.dataclass(frozen=True)
class Classification(Likelihood):
    """A categorical likelihood: a softmax over one output for each class.

    Args:
        num_classes: The number of classes. None counts them in the training labels.
    """

    num_classes: int | None = None

    def __post_init__(self) -> None:
        require_count("num_classes", self.num_classes, 2, optional=True)

    def num_outputs(self, y: jax.Array | None) -> int:
        """Return the number of classes, since there is one output for each."""
        if self.num_classes is not None:
            return self.num_classes
        if isinstance(y, jax.core.Tracer):
            raise ValueError("Classes cannot be counted under jit. Pass num_classes.")
        return 2 if y is None else max(2, int(np.max(np.asarray(y))) + 1)

    def distribution(self, outputs: jax.Array) -> dist.Distribution:
        """Return the categorical distribution of y, with the outputs as its logits."""
        return _Softmax(outputs)

    @property
    def _outputs_are_columns(self) -> bool:
        return True

    @property
    def _needs_targets(self) -> bool:
        return self.num_classes is None

    def _adapted(self, y: Targets) -> tuple[Likelihood, Labels]:
        labels = Labels.learn(y, self.num_classes)
        return dataclasses.replace(self, num_classes=len(labels.classes)), labels

    def _unadapted(self) -> Likelihood:
        return dataclasses.replace(self, num_classes=None)


def as_columns(outputs: jax.Array) -> jax.Array:
    """Reshape the outputs like y, which is a vector if it has one column."""
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs


def _exp_arcsinh(a: jax.Array) -> jax.Array:
    """Like exp(a) near 0, but only linear far out, so that the noise cannot swallow the signal."""
    sign = jnp.where(a < 0, -1.0, 1.0)
    larger = sign * a + jnp.sqrt(1 + a * a)
    return jnp.where(a < 0, 1 / larger, larger)


class _Softmax(dist.CategoricalLogits):
    """A categorical whose density needs no gather: a gather's gradient is a slow scatter."""

    def log_prob(self, value: jax.Array) -> jax.Array:
        # A dense network has its rows on the last axis, and this undoes their transposition.
        shape = jnp.broadcast_shapes(jnp.shape(value), self.batch_shape)
        logits = jnp.moveaxis(jnp.broadcast_to(self.logits, (*shape, self.logits.shape[-1])), -1, 0)
        chosen = value == jnp.arange(len(logits)).reshape(-1, *[1] * len(shape))
        return jnp.where(chosen, jax.nn.log_softmax(logits, axis=0), 0.0).sum(axis=0)
