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
    """The temperature that `choose_temperature` selected, with the scores that led to it.

    Attributes:
        temperature: The chosen temperature. `result.temperature` shows whether it applies to the
            likelihood, the prior or both.
        table: The cross-validation scores, with one row for each temperature that was tried.
        result: The fit to all the rows at the chosen temperature.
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
            return "T = 1 is chosen, since no other temperature is clearly better on held-out rows."
        row = self.table[levels == self.temperature].iloc[0]
        is_end = self.temperature in (levels.min(), levels.max())
        return (
            (
                f"T = {self.temperature:g} improves the held-out log density over T = 1 by "
                f"{row['gain']:.3f} ± {row['gain_error']:.3f} nats per row."
            )
            + " It is at an end of the range that was tried, so consider extending the range."
            * is_end
        )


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
    """Choose a temperature by cross-validation on the training data, and fit the model at it.

    A temperature qualifies if its held-out log density exceeds that of T = 1 by more than two
    standard errors. The best one that qualifies is chosen, or T = 1 if none does. This takes one
    fit for each temperature and fold, and a final fit to all the rows. No test set is needed.

    Args:
        model, x, y, backend, seed, standardize, progress, allow_nan: As for `fit`.
        directory, executor: As for `fit_many`.
        temperatures: The temperatures to try in addition to 1. The default is 0.01, 0.03, 0.1, 0.3
            and 3. The value 3 is left out if the prior cannot be tempered that far.
        tempering: What a temperature applies to: "full", "likelihood" or "prior".
        folds: The number of folds, which are random and stratified by class. For grouped rows or a
            time series, give a fold label for each row instead.

    Returns:
        An object with `temperature`, `result` and `table`. `plot.sweep` can draw the table. Its
        columns are `temperature`; `log_density`, the mean held-out log density per row; `gain`, the
        improvement over T = 1; `gain_error`, the standard error of that gain; and the other columns
        that `sweep` returns.

    Raises:
        SamplingError: If a fit at T = 1, or the final fit, gave no result.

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
    """The mean of the rows' differences, which are given by fold, and its standard error.

    The rows of a fold are correlated, because they share one fit or one group. The error is
    therefore never less than the one that the scatter of whole folds gives.
    """
    with np.errstate(invalid="ignore"):
        rows = np.concatenate(folds)
        sums = np.array([np.sum(fold - rows.mean()) for fold in folds])
        by_fold = np.sqrt(len(folds) * np.var(sums, ddof=1)) / len(rows)
        return float(rows.mean()), float(max(rows.std(ddof=1) / len(rows) ** 0.5, by_fold))


def _usual_levels(job: Job, tempering: str) -> tuple[float, ...]:
    # A Cauchy prior, for one, is improper at this temperature.
    with contextlib.suppress(ValueError):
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
            f"A fold's fit failed a check at T = {levels}, so those scores describe this "
            "backend's draws, and perhaps not the posterior. The first warning was: "
            f"{failed['warning'].iloc[0]}"
        )
    if findings:
        warn("\n".join(findings), SamplingWarning)
