"""Many fits at once."""

import inspect
import os
from collections.abc import Hashable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from bnnz._core.errors import SamplingWarning, warn
from bnnz._diagnostics.report import Check, Report
from bnnz._results.result import Result
from bnnz._running.directory import Directory, Receipt
from bnnz._running.job import Job, make_job, sharing_inputs
from bnnz._running.pool.scheduler import Ended, about_job, run_jobs, some_names


class Results(Mapping[Any, Result]):
    """A mapping from job names to results, in the jobs' order, as returned by `fit_many`.

    A result that is stored in a directory is read when you ask for it, and stays in memory only
    while you hold a reference to it.

    Attributes:
        failures: The error of each job that gave no result.
        seconds: The time that each finished job took, including compilation and excluding any time
            for which it was interrupted.
    """

    def __init__(
        self, jobs: Mapping[Any, Job], ends: Mapping[Any, Ended], directory: Directory | None
    ) -> None:
        self._jobs, self._ends, self._directory = jobs, ends, directory
        self._loaded: WeakValueDictionary[Hashable, Result] = WeakValueDictionary()
        self.failures = {name: error for name in jobs if (error := ends[name].error) is not None}
        self.seconds = {
            name: ends[name].receipt.seconds for name in jobs if name not in self.failures
        }

    def __getitem__(self, name: Any) -> Result:
        if name in self.failures:
            raise KeyError(f"Job {name!r} failed: {self.failures[name]}") from self.failures[name]
        result = self._ends[name].result or self._loaded.get(name)
        if result is None:
            assert self._directory is not None
            result = self._directory.load(self._ends[name].name, self._jobs[name])
            self._loaded[name] = result
        return result

    def __contains__(self, name: object) -> bool:
        return name in self.seconds

    def __iter__(self) -> Iterator[Any]:
        return iter(self.seconds)

    def __len__(self) -> int:
        return len(self.seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (self._jobs, self._ends, self._directory)

    def __repr__(self) -> str:
        failed = (
            f", {len(self.failures)} failed [{some_names(self.failures)}]" if self.failures else ""
        )
        return f"<Results: {len(self)} finished [{some_names(self)}]{failed}>"


def fit_many(
    jobs: Mapping[Any, Mapping[str, Any]],
    *,
    directory: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool = True,
) -> Results:
    """Run many fits in parallel. Each gives the same result as `fit` would.

    Args:
        jobs: A dict from each job's name to its keyword arguments for `fit`, such as
            `dict(model=net, x=x, y=y, seed=1)`.
        directory: A folder for the results. Repeat the call to resume: finished jobs are not fitted
            again, and the others continue from their checkpoints. Several processes may share the
            folder.
        executor: A `concurrent.futures` executor or a `dask.distributed.Client`. By default there
            is one process per core, which works from a notebook and needs no
            `if __name__ == "__main__"` guard.
        progress: Show a progress bar.

    Returns:
        The results by name. A job that fails is left out, with its error in `.failures`.

    Raises:
        ValueError, TypeError: Before anything runs, if a job has invalid input, or if the directory
            holds a different job of the same name.

    Warns:
        SamplingWarning: Once, if any job gave no result or failed a check.
    """
    if not isinstance(jobs, Mapping):
        raise TypeError(
            f"jobs must be a dict of fit's keywords by name, not {type(jobs).__name__}."
        )
    checked = {}
    seen: dict[Any, Any] = {}
    for name, keywords in jobs.items():
        with about_job(name):
            checked[name] = sharing_inputs(_from_keywords(keywords), seen)
    results = run_many(checked, directory, executor, "Fits", progress)
    if failures := Report(checks_of(results)).failures:
        warn(failures, SamplingWarning)
    return results


def run_many(
    jobs: Mapping[Any, Job], directory: Any, executor: Any, title: str, progress: bool
) -> Results:
    """Run checked jobs to their end."""
    folder = None if directory is None else Directory(directory)
    ends = {ended.name: ended for ended in run_jobs(jobs, folder, executor, title, progress)}
    return Results(jobs, ends, folder)


def results_of(
    jobs: Mapping[Any, Job], fits: Mapping[Any, Result], seconds: list[float]
) -> Results:
    """Collect the results of jobs that were run without `run_many`."""
    ends = {
        name: Ended(name, Receipt(time, fits[name].diagnose().failures), fits[name])
        for name, time in zip(jobs, seconds, strict=True)
    }
    return Results(jobs, ends, None)


def replacing(results: Results, fresh: Results, aliases: Mapping[Any, Any]) -> Results:
    """Replace some results by fresh ones. `aliases` maps their names to those in `fresh`."""
    jobs = {**results._jobs, **{name: fresh._jobs[alias] for name, alias in aliases.items()}}
    ends = {**results._ends, **{name: fresh._ends[alias] for name, alias in aliases.items()}}
    return Results(jobs, ends, results._directory)


def warning_of(results: Results, name: Any) -> str:
    """A job's error, or the checks that it failed."""
    return results._ends[name].receipt.warning


def checks_of(results: Results) -> tuple[Check, ...]:
    """Whether every job gave a result, and every result passed its checks."""

    def check(title: str, names: list[Any], fate: str) -> Check:
        finding = f"{len(names)} of {len(results._jobs)} fits {fate}"
        if not names:
            return Check(title, True, 0, f"{finding}.", "")
        first = f"The fit {names[0]!r} reports: {warning_of(results, names[0])}"
        return Check(title, False, len(names), f"{finding}: {some_names(names)}.", first)

    flagged = [name for name in results if warning_of(results, name)]
    return (
        check("finished", list(results.failures), "gave no result"),
        check("runs", flagged, "failed their own checks"),
    )


def _from_keywords(keywords: Any) -> Job:
    if not isinstance(keywords, Mapping):
        raise TypeError(
            f"A job must be a dict of fit's keywords, with model, x and y, not {keywords!r}."
        )
    keywords = {name: value for name, value in keywords.items() if name != "progress"}
    try:
        (signature := inspect.signature(make_job)).bind(**keywords)
    except TypeError as error:
        raise TypeError(f"{error}. The keywords are {', '.join(signature.parameters)}.") from None
    return make_job(**keywords)
