"""The likelihood for targets that are skewed, heavy-tailed, multimodal or often one value."""

import dataclasses
import math
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bnnz._core.errors import require_count, require_flag
from bnnz._core.records import stored_as
from bnnz._networks.likelihoods import Likelihood, as_columns
from bnnz._networks.normal_mixture import LogScale, NormalMixture
from bnnz._tables.encoding import Numbers

# Limits on a component's scale, in standard deviations of y. A smaller scale is lost in float32.
# With a larger one, a few extreme draws would dominate the mean at an unusual row.
_LEAST_SCALE, _MOST_SCALE, _MOST_SCALE_OF_LOG = 1e-4, 4.0, 1.5
_MOST_STRETCH = 1.5  # in log scale. A far narrower component would be a spike on a few rows
_NO_LIMIT = 1e30
_CONSTANT_SCALE = 1e-12  # the unit of a y that never varies, relative to its size
_OFFSET_UNIT = 2.0
_LEAST_LOG_SPREAD = 1e-3  # below which float32 cannot tell the values of y apart
_LOWEST = 0.02  # the quantile of the positive values, below which the log scale turns linear


@stored_as("MixtureDensity")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureDensity(Likelihood):
    """A likelihood that is a mixture of normals, whose means, scales and weights depend on x.

    The mixture can be skewed, heavy-tailed or multimodal, so it estimates the mean of y whatever
    the shape of its distribution. In an `MLP`, the last-layer weights that control the noise have
    their own prior scales, in the site `noise_weight_scale`. These can shrink until the noise no
    longer depends on x.

    y is always standardised. If it has several columns, they are independent given x, and `log` and
    `point_mass` may be tuples with one entry per column.

    Args:
        components: The number of normal components.
        log: Model the logarithm of y, or of y minus `point_mass` if that is set. Beyond the range
            of the training values the logarithm is extended linearly, so that the mean stays
            finite.
        point_mass: A value, such as 0, that y takes with a probability that depends on x. The
            mixture describes the other rows, which makes this a hurdle model. The likelihood of a
            row at the point mass is that probability.
        log_scales: For each column, the limits beyond which the logarithm is extended linearly, and
            the unit that it is divided by. `fit` fills this in.

    Reference:
        Bishop (1994), Mixture density networks. Cragg (1971), for the hurdle.
    """

    components: int = 3
    log: bool | tuple[bool, ...] = False
    point_mass: float | tuple[float | None, ...] | None = None
    log_scales: tuple[tuple[float, ...], ...] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_count("components", self.components)
        for flag in _entries(self.log):
            require_flag("log", flag)
        for value in _entries(self.point_mass):
            if value is not None and (isinstance(value, bool) or not isinstance(value, Real)):
                raise TypeError(f"point_mass must be a number, such as 0, or None, not {value!r}.")

    def num_outputs(self, y: jax.Array | None) -> int:
        """Return the width of the last layer.

        Each column of y has a location, a scale, the log odds of the point mass if there is one,
        and three outputs for each component after the first.
        """
        return super().num_outputs(y) * self._outputs_per_column

    def distribution(self, outputs: jax.Array) -> dist.Distribution:
        """Return the mixture distribution of y.

        Let m and a be the location and scale outputs. Component k has the mean m + 2 b_k s(a, 1),
        the standard deviation s(a + c_k, 4) and the logit d_k. Here s(a, top) = top * sigmoid(a -
        log(top)), which is close to exp(a) while that is small, and never exceeds top.

        The first component has b = c = d = 0. For the others, b, c and d are further outputs, with
        c softly clipped at ±1.5. On a log scale, 1.5 takes the place of 4, and the means level off
        above the largest training value.
        """
        if self.log_scales is None and (self._has_mass or any(_entries(self.log))):
            raise ValueError(
                "With log or point_mass, MixtureDensity works only as the likelihood of a built-in "
                "network that is passed to bnnz.fit, which scales y to suit it."
            )
        location, *rest = map(as_columns, jnp.split(outputs, self._outputs_per_column, axis=1))
        zero_logit = rest.pop(0) if self._has_mass else None
        spread, *shape = rest
        columns, zeros = location.shape[1:], jnp.zeros_like(location)
        offsets, stretches, logits = (jnp.stack([zeros, *shape[i::3]]) for i in range(3))
        is_log, masses = self._by_column(columns)
        stretches *= jax.lax.rsqrt(1 + (stretches / _MOST_STRETCH) ** 2)
        most = np.where(is_log, _MOST_SCALE_OF_LOG, _MOST_SCALE)
        scales = _bounded_exp(spread + stretches, most) + _LEAST_SCALE
        locs, log_scale = location + _OFFSET_UNIT * _bounded_exp(spread, 1.0) * offsets, None
        if is_log.any():
            log_scale = LogScale(is_log, *np.reshape(np.array(self.log_scales).T, (3, *columns)))
            locs = _softly_below(locs, np.where(is_log, log_scale.high / log_scale.unit, _NO_LIMIT))
        fn = NormalMixture(logits, locs, scales, zero_logit, ~np.isnan(masses), log_scale)
        return fn.to_event(len(columns))

    @property
    def _has_mass(self) -> bool:
        return any(value is not None for value in _entries(self.point_mass))

    @property
    def _outputs_per_column(self) -> int:
        return 2 + self._has_mass + 3 * (self.components - 1)

    def _num_locations(self, num_outputs: int) -> int:
        return num_outputs // self._outputs_per_column * (1 + self._has_mass)

    def _weight_scales(self, usual: Any, shape: tuple[int, int]) -> Any:
        """One scale for each of a, b, c and d in `distribution`."""
        (num_outputs, fan_in), kinds = shape, [0, *[1, 2, 3] * (self.components - 1)]
        prior = dist.HalfNormal(fan_in**-0.5).expand((max(kinds) + 1,)).to_event(1)
        scales = numpyro.sample("noise_weight_scale", prior, infer={"tempered": False})
        of_noise = scales[np.repeat(kinds, num_outputs // self._outputs_per_column), None]
        parts = (usual, self._num_locations(num_outputs)), (of_noise, len(of_noise))
        return jnp.vstack([jnp.broadcast_to(part, (count, fan_in)) for part, count in parts])

    @property
    def _rescales_targets(self) -> bool:
        return any(_entries(self.log))

    def _by_column(self, columns: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Whether each column is on a log scale, and its point mass, or NaN."""
        count, found = math.prod(columns), []
        for name, dtype in (("log", bool), ("point_mass", float)):
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) != count:
                raise ValueError(f"{name} has {len(value)} entries, but y has {count} columns.")
            found.append(np.resize(np.array(value, dtype), count).reshape(columns))
        return found[0], found[1]

    def _target_encoding(self, plain: Numbers, y: np.ndarray, weights: np.ndarray) -> Numbers:
        """A point mass goes to zero, and a y on a log scale is divided by its geometric mean."""
        is_log, masses = self._by_column(plain.row_shape)
        table = y.reshape(len(y), -1).astype(float)
        masses = masses.astype(np.result_type(y, np.float32)).astype(float)  # as y rounds them
        found = map(partial(_shift_and_scale, weights), table.T, is_log.flat, masses.flat)
        shift, scale = np.reshape(np.transpose(list(found)), (2, *plain.row_shape))
        return dataclasses.replace(
            plain,
            keeps_integers=False,
            shift=np.asarray(shift),
            scale=np.asarray(scale),
            point_masses=np.asarray(~np.isnan(masses)) if self._has_mass else None,
        )

    def _sized(self, y: np.ndarray) -> Likelihood:
        scales = tuple(map(_log_scale, y.reshape(len(y), -1).T))
        is_log = self._by_column(y.shape[1:])[0].flat
        used = (own if flag else (0.0, 1.0, 1.0) for own, flag in zip(scales, is_log, strict=True))
        return dataclasses.replace(self, log_scales=tuple(used))

    def _unadapted(self) -> Likelihood:
        return dataclasses.replace(self, log_scales=None)


def _bounded_exp(value: jax.Array, most: Any) -> jax.Array:
    return most * jax.nn.sigmoid(value - np.log(most))


def _softly_below(value: jax.Array, end: Any) -> jax.Array:
    """The value itself up to the end. Beyond it, it levels off within half a unit."""
    excess = jnp.maximum(value - end, 0)
    return jnp.minimum(value, end) + excess * jax.lax.rsqrt(1 + 4 * excess**2)


def _entries(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _shift_and_scale(
    weights: np.ndarray, column: np.ndarray, is_log: bool, mass: float
) -> tuple[Any, Any]:
    if not (is_seen := ~np.isnan(column) & (weights > 0)).any():
        raise ValueError("A column of y has no value in any row. Drop it.")
    column, weights = column[is_seen], weights[is_seen]
    shift = 0.0 if is_log else float(np.average(column, 0, weights))
    shift = shift if math.isnan(mass) else mass
    offsets, weights = column[column != mass] - shift, weights[column != mass]
    if is_log and (offsets < 0).any():
        raise ValueError(
            f"y is {column.min():g} in some row, but log=True needs values of {shift:g} or more."
        )
    size = np.abs(offsets).max(initial=0)
    if size <= _CONSTANT_SCALE * abs(shift):
        return shift, _CONSTANT_SCALE * (abs(shift) or 1.0)
    if not is_log:
        return shift, size * np.sqrt(np.average((offsets / size) ** 2, 0, weights))
    if 0 < (logs := np.log(offsets[offsets > 0])).std() < _LEAST_LOG_SPREAD:
        raise ValueError(
            "y varies by under 0.1% of its size, so its log is linear in y over that range. "
            "Leave out log."
        )
    return shift, np.exp(np.average(logs, 0, weights[offsets > 0]))


def _log_scale(column: np.ndarray) -> tuple[float, float, float]:
    """The ends and the unit are rounded, so that similar tables share compiled code."""
    logs = np.log(column[column > 0].astype(float)) if (column > 0).any() else np.zeros(1)
    low, high = math.floor(np.quantile(logs, _LOWEST)) - 1, math.ceil(logs.max())
    return float(low), float(high), 2.0 ** round(math.log2(logs.std() or 1))
