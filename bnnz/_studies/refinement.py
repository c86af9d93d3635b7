"""Fit again, with more effort, the models that could still come first."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bnnz._backends.base import Backend, with_effort
from bnnz._diagnostics import ranking
from bnnz._running.job import Job
from bnnz._running.many import Results, replacing, warning_of

_MOST_DOUBLINGS = 6  # of a model's effort. Equal models would otherwise never stop
_DOUBT = 5  # errors, and nats besides, by which a run that failed a check may be low

Run = Callable[[Mapping[Any, Job]], Results]


def refined(jobs: Mapping[Any, Job], run: Run, time_limit: float) -> tuple[Results, dict[Any, int]]:
    """Each model's latest result, and its effort as a multiple of the first.

    A contender's earlier run made it one, and so may have been lucky. The new run has another seed,
    and replaces it.
    """
    start = time.monotonic()
    results = run(jobs)
    side_by_side = sum(results.seconds.values()) / (time.monotonic() - start)
    first = {name: results[name].backend for name in results}
    doublings, spent = dict.fromkeys(jobs, 0), set()
    while names := [name for name in _contenders(results) if name not in spent]:
        least = min(doublings[name] for name in names)
        names = [name for name in names if doublings[name] == least]  # a newcomer catches up
        seconds = [results.seconds[name] for name in names]
        last_time = max(*seconds, sum(seconds) / max(1.0, side_by_side))
        left = time_limit - (time.monotonic() - start)
        if left < 2 * last_time:
            break
        level = min(least + (2 if left >= 4 * last_time else 1), _MOST_DOUBLINGS)
        aliases = {name: (name, f"effort {2**level}") for name in names}
        fresh = run({aliases[n]: _again(jobs[n], first[n], level) for n in names})
        done = {name: alias for name, alias in aliases.items() if alias in fresh}
        results = replacing(results, fresh, done)
        doublings |= dict.fromkeys(done, level)
        spent |= {name for name in names if name not in done or level == _MOST_DOUBLINGS}
    return results, {name: 2**count for name, count in doublings.items()}


def _contenders(results: Results) -> list[Any]:
    """The leader and its rivals. None if it has none, and has passed its checks."""
    if not results:
        return []
    found = {name: _figures(results, name) for name in results}
    names = sorted(found, key=lambda name: -found[name][0])
    values, errors, *bounds = np.array([found[name] for name in names]).T
    is_flagged = np.array([bool(warning_of(results, name)) for name in names])
    contends = is_flagged & (values + _DOUBT * (errors + 1) >= values[0])
    contends[1:] |= ranking.rivals(values, errors, np.array(bounds))
    contends[0] = contends.any()
    return [name for name, does in zip(names, contends, strict=True) if does]


def _figures(results: Results, name: Any) -> tuple[Any, ...]:
    result = results[name]
    bounds = result.log_evidence_bounds or (np.nan, np.nan)
    return result.log_evidence, result.log_evidence_error, *bounds


def _again(job: Job, resolved: Backend, num_doublings: int) -> Job:
    seed = int(np.random.default_rng([job.seed, num_doublings]).integers(2**31))
    return job._replace(backend=with_effort(job.backend, resolved, num_doublings), seed=seed)
