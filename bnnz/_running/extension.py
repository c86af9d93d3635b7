"""Lengthen a finished run."""

import dataclasses
import math
import os
from pathlib import Path
from typing import TypeVar

import numpy as np

from bnnz._backends.base import traits_of, warm_started
from bnnz._backends.chains import excursions
from bnnz._backends.chains.checks import joined
from bnnz._core import archive, records
from bnnz._core.errors import SamplingWarning, require_flag, require_positive, warn
from bnnz._results.ensemble import Ensemble, with_members
from bnnz._results.result import Result, parts_of, warn_if_failed
from bnnz._running.fit import audit, sample
from bnnz._running.job import Job
from bnnz._running.preparation import with_start
from bnnz._target.padding import padded

Fit = TypeVar("Fit", Result, Ensemble)


def extend(
    result: Fit,
    factor: float = 2,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Fit:
    """Lengthen a run's chains, and return a new result with both the old and the new draws.

    Each chain continues from its last draw, after a short warm-up that retunes its step size. This
    also works for a loaded result. To discard the old draws, or to change a setting, use
    `fit(start=result)`.

    Args:
        result: A run of `HMC`, `MCLMC` or `SGHMC`, or an ensemble of such runs. An ensemble keeps
            its weights.
        factor: The chains' new length, as a multiple of their current length.
        checkpoint, progress: As for `fit`. Each member of an ensemble appends its number to the
            checkpoint's file name.

    Warns:
        SamplingWarning: If the whole run fails a check.
    """
    if not isinstance(result, Result | Ensemble):
        raise TypeError(
            f"result must be what bnnz.fit returns, or an Ensemble, not {type(result).__name__}."
        )
    require_positive("factor", factor)
    require_flag("progress", progress)
    if factor <= 1:
        raise ValueError(
            "factor is the ratio of the new length to the old, so it must be above 1, not "
            f"{factor}."
        )
    path = None if checkpoint is None else archive.as_path(checkpoint, "checkpoint").absolute()
    if isinstance(result, Result):
        _require_chains(result)
        return warn_if_failed(_extended(result, factor, path, progress))
    for member in result.results.values():
        _require_chains(member)
    longer = {
        name: _extended(member, factor, path and path.with_name(f"{path.name}.{n}"), progress)
        for n, (name, member) in enumerate(result.results.items())
    }
    ensemble = with_members(result, longer)
    if failures := ensemble.diagnose().failures:
        warn(failures, SamplingWarning)
    return ensemble


def _require_chains(result: Result) -> None:
    if traits_of(result.backend).length is None:
        raise ValueError(
            f"{records.name_of(result.backend)} has no chains to lengthen. Fit again, with a "
            "target_error for Nested or SMC, or with more num_steps for MAP."
        )
    parts_of(result).require_data("extend")
    parts_of(result).require_every_draw("extend")


def _extended(result: Result, factor: float, path: Path | None, progress: bool) -> Result:
    parts, backend, traits = parts_of(result), result.backend, traits_of(result.backend)
    assert traits.length is not None
    length, target = getattr(backend, traits.length), parts.live_target()
    more = math.ceil(length * (factor - 1))
    settings = dataclasses.replace(
        warm_started(backend, is_extension=True), **{traits.length: more}
    )
    seed = int(np.random.SeedSequence([result.seed, length]).generate_state(1)[0])
    job = Job(with_start(target, result, traits.num_chains), parts.encoding, settings, seed, path)
    backend = dataclasses.replace(backend, **{traits.length: length + more})
    on_padded_rows = padded(target)
    fresh = sample(job, progress)[0]
    if excursions.REPLACED in parts.outcome.diagnostics:
        fresh = excursions.without_excursions(fresh, traits.num_chains)
    outcome = joined(parts.outcome, fresh, on_padded_rows, backend)
    outcome = audit(outcome, on_padded_rows, backend, result.seed)
    return Result(outcome, target, parts.encoding, backend, result.seed)
