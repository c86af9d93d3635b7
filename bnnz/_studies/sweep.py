"""Test scores against temperature."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from bnnz._backends.base import Backend, as_backend, traits_of
from bnnz._core import records
from bnnz._core.errors import (
    SamplingError,
    SamplingWarning,
    require_choice,
    require_positive,
    require_seed,
    warn,
)
from bnnz._core.temperature import Temperature
from bnnz._results.result import Result
from bnnz._running.directory import Directory
from bnnz._running.job import Job, make_job
from bnnz._running.pool.scheduler import Ended, run_jobs
from bnnz._studies.held_out import require_test
from bnnz._target.target import Target

_PARTS = {"full": ("likelihood", "prior"), "likelihood": ("likelihood",), "prior": ("prior",)}
_FIGURES = (
    "kinetic_temperature",
    "configurational_temperature",
    "fraction_in_interval",
    "r_hat",
    "effective_sample_size",
)


def sweep(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    temperatures: Iterable[float],
    test: tuple[Any, Any],
    tempering: str = "full",
    backends: Iterable[Backend | str] | Mapping[str, Backend | str] = ("sghmc",),
    seeds: Iterable[int] = (0,),
    standardize: bool | None = None,
    directory: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Fit a model at each temperature, with each backend and seed, and score every fit.

    A worker compiles each backend once. Under likelihood tempering a nested sampler runs once per
    seed, at the coldest temperature, and is reweighted to the others. `MAP` is the baseline: it
    runs once per seed, untempered, and its `temperature` is NaN.

    Args:
        model, x, y, standardize, progress: As for `fit`.
        directory, executor: As for `fit_many`.
        temperatures: Positive numbers.
        test: The held-out `(x, y)`.
        tempering: What a temperature applies to: "full", "likelihood" or "prior".
        backends: Names or settings. To compare settings of one backend, pass a dict of them.
        seeds: One run for each.

    Returns:
        One row per fit: `backend`, `tempering`, `temperature` and `seed`; the scores of
        `Result.score`; `log_evidence` and `log_evidence_error`; `kinetic_temperature`,
        `configurational_temperature`, `fraction_in_interval`, `r_hat` and `effective_sample_size`;
        the verdict `ok`, with the failed checks in `warning`; and the `seconds` that the fit took.
        What a backend does not measure is NaN. A run that ends in an error keeps its row, with the
        message and no scores.

    Warns:
        SamplingWarning: Once, if any run failed a check.
    """
    require_choice("tempering", tempering, _PARTS)
    levels = _distinct("temperatures", temperatures, lambda t: require_positive("temperature", t))
    seeds, labelled = _distinct("seeds", seeds, require_seed), _labelled(backends)
    base = make_job(model, x, y, standardize=standardize)
    require_test(test, base)

    jobs, served = {}, {}
    for label, backend in labelled.items():
        for target, covered in _runs(backend, base.target, sorted(map(float, levels)), tempering):
            for seed in map(int, seeds):
                name = (label, target.likelihood_temperature, target.prior_temperature, seed)
                jobs[name], served[name] = Job(target, base.encoding, backend, seed), covered

    # Each result is scored as it comes and then let go, so memory does not grow with the sweep.
    folder, figures, faults = None if directory is None else Directory(directory), {}, []
    for ended in run_jobs(jobs, folder, executor, "Sweep", progress):
        if folder and ended.error is None and ended.result is None:
            ended = ended._replace(result=folder.load(ended.name, jobs[ended.name]))
        figures[ended.name] = list(_measure(ended, served[ended.name], test))
        if ended.error is not None and type(ended.error) is not SamplingError:
            faults.append(ended.error)
    if len(faults) == len(jobs):  # no sampler is to blame, and there is nothing to lose
        raise faults[0]
    rows = [
        {"backend": name[0], "tempering": tempering, "temperature": level, "seed": name[-1], **row}
        for name in jobs
        for level, row in zip(served[name], figures[name], strict=True)
    ]

    table = pd.DataFrame(rows)
    last = ["log_evidence", "log_evidence_error", *_FIGURES, "ok", "warning", "seconds"]
    table = table.reindex(columns=[*table.columns.difference(last, sort=False), *last])
    if not table["ok"].all():
        first = table[~table["ok"]].iloc[0]
        warn(
            f"{(~table['ok']).sum()} of {len(table)} runs failed a check: see the columns 'ok' and "
            f"'warning'. The first is {first['backend']} at {first['temperature']:g}. "
            f"{first['warning']}",
            SamplingWarning,
        )
    return table


def _runs(
    backend: Backend, target: Target, levels: list[float], tempering: str
) -> list[tuple[Target, list[float]]]:
    """A backend's targets, each with the temperatures that it serves, its own first."""
    traits = traits_of(backend)
    if traits.is_point_estimate:
        return [(target, [math.nan])]
    reweighs = tempering == "likelihood" and traits.retempers
    return [
        (target.at(Temperature(**dict.fromkeys(_PARTS[tempering], served[0]))), served)
        for served in ([levels] if reweighs else [[level] for level in levels])
    ]


def _measure(ended: Ended, served: list[float], test: tuple[Any, Any]) -> Iterator[dict[str, Any]]:
    seconds, warning = ended.receipt
    if ended.result is None:
        yield from ({"ok": False, "warning": warning, "seconds": seconds} for _ in served)
        return
    yield {**_describe(ended.result, test), "seconds": seconds}
    for level in served[1:]:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            result = ended.result.retemper(level)
        yield {"seconds": time.perf_counter() - start, **_describe(result, test)}


def _describe(result: Result, test: tuple[Any, Any]) -> dict[str, Any]:
    report = result.diagnose()
    figures = {name: value for name, value in result.diagnostics.items() if name in _FIGURES}
    if result.log_evidence is not None:
        figures |= {
            "log_evidence": result.log_evidence,
            "log_evidence_error": result.log_evidence_error,
        }
    return {**result.score(*test), **figures, "ok": report.ok, "warning": report.failures}


def _distinct(name: str, values: Any, check: Callable[[Any], object]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of values, not {values!r}.")
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    for value in values:
        check(value)
    if not values or len(set(values)) < len(values):
        raise ValueError(f"{name} must hold one or more values, each once, not {values}.")
    return values


def _labelled(backends: Any) -> dict[str, Backend]:
    if isinstance(backends, Mapping) and backends:
        return {label: as_backend(backend) for label, backend in backends.items()}
    chosen = [as_backend(backend) for backend in _distinct("backends", backends, as_backend)]
    labelled = {records.name_of(backend).lower(): backend for backend in chosen}
    if len(labelled) < len(chosen):
        raise ValueError("Two backends are of one kind. Name them in a dict: {'label': backend}.")
    return labelled
