"""Limit the step size for a prior with a kink, such as the Laplace prior.

Such a prior has no curvature to measure, yet each step across its kink adds excess temperature. The
temperature diagnostics cannot tell the weights at the kink from the rest of their tensor.
"""

import math

import jax
import jax.numpy as jnp

from bnnz._compile.cache import jit_once
from bnnz._target.target import Target, Values

# Steps that advance the phase by x radians add a relative excess temperature of `_HEAT` * x^3 / (1
# - decay). The constant is empirical, and `_MOST_HEAT` is the tolerated excess.
_HEAT, _MOST_HEAT = 0.14, 0.02


def longest_turn(decay: float, lenience: float = 1.0) -> float:
    """The largest phase advance per step, at a kink's frequency, with little excess temperature."""
    return (lenience * _MOST_HEAT * (1 - decay) / _HEAT) ** (1 / 3)


def crowded(kink: float, smooth: float) -> float:
    """A kink's effective curvature when a smooth curvature also keeps the weights near it.

    The weights then cross the kink more often. The excess temperature is proportional to the
    squared force times the density at the kink, and both curvatures add to that density.
    """
    return (kink * (math.sqrt(kink) + math.sqrt(2 / math.pi * smooth))) ** (2 / 3)


def curvatures(target: Target, position: Values) -> dict[str, float]:
    """Each tensor's effective curvature at its sharpest kink: force squared over T, or else 0."""
    return dict(zip(sorted(position), _curvatures(target, position).tolist(), strict=True))


@jit_once()
def _curvatures(target: Target, position: Values) -> jax.Array:
    slope, bend = jax.linearize(jax.grad(lambda point: target.densities(point)[0]), position)
    names = sorted(position)

    def is_curved(index: jax.Array) -> jax.Array:
        """Move one tensor alone, so that its dependence on a scale is not taken for curvature."""
        bent = bend({n: jnp.full_like(position[n], i == index) for i, n in enumerate(names)})
        return jnp.stack([bent[name].any() for name in names])[index]

    forces = jnp.stack([jnp.max(slope[name] ** 2, initial=0) for name in names])
    is_smooth = jax.lax.map(is_curved, jnp.arange(len(names)))
    return jnp.where(is_smooth, 0, target.dynamics_temperature * forces)
