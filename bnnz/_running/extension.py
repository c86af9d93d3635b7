"""Lengthen a finished run."""

import dataclasses
import math
import os

import numpy as np

from bnnz._backends.base import traits_of, warm_started
from bnnz._backends.chains.checks import joined
from bnnz._core import archive, records
from bnnz._core.errors import require_flag, require_positive
from bnnz._results.result import Result, parts_of, warn_if_failed
from bnnz._running.fit import audit, sample
from bnnz._running.job import Job
from bnnz._running.preparation import with_start
from bnnz._target.padding import padded


def extend(
    result: Result,
    factor: float = 2,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """Make a run's chains longer, and give a new result that holds the old draws too.

    Each chain goes on from its last draw, after a short warm-up that tunes its step again. A loaded
    result serves as well. To drop the old draws, or to change a setting, use `fit(start=result)`.

    Args:
        result: A run of `HMC`, `MCLMC` or `SGHMC`.
        factor: The chains' new length, as a multiple of the present one.
        checkpoint, progress: As for `fit`.

    Warns:
        SamplingWarning: If the whole run fails a check.
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be what bnnz.fit returns, not {type(result).__name__}.")
    require_positive("factor", factor)
    require_flag("progress", progress)
    if factor <= 1:
        raise ValueError(
            f"factor is the new length over the old, so must be above 1, not {factor}."
        )
    parts, backend, traits = parts_of(result), result.backend, traits_of(result.backend)
    if traits.length is None:
        raise ValueError(
            f"{records.name_of(backend)} has no chains to lengthen. Fit again with more effort."
        )
    length, target = getattr(backend, traits.length), parts.live_target()
    more = math.ceil(length * (factor - 1))
    settings = dataclasses.replace(
        warm_started(backend, is_extension=True), **{traits.length: more}
    )
    seed = int(np.random.SeedSequence([result.seed, length]).generate_state(1)[0])
    path = None if checkpoint is None else archive.as_path(checkpoint, "checkpoint").absolute()
    job = Job(with_start(target, result, traits.num_chains), parts.encoding, settings, seed, path)
    backend = dataclasses.replace(backend, **{traits.length: length + more})
    on_padded_rows = padded(target)
    outcome = joined(parts.outcome, sample(job, progress)[0], on_padded_rows, backend)
    outcome = audit(outcome, on_padded_rows, backend, result.seed)
    return warn_if_failed(Result(outcome, target, parts.encoding, backend, result.seed))
