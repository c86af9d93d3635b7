"""Choose a temperature from the training rows alone."""

import contextlib
import html
import os
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from bnnz._backends.base import Backend
from bnnz._core import records
from bnnz._core.errors import SamplingError, SamplingWarning, require_choice, warn
from bnnz._diagnostics.report import without_math
from bnnz._results.result import Result
from bnnz._running.job import Job, make_job
from bnnz._running.many import run_many
from bnnz._studies.folds import make_folds
from bnnz._studies.tempered_fits import (
    PARTS,
    Scored,
    Series,
    as_levels,
    fit_and_score,
    job_name,
    pooled,
    tempered,
)

_COLD, _WARM = (0.01, 0.03, 0.1, 0.3, 1.0), 3.0
_CLEAR = 2.0  # standard errors of a gain


class TemperatureChoice:
    """A temperature, and the grounds for it. Made by `choose_temperature`.

    Attributes:
        temperature: The chosen number. `result.temperature` shows what it applies to.
        table: One row for each temperature that was tried.
        result: The fit at the choice, on all the rows.
    """

    def __init__(self, temperature: float, table: pd.DataFrame, result: Result) -> None:
        self.temperature, self.table, self.result = temperature, table, result

    def __repr__(self) -> str:
        return f"{self._brief().to_string(index=False)}\n{textwrap.fill(self._verdict(), 100)}"

    def _repr_html_(self) -> str:
        verdict = html.escape(self._verdict())
        return without_math(f"{self._brief().to_html(index=False)}<p>{verdict}</p>")

    def _brief(self) -> pd.DataFrame:
        figures = dict.fromkeys(["log_density", "gain", "gain_error"], 3)
        return self.table[["temperature", *figures, "ok"]].round(figures)

    def _verdict(self) -> str:
        levels = self.table["temperature"]
        if self.temperature == 1:
            return "T = 1 stands: no other temperature is clearly better on held-out rows."
        row = self.table[levels == self.temperature].iloc[0]
        is_end = self.temperature in (levels.min(), levels.max())
        return (
            f"T = {self.temperature:g} gains {row['gain']:.3f} ± {row['gain_error']:.3f} nats a "
            "held-out row over T = 1."
        ) + " It is the last that was tried, and one beyond it may gain more." * is_end


def choose_temperature(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    temperatures: Iterable[float] | None = None,
    tempering: str = "full",
    backend: Backend | str = "mclmc",
    folds: Any = 5,
    seed: int = 0,
    standardize: bool | None = None,
    directory: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool = True,
    allow_nan: bool = False,
) -> TemperatureChoice:
    """Choose a temperature by cross-validation, with no test set, and fit at it.

    The choice is the best of those whose held-out log density beats that of T = 1 by two standard
    errors. If none does, it is 1. That takes a fit for each temperature and fold, and one more.

    Args:
        model, x, y, backend, seed, standardize, progress, allow_nan: As for `fit`.
        directory, executor: As for `fit_many`.
        temperatures: Those to try beside 1. By default 0.01, 0.03, 0.1 and 0.3, and 3 unless the
            prior has no such temperature.
        tempering: What a temperature applies to: "full", "likelihood" or "prior".
        folds: The number of folds, which are random and share each class evenly. For rows that
            come in groups or in time, give each row's fold instead.

    Returns:
        An object with `temperature`, `result` and `table`, which `plot.sweep` draws. The table has
        `temperature`; the held-out `log_density` of a row; its `gain` over T = 1, and `gain_error`;
        and the other columns of a `sweep`.

    Raises:
        SamplingError: If a fit at T = 1 gave no result, or the last fit gave none.

    Warns:
        SamplingWarning: Once, if any fit failed a check.
    """
    require_choice("tempering", tempering, PARTS)
    job = make_job(
        model, x, y, backend=backend, seed=seed, standardize=standardize, allow_nan=allow_nan
    )
    levels = _usual_levels(job, tempering) if temperatures is None else as_levels(temperatures)
    label = records.name_of(job.backend).lower()
    series = Series(label, job.backend, (job.seed,), tuple(sorted({*levels, 1.0})))
    held_out = make_folds(job, x, y, folds)
    cells = fit_and_score(held_out, [series], tempering, directory, executor, progress)
    table = _tabulate({level: scored for (_, level, _), scored in cells.items()})
    table = table.assign(backend=label, tempering=tempering, seed=job.seed)
    clear = table[table["gain"] > _CLEAR * table["gain_error"]]
    level = float(clear["temperature"][clear["gain"].idxmax()]) if len(clear) else 1.0

    final = tempered(job, tempering, level)
    name = job_name(label, final)
    results = run_many({name: final}, directory, executor, "Fit", progress)
    for error in results.failures.values():
        raise SamplingError(
            f"The choice is T = {level:g}, but the fit on all the rows gave no result: {error}"
        ) from error
    _warn_of_failures(table, results[name])
    return TemperatureChoice(level, table, results[name])


def gain_and_error(folds: list[np.ndarray]) -> tuple[float, float]:
    """The mean of each fold's differences, row by row, and its standard error.

    A fold's rows share one fit's luck, or one group's. So the error is never less than that from
    the scatter of whole folds.
    """
    with np.errstate(invalid="ignore"):
        rows = np.concatenate(folds)
        sums = np.array([np.sum(fold - rows.mean()) for fold in folds])
        by_fold = np.sqrt(len(folds) * np.var(sums, ddof=1)) / len(rows)
        return float(rows.mean()), float(max(rows.std(ddof=1) / len(rows) ** 0.5, by_fold))


def _usual_levels(job: Job, tempering: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):  # as from a Cauchy prior, which cannot be heated so far
        tempered(job, tempering, _WARM)
        return (*_COLD, _WARM)
    return _COLD


def _tabulate(cells: dict[float, list[Scored]]) -> pd.DataFrame:
    for fold in cells[1.0]:
        if fold.log_densities is None:
            raise SamplingError(f"A fit at T = 1 gave no result. {fold.row['warning']}")
    rows = []
    for level, folds in cells.items():
        row = {"temperature": level, **dict.fromkeys(["log_density", "gain", "gain_error"], np.nan)}
        if "log_density" in (figures := pooled(folds)):
            pairs = zip(folds, cells[1.0], strict=True)
            with np.errstate(invalid="ignore"):
                gains = [own.log_densities - base.log_densities for own, base in pairs]
            row["gain"], row["gain_error"] = gain_and_error(gains)
        rows.append(row | figures)
    fullest = max(rows, key=len)
    return pd.DataFrame(rows, columns=list(fullest))


def _warn_of_failures(table: pd.DataFrame, result: Result) -> None:
    findings = []
    if failures := result.diagnose().failures:
        findings.append(f"In the fit at the chosen temperature: {failures}")
    if len(failed := table[~table["ok"]]):
        levels = ", ".join(f"{level:g}" for level in failed["temperature"])
        findings.append(
            f"A fold's fit failed a check at T = {levels}, so those scores are of this backend's "
            f"runs, and perhaps not of the posterior. The first: {failed['warning'].iloc[0]}"
        )
    if findings:
        warn("\n".join(findings), SamplingWarning)
