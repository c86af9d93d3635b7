"""From a model and a user's tables to a checked target."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bnnz._backends.base import traits_of
from bnnz._core import tables
from bnnz._core.encoding import Encoding, Numbers
from bnnz._core.errors import require_flag
from bnnz._model.inspection import require_model
from bnnz._networks.base import conventions_of
from bnnz._results.result import Result, parts_of
from bnnz._running.encoded import encoded
from bnnz._target.data_checks import require_indices
from bnnz._target.target import Target


def prepare(
    model: Callable[..., Any], x: Any, y: Any, standardize: bool | None
) -> tuple[Target, Encoding]:
    """Check the data and the model, and encode the one for the other."""
    if standardize is not None:
        require_flag("standardize", standardize)
    require_model(model)
    tables.require_same_order(x, y)
    inputs = tables.as_numbers("x", x)
    tables.require_equal_rows(len(inputs), len(tables.as_array("y", y)))
    conventions = conventions_of(model)
    whiten = conventions.whitens if standardize is None else standardize
    x_encoding = Numbers("x", tables.column_names(x), conventions.row_shape(inputs))
    if conventions.takes_integers:
        x_encoding = dataclasses.replace(x_encoding, keeps_integers=True)
    elif whiten:
        x_encoding = x_encoding.whitening(inputs)
    try:
        target, encoding = encoded(model, inputs, x_encoding, y, whiten)
    except (TypeError, IndexError, ValueError):
        # Integers go in as floats, whose arithmetic cannot overflow, unless they serve as indices.
        if whiten or inputs.dtype.kind == "f":
            raise
        x_encoding = dataclasses.replace(x_encoding, keeps_integers=True)
        target, encoding = encoded(model, inputs, x_encoding, y, whiten)
    if target.program.looks_up:
        require_indices(target)
    return target, encoding


def with_start(target: Target, start: Any, num_chains: int) -> Target:
    """The target with a user's first values, of which those of no latent site are left out."""
    if start is None:
        return target
    if isinstance(start, Result):
        return _with_values(target, _chain_ends(start, num_chains))
    if not isinstance(start, Mapping):
        raise TypeError(
            f"start must be a result, or a dict of values by site, not {type(start).__name__}."
        )
    return _with_values(target, {name: np.asarray(value)[None] for name, value in start.items()})


def _chain_ends(result: Result, count: int) -> dict[str, np.ndarray]:
    """Each chain's last draw, and if those are too few, draws from evenly along the chains."""
    num_chains, draws = traits_of(result.backend).num_chains, result.draws
    length, numbers = len(next(iter(draws.values()))) // num_chains, np.arange(count)
    back = numbers // num_chains * (length // -(-count // num_chains))
    rows = (numbers % num_chains + 1) * length - 1 - back
    return {name: draws[name][rows] for name in parts_of(result).outcome.points}


def _with_values(target: Target, start: dict[str, np.ndarray]) -> Target:
    program, values = target.program, {}
    latents = jax.eval_shape(target.values, np.zeros(target.dimension))
    for name, value in start.items():
        if name in program.deterministic or name in dict(program.statistics):
            continue
        if name not in latents:
            raise ValueError(f"start names {name!r}, but the latent sites are {list(latents)}.")
        values[name] = np.asarray(value, latents[name].dtype)
        if values[name].shape[1:] != latents[name].shape or not np.isfinite(values[name]).all():
            raise ValueError(
                f"start[{name!r}] must be finite and of shape {latents[name].shape}, but has shape "
                f"{values[name].shape[1:]}. Of a result's draws, take one, or pass the result."
            )
    return dataclasses.replace(target, start=jax.device_put(values) or None)
