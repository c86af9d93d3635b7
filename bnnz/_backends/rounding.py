"""Compare the densities that a run used with those of float64."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bnnz._backends.base import Outcome
from bnnz._compile.blocks import take
from bnnz._compile.cache import jit_once
from bnnz._diagnostics import evidence
from bnnz._diagnostics.report import Check
from bnnz._model import vague
from bnnz._model.execution import execute
from bnnz._model.prior import Prior
from bnnz._target.target import Target, Values

_NUM_POINTS = 32  # usually enough to include a region that holds a tenth of the posterior


def check(outcome: Outcome, target: Target, rng: np.random.Generator) -> list[Check]:
    """Return the check `precision`, unless the run has already failed its own version of it."""
    if any(check.name == "precision" and not check.ok for check in outcome.checks):
        return []
    rows = outcome.some_rows(_NUM_POINTS, rng)
    exact = _in_float64(_log_likelihood, target, [take(outcome.points, row) for row in rows])
    if exact is None:
        return []
    errors = outcome.log_likelihood[rows] - exact
    return [evidence.check_rounding(errors, outcome.log_evidence_error)]


def prior_shift(target: Target, positions: np.ndarray) -> float:
    """The mean rounding error of the log prior, as from the normaliser of a narrow Gamma.

    A constant error does not affect sampling, but it does affect an integral of the density.
    """
    points = list(positions[:_NUM_POINTS].astype(np.float32))
    exact = _in_float64(_log_prior, target, points)
    return 0.0 if exact is None else float(np.mean([_log_prior(target, p) for p in points] - exact))


def _in_float64(
    function: Callable[..., Any], target: Target, points: list[Any]
) -> np.ndarray | None:
    """Evaluate in float64. Return None if that is already in use, or would change the model."""
    if target.program.x64 or target.program.has_random_constants:
        return None
    try:
        with jax.enable_x64(True):
            return np.array([function(target, point) for point in points])
    except (TypeError, ValueError, jax.errors.JaxRuntimeError):  # float32 is written into the model
        return None


def _widened(tree: Any) -> Any:
    """Cast every array to the working precision."""
    return jax.tree.map(lambda a: a.astype({"f": float, "i": int}.get(a.dtype.kind, a.dtype)), tree)


@jit_once()
def _log_likelihood(target: Target, point: Values) -> jax.Array:
    target, point = _widened((target, point))

    def choose(prior: Prior) -> jax.Array:
        value = point[prior.name]
        return vague.past_its_stop(prior.base, value) if vague.is_known(prior.base) else value

    return target.log_likelihood_of(execute(target.program.model, target.x, target.y, choose))


@jit_once()
def _log_prior(target: Target, position: jax.Array) -> jax.Array:
    target, position = _widened((target, position))
    return target.densities(position)[0]
