"""Draw the states of a hidden Markov model, which NumPyro can sum over but not sample.

The method is forward filtering and backward sampling, on the log densities that enumeration has
traced. If a step has several discrete sites, its state is all of them together. For sites
before the scan, such as an initial state, a path is drawn for each of their values, and then one is
chosen by its marginal probability.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from bnnz._model.loops import FIRST_STEPS

_TIME = "_time"  # how the name of a scan's axis begins, in the trace


def draw_states(
    trace: dict[str, Any], names: tuple[str, ...], key: jax.Array
) -> dict[str, jax.Array]:
    """Each named site's values, with the steps on the leading axis.

    Raises:
        NotImplementedError: Unless the sites are all in the same plates, and in one scan or before
            it, and each step depends only on the one before it.
    """
    looped = [name for name in names if FIRST_STEPS + name in trace]
    fixed = [name for name in names if name not in looped]
    if not looped or not all(name in trace for name in names):
        raise NotImplementedError
    stacks = (sorted(trace[name]["cond_indep_stack"], key=lambda p: p.dim) for name in names)
    plates, *others = ({plate.name: plate.size for plate in stack} for stack in stacks)
    if any(other != plates for other in others):
        raise NotImplementedError
    supports = {n: jnp.ravel(trace.get(FIRST_STEPS + n, trace[n])["value"]) for n in names}
    sizes, fixed_sizes = ([len(supports[name]) for name in own] for own in (looped, fixed))
    batch = plates | dict(zip(fixed, fixed_sizes, strict=True))
    path_key, choice_key = jax.random.split(key)
    paths, log_masses = _sample_path(*_log_potentials(trace, looped, batch, sizes), path_key)
    choice = jax.random.categorical(choice_key, log_masses.reshape(*plates.values(), -1))
    paths = paths.reshape(len(paths), *plates.values(), -1)
    path = jnp.take_along_axis(paths, choice[None, ..., None], axis=-1)[..., 0]
    states = *jnp.unravel_index(path, sizes), *jnp.unravel_index(choice, fixed_sizes)
    return {n: supports[n][state] for n, state in zip([*looped, *fixed], states, strict=True)}


def _log_potentials(
    trace: dict[str, Any], names: list[str], batch: dict[str, int], sizes: list[int]
) -> tuple[jax.Array, jax.Array]:
    """Of the first state, (*batch, state), and of each move, (step, *batch, from, to)."""
    previous = [FIRST_STEPS + name for name in names]
    first, moves, times = jnp.zeros((*batch.values(), *sizes)), [], set()
    for site in (site for site in trace.values() if site["type"] == "sample"):
        axes = set(site["infer"]["dim_to_name"].values())
        plates = {plate.name for plate in site["cond_indep_stack"]}
        if not (axes - plates) & {*names, *previous, *batch}:
            continue
        terms = site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
        if time := [name for name in axes if name.startswith(_TIME)]:
            times.update(time)
            moves.append(_aligned(terms, site, [*time, *batch, *previous, *names]))
        else:
            first += _aligned(terms, site, [*batch, *previous])
    if len(times) != 1:
        raise NotImplementedError
    count, total = math.prod(sizes), sum(moves, start=jnp.zeros(()))
    total = jnp.broadcast_to(total, (len(total), *batch.values(), *sizes, *sizes))
    return first.reshape(*batch.values(), count), total.reshape(-1, *batch.values(), count, count)


def _aligned(terms: jax.Array, site: dict[str, Any], order: list[str]) -> jax.Array:
    """A site's terms with these named axes, summed over its other plates."""
    own_plates = {plate.name for plate in site["cond_indep_stack"]}
    names = [site["infer"]["dim_to_name"].get(axis) for axis in range(-terms.ndim, 0)]
    if not set(names) <= {None, *order, *own_plates}:
        raise NotImplementedError
    terms = terms.sum(tuple(axis for axis, name in enumerate(names) if name not in order))
    kept = [name for name in names if name in order]
    terms = terms.transpose([kept.index(name) for name in order if name in kept])
    return jnp.expand_dims(terms, [axis for axis, name in enumerate(order) if name not in kept])


def _sample_path(first: jax.Array, moves: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A path for each member of the batch, and the log of the sum over all its paths."""

    def forward(filtered: jax.Array, move: jax.Array) -> tuple[jax.Array, Any]:
        joint = filtered[..., None] + move
        log_mass = jax.nn.logsumexp(joint, axis=(-2, -1))
        shift = jnp.where(jnp.isfinite(log_mass), log_mass, 0.0)[..., None]
        return jax.nn.logsumexp(joint, axis=-2) - shift, (joint, log_mass)

    def backward(
        later: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        joint, key = step
        logits = jnp.take_along_axis(joint, later[..., None, None], axis=-1)[..., 0]
        return (jax.random.categorical(key, logits),) * 2

    filtered, (joints, log_masses) = jax.lax.scan(forward, first, moves)
    keys = jax.random.split(key, len(moves) + 1)
    last = jax.random.categorical(keys[-1], filtered)
    _, earlier = jax.lax.scan(backward, last, (joints, keys[:-1]), reverse=True)
    return jnp.concatenate([earlier, last[None]]), log_masses.sum(axis=0)
