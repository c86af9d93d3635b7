"""A prior such as Laplace's has no curvature to measure, yet each step across its kink makes heat.

No thermometer tells the weights that sit at the kink from the rest of their tensor.
"""

import math

import jax
import jax.numpy as jnp

from bnnz._compile.cache import jit_once
from bnnz._target.target import Target, Values

# Steps of x radians heat a chain by this share times x^3 / (1 - decay), as measured.
_HEAT, _MOST_HEAT = 0.14, 0.02


def longest_turn(decay: float, lenience: float = 1.0) -> float:
    """The radians a step, at the frequency that a kink stands for, that add little heat."""
    return (lenience * _MOST_HEAT * (1 - decay) / _HEAT) ** (1 / 3)


def crowded(kink: float, smooth: float) -> float:
    """What a kink stands for where a smooth curvature holds weights near it, to cross more often.

    The heat goes as the squared force times the density at the kink, to which each adds its own.
    """
    return (kink * (math.sqrt(kink) + math.sqrt(2 / math.pi * smooth))) ** (2 / 3)


def curvatures(target: Target, position: Values) -> dict[str, float]:
    """What each tensor's sharpest kink stands for: its squared force over T, or else 0."""
    return dict(zip(sorted(position), _curvatures(target, position).tolist(), strict=True))


@jit_once()
def _curvatures(target: Target, position: Values) -> jax.Array:
    slope, bend = jax.linearize(jax.grad(lambda point: target.densities(point)[0]), position)
    names = sorted(position)

    def is_curved(index: jax.Array) -> jax.Array:
        """One tensor moves alone, or its scale's pull would pass for a curvature."""
        bent = bend({n: jnp.full_like(position[n], i == index) for i, n in enumerate(names)})
        return jnp.stack([bent[name].any() for name in names])[index]

    forces = jnp.stack([jnp.max(slope[name] ** 2, initial=0) for name in names])
    is_smooth = jax.lax.map(is_curved, jnp.arange(len(names)))
    return jnp.where(is_smooth, 0, target.dynamics_temperature * forces)
