"""From a model and a user's tables to a checked target."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bnnz._backends.base import traits_of
from bnnz._core.errors import require_flag
from bnnz._model.inspection import require_model
from bnnz._networks.base import Conventions, conventions_of
from bnnz._results.result import Result, parts_of
from bnnz._running.encoded import encoded
from bnnz._tables import pairing, reading
from bnnz._tables.encoding import Encoding
from bnnz._tables.reading import Table, Targets
from bnnz._target.data_checks import require_indices, require_missing_observed
from bnnz._target.discrete import require_true_sum
from bnnz._target.padding import padded, require_independent_rows
from bnnz._target.target import Target


def prepare(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    standardize: bool | None,
    allow_nan: bool = False,
    sample_weight: Any = None,
) -> tuple[Target, Encoding]:
    """Check the data and the model, and encode the data for the model."""
    if standardize is not None:
        require_flag("standardize", standardize)
    require_flag("allow_nan", allow_nan)
    require_model(model, x is not None, y is not None)
    pairing.require_same_order(x, y)
    conventions = conventions_of(model)
    if allow_nan and not conventions.takes_bundles:
        raise ValueError(
            "A built-in network cannot take NaN. Leave out allow_nan and fill in the missing "
            "values, or use bnnz.sklearn.AutoBNNRegressor or AutoBNNClassifier."
        )
    inputs, targets = (
        _read_inputs(x, y, conventions, allow_nan),
        _read_targets(y, x, conventions, allow_nan),
    )
    num_targets = len(targets.numbers) if isinstance(targets, Table) else targets.shape[0]
    pairing.require_equal_rows(len(inputs.numbers), num_targets)
    is_standardised = conventions.standardises if standardize is None else standardize
    weights = reading.read_weights(sample_weight, num_targets, x, y)
    target, encoding = encoded(model, inputs, targets, is_standardised, weights)
    if weights is not None:
        require_independent_rows(target)
    if np.isnan(target.y).any() and not (target.program.is_built_in or encoding.imputation):
        require_missing_observed(target)
    if target.program.discrete:
        require_true_sum(target)
    if target.program.looks_up:
        require_indices(padded(target))
    return target, encoding


def _read_inputs(x: Any, y: Any, conventions: Conventions, allow_nan: bool) -> Table:
    if isinstance(x, Table):
        return x
    if conventions.takes_bundles and (x is None or isinstance(x, Mapping)):
        return reading.read_bundle("x", x, y, allow_nan)
    if conventions.codes_categories:
        return reading.read_categories(x)
    return reading.read_numbers(x, allow_nan)


def _read_targets(y: Any, x: Any, conventions: Conventions, allow_nan: bool) -> Table | Targets:
    if conventions.takes_bundles and (y is None or isinstance(y, Mapping)):
        return reading.read_bundle("y", y, x, allow_nan or len(y or ()) > 1)
    return Targets(y, allow_nan)


def with_start(target: Target, start: Any, num_chains: int) -> Target:
    """The target with the user's initial values, except those of sites that are not sampled."""
    if start is None:
        return target
    if isinstance(start, Result):
        return _with_values(target, _chain_ends(start, num_chains))
    if not isinstance(start, Mapping):
        raise TypeError(
            f"start must be a result, or a dict of values by site, not {type(start).__name__}. "
            "For an ensemble, pass one of its results. An automatic estimator has warm_start."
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
        if name in program.deterministic or name in dict(program.statistics + program.discrete):
            continue
        if name not in latents:
            raise ValueError(f"start names {name!r}, but the latent sites are {list(latents)}.")
        values[name] = np.asarray(value, latents[name].dtype)
        if values[name].shape[1:] != latents[name].shape or not np.isfinite(values[name]).all():
            raise ValueError(
                f"start[{name!r}] must be finite and of shape {latents[name].shape}, but has "
                f"shape {values[name].shape[1:]}. To start from a result, take one of its draws, "
                "or pass the result itself."
            )
    return dataclasses.replace(target, start=jax.device_put(values) or None)
