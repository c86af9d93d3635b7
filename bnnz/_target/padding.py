"""Pad a table's rows to one of a few sizes, so that tables of similar size share compiled code.

The added rows are copies of real ones, so the model meets no value that it would not otherwise, and
a mask keeps them out of the likelihood. That is exact only if the model's rows are independent.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.cache import MOST_PROGRAMS, jit_once
from bnnz._model.execution import from_values, likelihood_sites, log_density_of
from bnnz._model.inspection import inspect_model
from bnnz._model.program import Program
from bnnz._target.rows import SIZE_ERRORS, predicted_terms
from bnnz._target.target import Padding, Target

_VECTOR = 16  # rows that a processor's widest register holds, so that padding to it costs little
_FINE_UP_TO = 128  # rows, beyond which the sizes are at least two registers apart
_SIZES_PER_DOUBLING = 16  # for a large table, where a run's time matters more than compilation
_NUM_PROBED = 3  # few, so that any dependence on the number of rows shows, and odd, unlike any size
_NUM_POINTS = 8  # at any one, a unit that mixes the rows may be dead
_TOLERANCE = 1e-5  # for a log density that is summed in another order


def padded_size(count: int) -> int:
    """The number of rows to run on. A handful is left as it is, since padding would multiply it."""
    step = max(
        _VECTOR * (1 + (count > _FINE_UP_TO)), 2 ** count.bit_length() // 2 // _SIZES_PER_DOUBLING
    )
    return count if 2 * count < _VECTOR else -(-count // step) * step


def padded_rows(rows: Any) -> np.ndarray:
    """The rows, and then as many of them again as fill their padded size, or one register."""
    return np.asarray(rows)[np.arange(max(padded_size(len(rows)), _VECTOR)) % len(rows)]


def padded(target: Target) -> Target:
    """A target with the same densities on padded rows, or this one if its model forbids that."""
    program, count = target.program, len(target.x)
    size = padded_size(count)
    if size < _VECTOR or target.padding or program.is_heavy(size):
        return target
    if not program.is_pure or program.calls_back or program.discrete:
        return target
    x, y, is_real = jax.device_put(
        (*map(padded_rows, (target.x, target.y)), np.arange(size) < count)
    )
    weights = target.row_weights
    weights = None if weights is None else jax.device_put(np.pad(weights, (0, size - count)))
    try:
        larger = _on_more_rows(program, size)
        found = dataclasses.replace(
            target, program=larger, x=x, y=y, padding=Padding(is_real, count), row_weights=weights
        )
        is_exact = larger.latents == program.latents and _has_independent_rows(found)
    except SIZE_ERRORS:  # the model has the number of its rows written into it
        return target
    return found if is_exact else target


def require_independent_rows(target: Target) -> None:
    """Raise ValueError unless each row has a likelihood of its own, which a weight can scale."""
    with contextlib.suppress(*SIZE_ERRORS):
        if _has_independent_rows(target):
            return
    raise ValueError(
        "sample_weight needs a model whose rows are independent given its latents, and that takes "
        "any number of rows. Put the weights in x, and use numpyro.handlers.scale in the model."
    )


@functools.lru_cache(MOST_PROGRAMS)
def _on_more_rows(program: Program, size: int) -> Program:
    with jax.enable_x64(program.x64):
        data = (jax.ShapeDtypeStruct((size, *part.shape[1:]), part.dtype) for part in program.data)
        return inspect_model(program.model, *data)


def _has_independent_rows(target: Target) -> bool:
    """Whether a few rows, alone and in another order, keep their densities, and the prior its own.

    A lag, a mean over the rows, or a use of their number or places would change those.
    """
    if target.program.is_built_in:
        return True
    positions = np.random.default_rng(0).normal(0, 0.5, (_NUM_POINTS, target.dimension))
    rows = np.linspace(target.num_rows - 1, 0, _NUM_PROBED).astype(int)
    found = np.array([_probe(target, position, rows) for position in positions])
    among_all, alone = found[:, 0], found[:, 1]
    return bool(np.isfinite(found).all()) and np.allclose(among_all, alone, _TOLERANCE, _TOLERANCE)


@jit_once()
def _probe(target: Target, position: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    program = target.program

    def densities(own: Target, chosen: Any) -> jax.Array:
        sites = likelihood_sites(own.sites(position), program.prior_factors)
        terms = [log_density_of(site) for site in sites.values()]
        if program.predicting.works:
            terms.append(predicted_terms(own, from_values(own.values(position))))
        if any(part.shape[:1] != own.x.shape[:1] for part in terms):
            raise ValueError("A site does not have one density for each row.")
        return jnp.concatenate(
            [own.densities(position)[0][None], *(t[chosen].ravel() for t in terms)]
        )

    return densities(target, rows), densities(target.on_rows(rows), slice(None))
