"""Moves of a hierarchical prior's hyperparameters, apart from the weights that they govern.

Given its weights, a precision is known to a few per cent, and costs no likelihood to move. That
suits weights which the data pin down. Where they do not, the precision travels faster with its
weights in tow, which is a move in non-centred coordinates. So the two are interwoven (Yu and Meng
2011). Each is a short Hamiltonian trajectory with an accept step, and so needs no conjugacy.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from bnnz._backends.kernels.curvature import Curvature
from bnnz._model.coordinates import CENTRED, NON_CENTRED
from bnnz._target.target import Target, Values

NUM_LIKELIHOODS = 3  # the gradients of the likelihood that one update takes
_NUM_CENTRED_STEPS = 3  # about a quarter of an orbit, which gives a nearly independent draw
_ACCEPTANCE, _GAIN, _LONGEST_STEP = 0.75, 0.3, 0.6
_JITTER = 0.3  # of the log step: the non-centred curvature changes with the scale


class Tuning(NamedTuple):
    """For each chain and each of the two moves: a step, and each coordinate's squared gradient."""

    step_size: Any
    mass: Curvature


class Draw(NamedTuple):
    """The random numbers of an update, and its step for each coordinate."""

    step: Any
    momentum: Any
    threshold: Any


class Met(NamedTuple):
    """What the moves found, for their tuning."""

    acceptance: Any
    gradient: Any


def find(target: Target) -> tuple[str, ...]:
    """The sites that reach the likelihood only through the priors of other sites."""
    shapes = {
        latent.name: jax.ShapeDtypeStruct(latent.free_shape, jnp.result_type(float))
        for latent in target.program.latents
    }
    direct = eval_provenance(lambda **pieces: target.centred().value_densities(pieces)[1], **shapes)
    return tuple(name for name in shapes if direct and name not in direct)


def others(target: Target, names: tuple[str, ...]) -> np.ndarray:
    """Which coordinates of a flat position are not theirs."""
    return np.repeat([s.name not in names for s in target.program.latents], target.site_sizes)


def first_tuning(num_chains: int, size: int) -> Tuning:
    """Cautious steps. The first gradients replace the mass."""
    return Tuning(np.full((num_chains, 2), 0.01), Curvature(np.ones((num_chains, 2, size))))


def first_shared_tuning(size: int) -> Tuning:
    """That of `given_weights`, for a whole population."""
    return Tuning(np.array(0.01), Curvature(np.ones(size)))


def steps(tuning: Tuning) -> np.ndarray:
    """Each coordinate's step."""
    return tuning.step_size[..., None] / np.sqrt(tuning.mass.mean + np.finfo(np.float32).tiny)


def retuned(tuning: Tuning, met: Met, weight: float) -> Tuning:
    """The tuning after an update, whose gradient gets this weight in the running mean."""
    step = tuning.step_size * np.exp(max(_GAIN, 10 * weight) * (met.acceptance - _ACCEPTANCE))
    return Tuning(np.minimum(step, _LONGEST_STEP), tuning.mass.adding(met.gradient, weight))


def draw(tuning: Tuning, rng: np.random.Generator) -> Draw:
    """Prepare an update of each chain."""
    step = tuning.step_size * np.exp(_JITTER * rng.standard_normal(tuning.step_size.shape))
    return Draw(
        steps(tuning._replace(step_size=step)),
        rng.standard_normal(tuning.mass.mean.shape),
        rng.standard_exponential(step.shape),
    )


def update(
    target: Target, names: tuple[str, ...], position: jax.Array, drawn: Draw
) -> tuple[jax.Array, Met]:
    """Both moves of one chain of a centred target, in compiled code."""
    first, second = (jax.tree.map(lambda part, i=i: part[i], drawn) for i in range(2))
    pieces, _, centred_met = _centred_move(target, names, target.split(position), first)
    loose = dataclasses.replace(target, centring=NON_CENTRED)
    moved, is_accepted, loose_met = _move(
        loose.log_density,
        names,
        target.recentred(pieces, NON_CENTRED)[0],
        second,
        NUM_LIKELIHOODS - 1,
    )
    moved = loose.recentred(moved, CENTRED)[0]
    end = jnp.where(is_accepted, target.join(moved), target.join(pieces))
    return end, jax.tree.map(lambda *both: jnp.stack(both), centred_met, loose_met)


def given_weights(
    target: Target, names: tuple[str, ...], position: jax.Array, drawn: Draw
) -> tuple[jax.Array, Met]:
    """The first move alone, under any centring. It leaves the likelihood as it is."""
    centred = target.centred()
    start = target.recentred(target.split(position), CENTRED)[0]
    pieces, is_accepted, met = _centred_move(centred, names, start, drawn)
    moved = target.join(centred.recentred(pieces, target.centring)[0])
    return jnp.where(is_accepted, moved, position), met


def _centred_move(
    target: Target, names: tuple[str, ...], start: Values, drawn: Draw
) -> tuple[Values, jax.Array, Met]:
    return _move(
        lambda pieces: target.densities(pieces)[0], names, start, drawn, _NUM_CENTRED_STEPS
    )


def _move(
    log_density: Callable[[Values], jax.Array],
    names: tuple[str, ...],
    pieces: Values,
    drawn: Draw,
    num_steps: int,
) -> tuple[Values, jax.Array, Met]:
    """Leapfrog steps, as one loop that holds one copy of the gradient to compile."""
    start = jnp.concatenate([pieces[name].ravel() for name in names])
    cuts = np.cumsum([pieces[name].size for name in names[:-1]], dtype=int)

    def placed(point: jax.Array) -> Values:
        parts = zip(names, jnp.split(point, cuts), strict=True)
        return pieces | {name: part.reshape(pieces[name].shape) for name, part in parts}

    def step(carry: Any, shares: Any) -> Any:
        (point, momentum), (kick, drift) = carry, shares
        value, gradient = jax.value_and_grad(lambda point: log_density(placed(point)))(point)
        momentum += kick * drawn.step * gradient
        return (point + drift * drawn.step * momentum, momentum), (value, gradient)

    shares = np.ones((2, num_steps + 1), start.dtype)
    shares[0, [0, -1]], shares[1, -1] = 0.5, 0.0
    (end, momentum), (values, gradients) = jax.lax.scan(step, (start, drawn.momentum), (*shares,))
    gain = values[-1] - values[0] - jnp.sum(momentum**2 - drawn.momentum**2) / 2
    gain = jnp.where(jnp.isfinite(gain), gain, -jnp.inf)
    is_accepted = gain > -drawn.threshold
    met = Met(jnp.exp(jnp.minimum(gain, 0.0)), gradients[0])
    return placed(jnp.where(is_accepted, end, start)), is_accepted, met
