"""Moves of a hierarchical prior's hyperparameters, apart from the weights that they govern.

Given its weights, a precision is known to a few per cent, and moving it leaves the likelihood as
it is. That suits weights which the data pin down. Where they do not, the precision travels faster
if its weights are rescaled with it, which is a move in non-centred coordinates. So chains make both
moves in turn (Yu and Meng 2011). Each is a short trajectory with an accept step, and so needs no
conjugacy.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from bnnz._kernels import dynamics
from bnnz._kernels.population import Points
from bnnz._model.coordinates import CENTRED
from bnnz._target.target import Target, Values

# Three steps make about a quarter of an orbit, which gives a nearly independent draw. Non-centred
# hyperparameters are correlated, as a horseshoe's scales are, and so have farther to go.
NUM_CENTRED_STEPS, NUM_NON_CENTRED_STEPS = 3, 6


class Feedback(NamedTuple):
    """What a move tells its tuning: the chance of acceptance, and a typical gradient."""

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


def mask(target: Target, names: tuple[str, ...]) -> np.ndarray:
    """Which coordinates of a flat position belong to these sites."""
    return np.repeat([site.name in names for site in target.program.latents], target.site_sizes)


def given_weights(
    target: Target,
    names: tuple[str, ...],
    position: jax.Array,
    velocity: jax.Array,
    step_sizes: jax.Array,
    threshold: jax.Array,
) -> tuple[jax.Array, Feedback]:
    """The centred move of each row of `position`, in compiled code. It needs only the prior."""
    centred = target.centred()
    pieces = jax.vmap(lambda row: target.recentred(target.split(row), CENTRED)[0])(position)
    cuts = np.cumsum([pieces[name][0].size for name in names[:-1]], dtype=int)

    def placed(point: jax.Array, pieces: Values) -> Values:
        parts = zip(names, jnp.split(point, cuts), strict=True)
        return pieces | {name: part.reshape(pieces[name].shape) for name, part in parts}

    def log_prior(point: jax.Array, pieces: Values) -> jax.Array:
        return centred.densities(placed(point, pieces))[0]

    def differentiate(points: jax.Array) -> tuple[Points, jax.Array]:
        values, gradient = jax.vmap(jax.value_and_grad(log_prior))(points, pieces)
        return Points(points, values, jnp.zeros_like(values)), gradient

    def whole(point: jax.Array, pieces: Values) -> jax.Array:
        return target.join(centred.recentred(placed(point, pieces), target.centring)[0])

    start = jnp.concatenate([pieces[name].reshape(len(position), -1) for name in names], axis=1)
    rule = dynamics.leapfrog(velocity, step_sizes, NUM_CENTRED_STEPS)
    path = dynamics.follow(differentiate, rule, start, NUM_CENTRED_STEPS)
    error, end = dynamics.energy_error(path), jax.vmap(whole)(path.end.position, pieces)
    feedback = Feedback(jnp.exp(-jnp.maximum(error, 0.0)), path.first_gradient)
    return jnp.where((error < threshold)[:, None], end, position), feedback
