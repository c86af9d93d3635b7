"""The places where jobs can run, each modelled as slots that take one job at a time.

A slot stands for a worker, so the scheduler can send it jobs whose code it has already compiled.
"""

import abc
import pickle
import sys
import threading
from collections.abc import Hashable
from concurrent.futures import (
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from pathlib import Path
from typing import Any

from bnnz._compile.options import on_accelerator
from bnnz._core.child import Child, ChildDiedError
from bnnz._running import driver
from bnnz._running.job import Job
from bnnz._running.pool.worker import Reply, as_task, attempt, work


class Pool(abc.ABC):
    """Some workers."""

    @abc.abstractmethod
    def slots(self) -> list[Hashable]:
        """The slots that there are now."""

    @abc.abstractmethod
    def submit(self, slot: Any, job: Job, witness: Path | None) -> Any:
        """Start a job, and return its future. See `as_task` for `witness`."""

    def reply(self, future: Any) -> Reply:
        """What a finished future holds."""
        return pickle.loads(future.result())

    def close(self) -> None:  # noqa: B027
        """Stop any jobs that still run, and any workers that the pool itself started."""


def require_executor(executor: Any) -> None:
    """Raise TypeError unless jobs can be submitted to `executor`, or it is None."""
    submits = callable(getattr(executor, "submit", None)) and not isinstance(executor, type)
    if executor is not None and not submits:
        raise TypeError(
            "executor must be a concurrent.futures executor, a dask.distributed.Client or None, "
            f"not {executor!r}."
        )


def make_pool(executor: Any, num_jobs: int) -> Pool:
    """The pool for a user's `executor`. None means this machine."""
    if executor is None:
        num_workers = min(driver.num_cores(), num_jobs)
        # One process takes a GPU's memory.
        return Here() if num_workers < 2 or on_accelerator() else _Processes(num_workers)
    dask = sys.modules.get("distributed")
    return (
        _Dask(executor) if dask and isinstance(executor, dask.Client) else _Any(executor, num_jobs)
    )


class Here(Pool):
    """The calling thread, which needs nothing pickled. It runs a job when asked for the reply."""

    def slots(self) -> list[Hashable]:
        return [0]

    def submit(self, slot: int, job: Job, witness: Path | None) -> Future[Job]:
        future: Future[Job] = Future()
        future.set_result(job)
        return future

    def reply(self, future: Future[Job]) -> Reply:
        return attempt(future.result())


class _Processes(Pool):
    """Child processes that share the cores. If one dies, a new one retries its job once."""

    def __init__(self, count: int) -> None:
        self.children: dict[int, Child] = {}
        self.threads, self.count, self.is_open = ThreadPoolExecutor(count, "bnnz"), count, True

    def slots(self) -> list[Hashable]:
        return list(range(self.count))

    def submit(self, slot: int, job: Job, witness: Path | None) -> Future[bytes]:
        return self.threads.submit(self._call, slot, as_task(job, witness))

    def close(self) -> None:
        self.is_open = False
        for child in list(self.children.values()):
            child.dismiss()
        self.threads.shutdown(cancel_futures=True)
        for child in self.children.values():
            child.dismiss()
            child.wait()

    def _call(self, slot: int, task: bytes, retries: int = 1) -> bytes:
        if slot not in self.children or not self.children[slot].is_alive:
            self.children[slot] = Child("cpu")
        if not self.is_open:  # it was closed while this child started
            raise CancelledError
        try:
            return self.children[slot].call(work, task, -(-driver.num_cores() // self.count))
        except ChildDiedError:
            if not (retries and self.is_open):
                raise
        return self._call(slot, task, retries - 1)


class _Any(Pool):
    """A general executor, which cannot be told which worker to use.

    If it holds only as many jobs as it has workers, the next job goes to the worker that has just
    finished. An executor of unknown size gets all the jobs at once.
    """

    def __init__(self, executor: Executor, num_jobs: int) -> None:
        self.executor = executor
        self.count = getattr(executor, "_max_workers", None) or num_jobs
        self.num_threads = None
        self.stop = threading.Event() if isinstance(executor, ThreadPoolExecutor) else None
        if isinstance(executor, ProcessPoolExecutor):
            self.num_threads = -(-driver.num_cores() // min(self.count, num_jobs))

    def slots(self) -> list[Hashable]:
        return list(range(self.count))

    def submit(self, slot: int, job: Job, witness: Path | None) -> Future[bytes]:
        return self.executor.submit(work, as_task(job, witness), self.num_threads, self.stop)

    def close(self) -> None:
        if self.stop:
            self.stop.set()


class _Dask(Pool):
    """Workers may come and go. Dask gives a lost worker's job to another."""

    def __init__(self, client: Any) -> None:
        self.client = client
        # Cancelling a future does not stop its function.
        self.stop = sys.modules["distributed"].Event(client=client)
        self.num_threads: dict[Hashable, int] = {}
        self.num_running = 0

    def slots(self) -> list[Hashable]:
        self.num_threads = self.client.nthreads()
        return list(self.num_threads) or [None]  # a waiting job makes an adaptive cluster grow

    def submit(self, slot: str | None, job: Job, witness: Path | None) -> Any:
        place = {"workers": [slot], "allow_other_workers": True} if slot else {}
        task = as_task(job, witness)
        arguments = task, self.num_threads.get(slot), self.stop
        future = self.client.submit(work, *arguments, pure=False, **place)
        self.num_running += 1
        return future

    def reply(self, future: Any) -> Reply:
        self.num_running -= 1
        return super().reply(future)

    def close(self) -> None:
        # otherwise the cluster may be gone, and an error would lose the results
        if self.num_running:
            self.stop.set()
