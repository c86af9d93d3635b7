"""Compare the log-likelihoods that a run used with those of float64."""

import jax
import numpy as np

from bnnz._backends.base import Outcome
from bnnz._compile.blocks import take
from bnnz._compile.cache import jit_once
from bnnz._diagnostics import evidence
from bnnz._diagnostics.report import Check
from bnnz._model.execution import execute, from_values, log_likelihood
from bnnz._target.target import Target, Values

_NUM_POINTS = 16


def check(outcome: Outcome, target: Target, rng: np.random.Generator) -> list[Check]:
    """`precision`, where the run's own check of it has not already failed."""
    if target.program.x64 or any(c.name == "precision" and not c.ok for c in outcome.checks):
        return []
    rows = outcome.some_rows(_NUM_POINTS, rng)
    try:
        with jax.enable_x64(True):
            exact = np.array([_log_likelihood(target, take(outcome.points, row)) for row in rows])
    except (TypeError, ValueError, jax.errors.JaxRuntimeError):  # float32 is written into the model
        return []
    errors = outcome.log_likelihood[rows] - exact / target.likelihood_temperature
    return [evidence.check_rounding(errors, outcome.log_evidence_error)]


@jit_once()
def _log_likelihood(target: Target, point: Values) -> jax.Array:
    def widened(array: jax.Array) -> jax.Array:
        return array.astype({"f": float, "i": int}.get(array.dtype.kind, array.dtype))

    x, y, point = jax.tree.map(widened, (target.x, target.y, point))
    return log_likelihood(execute(target.program.model, x, y, from_values(point)))
