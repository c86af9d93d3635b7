"""Test scores against temperature."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from bnnz._backends import as_backend
from bnnz._backends.base import Backend, Sampler
from bnnz._backends.map import MAP
from bnnz._backends.nested import Nested
from bnnz._backends.polychord import PolyChord
from bnnz._core import tables
from bnnz._core.encoding import Encoding
from bnnz._core.errors import (
    SamplingError,
    SamplingWarning,
    require_choice,
    require_flag,
    require_positive,
    require_seed,
)
from bnnz._core.temperature import Temperature
from bnnz._results.mixture import require_response
from bnnz._results.result import Result
from bnnz._running.driver import progress_bar
from bnnz._running.fit import run
from bnnz._running.preparation import prepare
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
    progress: bool = True,
) -> pd.DataFrame:
    """Fit a model at each temperature, with each backend and seed, and score every fit.

    Each backend compiles once. Under likelihood tempering a nested sampler runs once per seed, at
    the coldest temperature, and is reweighted to the others. `MAP` is the baseline: it runs once
    per seed, untempered, and its `temperature` is NaN.

    Args:
        model, x, y, standardize, progress: As for `fit`.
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
        What a backend does not measure is NaN. A run that raises `SamplingError` keeps its row,
        with the message and no scores.

    Warns:
        SamplingWarning: Once, if any run failed a check.
    """
    require_choice("tempering", tempering, _PARTS)
    require_flag("progress", progress)
    levels = _distinct("temperatures", temperatures, lambda t: require_positive("temperature", t))
    seeds, labelled = _distinct("seeds", seeds, require_seed), _labelled(backends)
    target, encoding = prepare(model, x, y, standardize)
    _check_test(test, target, encoding)

    # Every sampler is prepared first, so that a refusal cannot come after hours of other runs.
    jobs = [
        (label, sampler, served)
        for label, backend in labelled.items()
        for sampler, served in _runs(backend, target, sorted(map(float, levels)), tempering)
    ]
    rows = []
    with progress_bar("Sweep", progress) as bar:
        for label, sampler, served in jobs:
            for seed in seeds:
                for level, figures in _measure(sampler, encoding, seed, served, test):
                    keys = {
                        "backend": label,
                        "tempering": tempering,
                        "temperature": level,
                        "seed": seed,
                    }
                    rows.append(keys | figures)
                bar.update(min(1 / (len(jobs) * len(seeds)), 1 - bar.n))

    table = pd.DataFrame(rows)
    last = ["log_evidence", "log_evidence_error", *_FIGURES, "ok", "warning", "seconds"]
    table = table.reindex(columns=[*table.columns.difference(last, sort=False), *last])
    if not table["ok"].all():
        first = table[~table["ok"]].iloc[0]
        warnings.warn(
            f"{(~table['ok']).sum()} of {len(table)} runs failed a check: see the columns 'ok' and "
            f"'warning'. The first is {first['backend']} at {first['temperature']:g}. "
            f"{first['warning']}",
            SamplingWarning,
            stacklevel=2,
        )
    return table


def _runs(
    backend: Backend, target: Target, levels: list[float], tempering: str
) -> list[tuple[Sampler, list[float]]]:
    """A backend's samplers, each with the temperatures that it serves, its own first."""
    if isinstance(backend, MAP):
        return [(backend._prepare(target), [math.nan])]
    reweighs = tempering == "likelihood" and isinstance(backend, Nested | PolyChord)
    return [
        (
            backend._prepare(target.at(Temperature(**dict.fromkeys(_PARTS[tempering], served[0])))),
            served,
        )
        for served in ([levels] if reweighs else [[level] for level in levels])
    ]


def _measure(
    sampler: Sampler, encoding: Encoding, seed: int, served: list[float], test: tuple[Any, Any]
) -> Iterator[tuple[float, dict[str, Any]]]:
    start = time.perf_counter()
    try:
        first = run(sampler, encoding, seed, progress=False)
    except SamplingError as error:
        failure = {"ok": False, "warning": str(error), "seconds": time.perf_counter() - start}
        yield from ((level, failure) for level in served)
        return
    for index, level in enumerate(served):
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            result = first.retemper(level) if index else first
        seconds = time.perf_counter() - start
        yield level, {**_describe(result, test), "seconds": seconds}
        start = time.perf_counter()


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
    labelled = {type(backend).__name__.lower(): backend for backend in chosen}
    if len(labelled) < len(chosen):
        raise ValueError("Two backends are of one kind. Name them in a dict: {'label': backend}.")
    return labelled


def _check_test(test: Any, target: Target, encoding: Encoding) -> None:
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise TypeError("test must be the pair (x, y) of held-out data.")
    require_response(target.program)
    tables.require_same_order(*test)
    tables.require_equal_rows(len(encoding.x.encode(test[0])), len(encoding.y.encode(test[1])))
