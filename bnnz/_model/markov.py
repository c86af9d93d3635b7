"""Draw the states of a hidden Markov model, which NumPyro can sum over but not sample.

The method is forward filtering and backward sampling, on the log densities that enumeration has
traced. If a step has several discrete sites, its state is all of them together.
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
        NotImplementedError: Unless the sites are all in one scan and in the same plates, and each
            step depends only on the one before it.
    """
    firsts = [FIRST_STEPS + name for name in names]
    if not all(name in trace for name in (*names, *firsts)):
        raise NotImplementedError
    stacks = (sorted(trace[name]["cond_indep_stack"], key=lambda p: p.dim) for name in names)
    plates, *others = ({plate.name: plate.size for plate in stack} for stack in stacks)
    if any(other != plates for other in others):
        raise NotImplementedError
    supports = [jnp.ravel(trace[name]["value"]) for name in firsts]
    sizes = [len(support) for support in supports]
    first, moves = _log_potentials(trace, names, plates, sizes)
    states = jnp.unravel_index(_sample_path(first, moves, key), sizes)
    return {name: own[state] for name, own, state in zip(names, supports, states, strict=True)}


def _log_potentials(
    trace: dict[str, Any], names: tuple[str, ...], plates: dict[str, int], sizes: list[int]
) -> tuple[jax.Array, jax.Array]:
    """Of the first state, (*plates, state), and of each move, (step, *plates, from, to)."""
    previous = [FIRST_STEPS + name for name in names]
    first, moves, times = jnp.zeros((*plates.values(), *sizes)), [], set()
    for site in (site for site in trace.values() if site["type"] == "sample"):
        axes = site["infer"]["dim_to_name"]
        if not (states := {name.replace(FIRST_STEPS, "") for name in axes.values()} & {*names}):
            continue
        terms = site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
        if time := [name for name in axes.values() if name.startswith(_TIME)]:
            times.update(time)
            moves.append(_aligned(terms, site, [*time, *plates, *previous, *names]))
        elif site["name"].startswith(FIRST_STEPS) and states:
            first += _aligned(terms, site, [*plates, *previous])
        else:
            raise NotImplementedError
    if len(times) != 1:
        raise NotImplementedError
    count, total = math.prod(sizes), sum(moves, start=jnp.zeros(()))
    total = jnp.broadcast_to(total, (len(total), *plates.values(), *sizes, *sizes))
    return first.reshape(*plates.values(), count), total.reshape(-1, *plates.values(), count, count)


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


def _sample_path(first: jax.Array, moves: jax.Array, key: jax.Array) -> jax.Array:
    def forward(filtered: jax.Array, move: jax.Array) -> tuple[jax.Array, jax.Array]:
        joint = filtered[..., None] + move
        return jax.nn.log_softmax(jax.nn.logsumexp(joint, axis=-2)), joint

    def backward(
        later: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        joint, key = step
        logits = jnp.take_along_axis(joint, later[..., None, None], axis=-1)[..., 0]
        return (jax.random.categorical(key, logits),) * 2

    filtered, joints = jax.lax.scan(forward, first, moves)
    keys = jax.random.split(key, len(moves) + 1)
    last = jax.random.categorical(keys[-1], filtered)
    _, earlier = jax.lax.scan(backward, last, (joints, keys[:-1]), reverse=True)
    return jnp.concatenate([earlier, last[None]])
