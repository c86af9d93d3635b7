"""Run a study's jobs in worker processes, and keep each row, so that a study can be resumed."""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

Row = dict[str, Any]
Measure = Callable[..., list[Row]]


def collect(
    path: Path, measure: Callable[..., list[Row]], jobs: Sequence[Row], cores: int | None = None
) -> pd.DataFrame:
    """The rows of `measure(**job)` for each job, from `path` where it has them already.

    Every job gets a new process, and so compiles for itself. With `cores=1` it is pinned to one
    core, and as many jobs run at once as there are cores. Otherwise it has the machine to itself.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    done = {json.dumps(line["job"]): line["rows"] for line in lines}
    context, allowed = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    shares = [[core] for core in allowed] if cores == 1 else [allowed]
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(len(shares), context, max_tasks_per_child=1) as pool,
    ):
        free = manager.Queue()
        for share in shares:
            free.put(share)
        waiting = [job for job in jobs if json.dumps(job) not in done]
        futures = {pool.submit(_pinned, free, measure, job): job for job in waiting}
        for future in as_completed(futures):
            job = futures[future]
            done[json.dumps(job)] = future.result()
            with path.open("a") as file:
                print(json.dumps({"job": job, "rows": future.result()}), file=file)
            print("Done:", job, flush=True)
    return pd.DataFrame([job | row for job in jobs for row in done[json.dumps(job)]])


def timed(work: Callable[[], Row]) -> Row:
    """The row that `work` gives, with its wall time and its CPU time, child processes included."""
    before, start = os.times(), time.perf_counter()
    row = work()
    seconds, after = time.perf_counter() - start, os.times()
    return row | {"seconds": seconds, "cpu_seconds": sum(after[:4]) - sum(before[:4])}


def _pinned(free: Any, measure: Callable[..., list[Row]], job: Row) -> list[Row]:
    share = free.get()
    try:
        os.sched_setaffinity(0, share)
        with threadpool_limits(len(share)):  # more threads than cores would only spin
            return measure(**job)
    finally:
        free.put(share)


def run_studies(
    description: str | None, studies: dict[str, list[Row]], measure: Measure, records: str
) -> None:
    """Print a table for each study that the command line names. `measure` takes `study=` too."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    parser.add_argument("--records", type=Path, default=Path("build/benchmarks") / records)
    arguments = parser.parse_args()
    for study in arguments.studies:
        jobs = [{"study": study} | job for job in studies[study]]
        table = collect(arguments.records, measure, jobs, cores=1).drop(columns="study")
        print(f"\n{study}\n{table.to_string(float_format='{:.4g}'.format)}", flush=True)
