"""Measure the gradient's noise and curvature along each direction of each layer's inputs."""

import math
from collections.abc import Callable

import jax
import numpy as np
import optax

from bnnz._backends.chains.sghmc import tuning
from bnnz._compile.cache import jit_loop
from bnnz._kernels.langevin import Phase, shaped
from bnnz._target.target import Target, Values

Bend = Callable[[int, Values], tuple[Values, Values]]
# Maps a tensor's name, mean curvature and mean noise variance to its least mass and the mass added
# per unit of noise variance.
MassRule = Callable[[str, float, float], tuple[float, float]]

# The most inputs per row of a batch. For a wider layer, the mass matrix would cost more than the
# gradient.
_INPUTS_PER_ROW = 2


def has_directions(shape: tuple[int, ...], num_rows: int) -> bool:
    """Whether a tensor gets a mass for each direction, when batches have so many rows."""
    return len(shape) == 2 and 1 < shape[1] <= _INPUTS_PER_ROW * num_rows


def with_masses_by_direction(
    phase: Phase,
    bend: Bend,
    rng: np.random.Generator,
    rule: MassRule,
    num_rows: int,
    scales: tuple[str, ...],
) -> Phase | None:
    """Set each direction's mass to its tensor's least mass plus gain times its noise variance.

    A log precision among the `scales` that is far too low has a steep gradient and no curvature.
    Their sum is the curvature that it will meet at its mode, so with that mass it does not
    overshoot.
    """
    gradients, curvatures = [], []
    for index in range(tuning.NUM_PROBES):
        direction = _signs(phase.position, rng)
        gradient, bent = bend(index, direction)
        gradients.append(gradient)
        curvatures.append({name: np.mean(direction[name] * bent[name]) for name in bent})
    masses, shapes = {}, {}
    for name in phase.position:
        slopes = np.array([gradient[name] for gradient in gradients], float)
        noise, seen = slopes - slopes.mean(axis=0), np.array([c[name] for c in curvatures], float)
        curvature = abs(seen.mean()) + seen.std() / len(seen) ** 0.5
        curvature += np.mean(abs(slopes)) if name in scales else 0.0
        least, gain = rule(name, curvature, variance := float(np.mean(noise**2)))
        mass = least + gain * variance
        if not 0 < mass < math.inf:
            return None
        # Excess temperature raises the noise, so a mass that followed every dip in the noise would
        # oscillate.
        damped = max(mass, math.sqrt(mass * float(phase.mass[name])))
        masses[name] = np.asarray(damped, phase.position[name].dtype)
        if has_directions(noise.shape[1:], num_rows):
            # Axes and variances come from different batches, or the least would be far too small.
            first, second = noise.reshape(2, -1, noise.shape[2])
            axes = np.linalg.eigh(first.T @ first)[1]
            own = least + gain * np.mean((second @ axes) ** 2, axis=0)
            shapes[name] = (axes * np.sqrt(mass / own) @ axes.T).astype(masses[name].dtype)
    return tuning.with_masses(phase, jax.device_put(masses))._replace(shapes=jax.device_put(shapes))


def greatest_curvature(
    phase: Phase, hessian: Callable[[Values], Values], rng: np.random.Generator
) -> float:
    """Find the largest eigenvalue of the mass-scaled Hessian, by power iteration."""

    def lightened(vector: Values) -> Values:
        return {n: shaped(phase, n, part) / phase.mass[n] ** 0.5 for n, part in vector.items()}

    vector, size = _signs(phase.position, rng), 1.0
    for _ in range(tuning.POWER_STEPS):
        vector = lightened(hessian(lightened(optax.tree.scale(1 / size, vector))))
        size = float(optax.tree.norm(vector))
        if not size > 0:
            break
    return size


def _signs(like: Values, rng: np.random.Generator) -> Values:
    return jax.tree.map(lambda part: rng.choice(np.array([-1, 1], part.dtype), part.shape), like)


@jit_loop()
def slope_and_bend(
    target: Target, position: Values, direction: Values, rows: jax.Array | None, key_data: jax.Array
) -> tuple[Values, Values]:
    batch = target.on_rows(rows, key_data)
    return tuning.slope_and_bend(batch, position, direction, target.dynamics_temperature)
