"""Fit again, with more effort, the models that could still come first."""

import time
from collections.abc import Callable, Mapping
from itertools import compress, starmap
from typing import Any

import numpy as np

from bnnz._backends.base import Backend, with_effort
from bnnz._core.errors import SamplingWarning, warn
from bnnz._diagnostics import ranking
from bnnz._results.result import Result
from bnnz._running.directory import Directory
from bnnz._running.job import Job
from bnnz._running.many import Results, replacing

_MOST_DOUBLINGS = 6  # of a model's effort. Equal models would otherwise never stop
# A run that fails one of the checks below may be too low by this many standard errors plus this
# many nats.
_DOUBT = 5
_MENDABLE = {"replicates", "directions", "weights", "drift", "frozen", "travel", "insertion"}

Run = Callable[[Mapping[Any, Job]], Results]


def refined(
    jobs: Mapping[Any, Job], run: Run, time_limit: float, directory: Any
) -> tuple[Results, dict[Any, int]]:
    """Return each model's latest result, and its effort as a multiple of the first fit's.

    A model is refitted because of its earlier estimate, which may have been high by chance. The new
    run therefore has another seed, and replaces the earlier one.
    """

    def is_stored(name: Any, job: Job) -> bool:
        return directory is not None and Directory(directory).receipt(name, job) is not None

    def refits(names: list[Any], level: int) -> dict[Any, Job]:
        return {(n, f"effort {2**level}"): _again(jobs[n], first[n], level) for n in names}

    start, new = time.monotonic(), {name for name in jobs if not is_stored(name, jobs[name])}
    results = run(jobs)
    took, each = time.monotonic() - start, [results.seconds[n] for n in results if n in new]
    # Fits that were stored or resumed say nothing of how many run at once.
    side_by_side = sum(each) / took if took >= max(each, default=0) else 1.0
    first = {name: results[name].backend for name in results}
    doublings, spent = dict.fromkeys(jobs, 0), set()
    while names := [name for name in _contenders(results) if name not in spent]:
        least = min(doublings[name] for name in names)
        names = [name for name in names if doublings[name] == least]  # a newcomer catches up
        seconds = [results.seconds[name] for name in names]
        last_time = max(*seconds, sum(seconds) / max(1.0, side_by_side))
        left = time_limit - (time.monotonic() - start)
        levels = range(least + 1, _MOST_DOUBLINGS + 1)
        stored = [k for k in levels if all(starmap(is_stored, refits(names, k).items()))]
        if not stored and left < 2 * last_time:
            break
        level = max(stored or levels[: 2 if left >= 4 * last_time else 1])
        fresh = run(refits(names, level))
        done = {alias[0]: alias for alias in fresh}
        for (name, _), error in fresh.failures.items():
            warn(f"Model {name!r} keeps its earlier fit. The new one: {error}", SamplingWarning)
        results = replacing(results, fresh, done)
        doublings |= dict.fromkeys(done, level)
        spent |= {name for name in names if name not in done or level == _MOST_DOUBLINGS}
    return results, {name: 2**count for name, count in doublings.items()}


def _contenders(results: Results) -> list[Any]:
    """Return the models to refit: the leader and its rivals, if it has any or has not mixed.

    A run that is known to have missed a mode is kept, because a new run might simply fail to detect
    that mode.
    """
    if not results:
        return []
    found = {name: _figures(results[name]) for name in results}
    names = sorted(found, key=lambda name: -found[name][0][0])
    values, errors, *bounds = np.array([found[name][0] for name in names]).T
    is_unmixed = np.array([bool(found[name][1] & _MENDABLE) for name in names])
    contends = is_unmixed & (values + _DOUBT * (errors + 1) >= values[0])
    contends[1:] |= ranking.rivals(values, errors, np.array(bounds))
    contends[0] = contends.any()
    return [name for name in compress(names, contends) if "modes" not in found[name][1]]


def _figures(result: Result) -> tuple[tuple[Any, ...], set[str]]:
    """Return a result's evidence, error and bounds, and the names of its failed checks."""
    bounds, checks = result.log_evidence_bounds or (np.nan, np.nan), result.diagnose().table
    failed = set(checks["check"][~checks["ok"]])
    return (result.log_evidence, result.log_evidence_error, *bounds), failed


def _again(job: Job, resolved: Backend, num_doublings: int) -> Job:
    seed = int(np.random.default_rng([job.seed, num_doublings]).integers(2**31))
    return job._replace(backend=with_effort(job.backend, resolved, 2**num_doublings), seed=seed)
