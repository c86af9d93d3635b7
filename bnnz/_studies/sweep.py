"""Held-out scores against temperature."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from bnnz._backends.base import Backend, as_backend, traits_of
from bnnz._core import records
from bnnz._core.errors import SamplingWarning, require_choice, require_flag, require_seed, warn
from bnnz._running.job import make_job
from bnnz._studies.folds import Fold, make_folds
from bnnz._studies.held_out import require_test
from bnnz._studies.tempered_fits import (
    FIGURES,
    PARTS,
    VERDICT,
    Series,
    as_levels,
    distinct,
    fit_and_score,
    pooled,
)


def sweep(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    temperatures: Iterable[float],
    test: tuple[Any, Any] | None = None,
    folds: Any = None,
    tempering: str = "full",
    backends: Iterable[Backend | str] | Mapping[str, Backend | str] = ("sghmc",),
    seeds: Iterable[int] = (0,),
    standardize: bool | None = None,
    directory: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool = True,
    allow_nan: bool = False,
    keep_results: bool = False,
) -> pd.DataFrame:
    """Fit a model at each temperature, with each backend and seed, and score every fit.

    Each worker compiles each backend only once. When only the likelihood is tempered, a nested
    sampler runs once per seed, at the lowest temperature, and is reweighted to the others. `MAP`
    serves as a baseline: it runs once per seed without tempering, and its `temperature` is NaN.

    Args:
        model, x, y, standardize, progress, allow_nan: As for `fit`.
        directory, executor: As for `fit_many`.
        temperatures: The temperatures to fit at, which must be positive.
        test: The held-out data `(x, y)` on which each fit is scored.
        folds: Give this instead of `test` to cross-validate. It is the number of folds, or a fold
            label for each row. Each row of the table then pools the fits of all the folds, and has
            no evidence.
        tempering: What a temperature applies to: "full", "likelihood" or "prior".
        backends: The backends, as names or as settings. To compare several settings of one backend,
            pass a dict that maps labels to them.
        seeds: The random seeds. Every fit is repeated with each seed.
        keep_results: Whether to add the column `result`, which holds each fit's `Result`, or a
            tuple of them with `folds`. Otherwise each result is discarded once it is scored, to
            save memory.

    Returns:
        A table with one row per fit. Its columns are `backend`, `tempering`, `temperature` and
        `seed`; the scores of `Result.score`; `log_evidence` and `log_evidence_error`; the
        diagnostics `kinetic_temperature`, `configurational_temperature`, `fraction_in_interval`,
        `r_hat` and `effective_sample_size`; `ok` and `predictions_settled`, with the failed checks
        in `warning`; and the `seconds` that the fit took. A value that a backend does not measure
        is NaN. A run that ends in an error keeps its row, with the error message and no scores.

    Warns:
        SamplingWarning: Once, if any run failed a check.
    """
    require_choice("tempering", tempering, PARTS)
    require_flag("keep_results", keep_results)
    levels, seeds = as_levels(temperatures), distinct("seeds", seeds, require_seed)
    series = [
        Series(
            label,
            backend,
            tuple(map(int, seeds)),
            (math.nan,) if traits_of(backend).is_point_estimate else levels,
        )
        for label, backend in _labelled(backends).items()
    ]
    if (test is None) == (folds is None):
        raise TypeError("Give either test=(x, y), or folds=5 to hold out training rows in turn.")
    base = make_job(model, x, y, standardize=standardize, allow_nan=allow_nan)
    if test is not None:
        require_test(test, base)
    held_out = make_folds(base, x, y, folds) if test is None else [Fold(base, test)]
    cells = fit_and_score(held_out, series, tempering, directory, executor, progress, keep_results)
    rows = [
        {"backend": label, "tempering": tempering, "temperature": level, "seed": seed}
        | (pooled(scored) if test is None else scored[0].row)
        for (label, level, seed), scored in cells.items()
    ]
    table = pd.DataFrame(rows)
    last = ["log_evidence", "log_evidence_error", *FIGURES, *VERDICT]
    table = table.reindex(columns=[*table.columns.difference(last, sort=False), *last])
    if keep_results:
        fits = [tuple(fold.result for fold in scored) for scored in cells.values()]
        table["result"] = pd.Series([own if test is None else own[0] for own in fits], dtype=object)
    if not table["ok"].all():
        first = table[~table["ok"]].iloc[0]
        warn(
            f"{(~table['ok']).sum()} of {len(table)} runs failed a check: see the columns 'ok' "
            f"and 'warning'. The first is {first['backend']} at temperature "
            f"{first['temperature']:g}. {first['warning']}",
            SamplingWarning,
        )
    return table


def _labelled(backends: Any) -> dict[str, Backend]:
    if isinstance(backends, Mapping) and backends:
        return {label: as_backend(backend) for label, backend in backends.items()}
    chosen = [as_backend(backend) for backend in distinct("backends", backends, as_backend)]
    labelled = {records.name_of(backend).lower(): backend for backend in chosen}
    if len(labelled) < len(chosen):
        raise ValueError(
            "Two of the backends are of the same kind, so they need labels. Name them in a dict: "
            "{'label': backend}."
        )
    return labelled
