"""Fit at several temperatures, and score each fit on its held-out rows as it comes."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bnnz._backends.base import Backend, traits_of
from bnnz._core.errors import SamplingError, SamplingWarning, require_positive
from bnnz._core.temperature import Temperature
from bnnz._results import scores
from bnnz._results.result import Result
from bnnz._running.directory import Directory
from bnnz._running.job import Job
from bnnz._running.pool.scheduler import Ended, run_jobs
from bnnz._studies.folds import Fold
from bnnz._tables import frames

PARTS = {"full": ("likelihood", "prior"), "likelihood": ("likelihood",), "prior": ("prior",)}
# The diagnostics of a fit, and the function that pools each of them over folds.
FIGURES: dict[str, Callable[[Any], Any]] = {
    "kinetic_temperature": np.mean,
    "configurational_temperature": np.mean,
    "fraction_in_interval": np.mean,
    "r_hat": np.max,
    "effective_sample_size": np.min,
}
VERDICT = ("ok", "predictions_settled", "warning", "seconds")


class Series(NamedTuple):
    """One backend's fits. A temperature of NaN stands for an untempered baseline."""

    label: Any
    backend: Backend
    seeds: tuple[int, ...]
    levels: tuple[float, ...]


class Scored(NamedTuple):
    """A fit's row of a table, and the log density of each held-out row, unless it failed."""

    row: dict[str, Any]
    log_densities: Any = None
    overconfidence: Any = None
    result: Result | None = None


def tempered(job: Job, tempering: str, level: float) -> Job:
    """The job at a temperature."""
    parts = dict.fromkeys(PARTS[tempering], 1.0 if np.isnan(level) else level)
    return job._replace(target=job.target.at(Temperature(**parts)))


def job_name(label: Any, job: Job) -> tuple[Any, ...]:
    """The name of a fit to all the rows. `sweep` and `choose_temperature` both use it."""
    return label, job.target.likelihood_temperature, job.target.prior_temperature, job.seed


def fit_and_score(
    folds: list[Fold],
    series: Iterable[Series],
    tempering: str,
    directory: Any,
    executor: Any,
    progress: bool,
    keep_results: bool = False,
) -> dict[tuple[Any, float, int], list[Scored]]:
    """Return each fold's scores and diagnostics, by label, temperature and seed."""
    jobs, plans = {}, {}
    for label, backend, seeds, levels in series:
        reweighs = tempering == "likelihood" and traits_of(backend).retempers
        for served in [levels] if reweighs else [(level,) for level in levels]:
            for seed, (base, test, key) in itertools.product(seeds, folds):
                job = tempered(base, tempering, served[0])._replace(backend=backend, seed=seed)
                name = (*job_name(label, job), *key)
                jobs[name], plans[name] = job, (served, test)

    # Each result is let go once it is scored, so memory does not grow with the fits.
    folder, found, faults = None if directory is None else Directory(directory), {}, []
    for ended in run_jobs(jobs, folder, executor, "Sweep", progress):
        if folder and ended.error is None and ended.result is None:
            ended = ended._replace(result=folder.load(ended.name, jobs[ended.name]))
        found[ended.name] = [
            scored if keep_results else scored._replace(result=None)
            for scored in _measure(ended, *plans[ended.name])
        ]
        if ended.error is not None and type(ended.error) is not SamplingError:
            faults.append(ended.error)
    if len(faults) == len(jobs):  # every job raised a non-sampling error, so no result is lost
        raise faults[0]
    cells: dict[tuple[Any, float, int], list[Scored]] = {}
    for name, job in jobs.items():
        for level, scored in zip(plans[name][0], found[name], strict=True):
            cells.setdefault((name[0], level, job.seed), []).append(scored)
    return cells


def pooled(folds: list[Scored]) -> dict[str, Any]:
    """One row for several folds. It has no evidence, and no scores if any fold lacks them."""
    rows = [fold.row for fold in folds]
    verdict = {
        "ok": all(row["ok"] for row in rows),
        "predictions_settled": all(row["predictions_settled"] for row in rows),
        "warning": next((row["warning"] for row in rows if row["warning"]), ""),
        "seconds": sum(row["seconds"] for row in rows),
    }
    if any(fold.log_densities is None for fold in folds):
        return verdict
    counts = np.array([len(fold.log_densities) for fold in folds])
    shares, figures = counts / counts.sum(), {}
    for name in (n for n in rows[0] if n not in verdict and not n.startswith("log_evidence")):
        values = np.array([row.get(name, np.nan) for row in rows], float)
        if name in FIGURES:
            figures[name] = FIGURES[name](values)
        else:
            figures[name] = (
                np.hypot.reduce(shares * values) if name == "mse_error" else shares @ values
            )
    if "ece" in figures:
        figures["ece"] = np.abs(sum(fold.overconfidence for fold in folds)).sum() / counts.sum()
    return figures | verdict


def distinct(name: str, values: Any, check: Callable[[Any], object]) -> list[Any]:
    """Validate a user's list of distinct values, and return it as a list."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of values, not {values!r}.")
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    for value in values:
        check(value)
    if not values or len(set(values)) < len(values):
        raise ValueError(f"{name} must hold one or more values, each once, not {values}.")
    return values


def as_levels(temperatures: Any) -> tuple[float, ...]:
    """A user's temperatures, the coldest first."""
    levels = distinct("temperatures", temperatures, lambda t: require_positive("temperature", t))
    return tuple(sorted(map(float, levels)))


def _measure(ended: Ended, served: tuple[float, ...], test: tuple[Any, Any]) -> Iterator[Scored]:
    seconds, warning = ended.receipt.seconds, ended.receipt.warning
    if ended.result is None:
        verdict = dict(zip(VERDICT, (False, False, warning, seconds), strict=True))
        yield from (Scored(verdict) for _ in served)
        return
    yield _describe(ended.result, test, seconds)
    for level in served[1:]:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            result = ended.result.retemper(level)
        yield _describe(result, test, time.perf_counter() - start)


def _describe(result: Result, test: tuple[Any, Any], seconds: float) -> Scored:
    report, prediction = result.diagnose(), result.predict(frames.inputs_for(*test))
    figures = {name: value for name, value in result.diagnostics.items() if name in FIGURES}
    if result.log_evidence is not None:
        figures |= {
            "log_evidence": result.log_evidence,
            "log_evidence_error": result.log_evidence_error,
        }
    means, log_densities = scores.score_rows(prediction, test[1])
    found = report.ok, report.predictions_settled, report.failures, seconds
    verdict = dict(zip(VERDICT, found, strict=True))
    bins = None if prediction.classes is None else scores.overconfidence(prediction, test[1])
    return Scored(means | figures | verdict, log_densities, bins, result)
