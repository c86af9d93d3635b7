"""Underdamped Langevin dynamics with minibatch gradients and persistent momentum.

    d theta = m / M dt,    dm = -(grad U + g m) dt + sqrt(2 g T M) dW

has theta ~ exp(-U / T) and m ~ N(0, T M). `blackjax.sghmc` (1.7) cannot serve: it draws a fresh
unit momentum in every call, so that at its defaults a standard normal comes out with the same
variance at T = 1, 0.1 and 0.01, and it returns no momentum for a thermometer to read.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.kernels.noise import quick_noise
from bnnz._compile.blocks import take
from bnnz._compile.cache import jit_loop
from bnnz._target.batches import on_batch
from bnnz._target.rows import score_in_blocks
from bnnz._target.target import Target, Values

INTEGRATORS = ("baoab", "euler")
_FIXED_LENGTH = 25  # steps: it divides the usual stretches, and makes a call worth its dispatch


class Phase(NamedTuple):
    """Position and momentum, tensor by tensor, and each tensor's scalar mass.

    A tensor W with a symmetric matrix S among the `shapes` moves in coordinates V, for W = V S.
    """

    position: Values
    momentum: Values
    mass: Values
    shapes: Values | None = None


class Steps(NamedTuple):
    """The inputs of a chunk of steps, one to a row. `rows` is None for the full data."""

    factor: Any
    temperature: Any
    words: jax.Array
    rows: jax.Array | None


def step_size(integrator: str, learning_rate: float, decay: float, num_rows: int) -> float:
    """The time step at which the dynamics at T = 0 equal SGD with momentum on U / N."""
    return (learning_rate / num_rows * (1 if integrator == "euler" else 2 / (1 + decay))) ** 0.5


def shaped(phase: Phase, name: str, part: jax.Array) -> jax.Array:
    """A force in the coordinates in which the tensor moves, or a move in the tensor's own."""
    return part @ phase.shapes[name] if phase.shapes and name in phase.shapes else part


def kinetic_temperatures(target: Target, phase: Phase) -> jax.Array:
    """Each tensor's mean of m^2 / M."""
    names = [latent.name for latent in target.program.latents]
    return jnp.stack([jnp.mean(phase.momentum[n] ** 2) / phase.mass[n] for n in names])


def simulate_unwatched(target: Target, phase: Phase, steps: Steps, count: int, *rest: Any) -> Phase:
    """`simulate`, in loops of a fixed length, which a GPU runs without asking the host to go on.

    Steps with a factor of zero, which change nothing, fill the last.
    """
    for first in range(0, count, _FIXED_LENGTH):
        places = first + np.arange(_FIXED_LENGTH)
        some = take(steps, np.minimum(places, count - 1))
        some = some._replace(factor=some.factor * (places < count))
        phase = simulate(target, phase, some, None, *rest)
    return phase


@jit_loop("integrator", "block_size")
def simulate(
    target: Target,
    phase: Phase,
    steps: Steps,
    count: int | None,
    step: float,
    decay: float,
    integrator: str,
    block_size: int | None,
) -> Phase:
    """Take the first `count` of `steps`, or all. The factor scales time, at a fixed friction."""

    def advance(i: jax.Array, moving: tuple[Values, Values]) -> tuple[Values, Values]:
        factor, temperature = steps.factor[i], steps.temperature[i]
        h = factor * step
        batch = on_batch(target, steps.rows, i, steps.words[i])
        score = score_in_blocks(batch, moving[0], block_size)
        position, momentum = {}, {}
        for latent in target.program.latents:
            name = latent.name
            theta, m, mass = (part[name] for part in (*moving, phase.mass))
            kick = h * target.dynamics_temperature * shaped(phase, name, score[name])
            noise = quick_noise(steps.words[i], latent.start, m)
            if integrator == "euler":
                loss = factor * (1 - decay)
                new = (1 - loss) * m + kick + jnp.sqrt(2 * loss * temperature * mass) * noise
                position[name] = theta + h / mass * shaped(phase, name, new)
            else:
                log_keep = factor * jnp.log(decay)
                renewal = jnp.sqrt(-jnp.expm1(2 * log_keep) * temperature * mass)
                new = jnp.exp(log_keep) * (m + kick) + renewal * noise
                position[name] = theta + h / (2 * mass) * shaped(phase, name, m + kick + new)
            momentum[name] = new
        return position, momentum

    end = len(steps.factor) if count is None else count
    position, momentum = jax.lax.fori_loop(0, end, advance, (phase.position, phase.momentum))
    return phase._replace(position=position, momentum=momentum)
