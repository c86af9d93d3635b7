"""Hand jobs to workers, grouped by their compiled code, and collect their results."""

import contextlib
import queue
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from bnnz._backends.base import require_target
from bnnz._core.errors import SamplingError, require_flag, warn
from bnnz._results import storage
from bnnz._results.result import Result, advice_on
from bnnz._running.directory import Directory, Receipt
from bnnz._running.driver import progress_bar
from bnnz._running.job import Job
from bnnz._running.pool.pools import Here, Pool, make_pool, require_executor
from bnnz._running.pool.worker import Reply, UnportableError

_POLL = 0.5  # seconds between looks for new workers, and for jobs that other processes gave up
_MOST_NAMED = 5


class Ended(NamedTuple):
    """A job's end. `result` is None if it failed, or if it is in the directory."""

    name: Any
    receipt: Receipt
    result: Result | None = None
    error: Exception | None = None


def some_names(names: Any) -> str:
    """The first few names of jobs, for a message."""
    names = list(names)
    return ", ".join(map(repr, names[:_MOST_NAMED])) + ", ..." * (len(names) > _MOST_NAMED)


@contextlib.contextmanager
def about_job(name: Hashable) -> Iterator[None]:
    """Name the job in any error."""
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"Job {name!r}: {error}") from error
        error.add_note(f"The job is {name!r}.")
        raise


def run_jobs(
    jobs: Mapping[Any, Job], directory: Directory | None, executor: Any, title: str, progress: bool
) -> Iterator[Ended]:
    """Yield each job as it ends, those already in the directory first.

    Every job is checked before any starts, so that no refusal comes after hours of other runs.
    """
    require_flag("progress", progress)
    require_executor(executor)
    finished = _check(jobs, directory)
    left = {name: job for name, job in jobs.items() if name not in finished}
    for name, receipt in finished.items():
        yield Ended(name, receipt)
    if left:
        if directory:
            directory.create()
        with progress_bar(f"{title}, {len(left)} to run", progress) as bar:
            for ended in _run(left, directory, executor):
                bar.update(min(1 / len(left), 1 - bar.n))
                finished[ended.name] = ended.receipt
                yield ended
    if advised := [name for name in jobs if finished[name].advice]:
        others = f" The same holds for {some_names(advised[1:])}." if advised[1:] else ""
        warn(f"Job {advised[0]!r}: {finished[advised[0]].advice}{others}")


def _run(jobs: Mapping[Any, Job], directory: Directory | None, executor: Any) -> Iterator[Ended]:
    """Run the jobs. With no executor, any that cannot be sent to a worker run last, here."""
    staying = {}
    for ended in _Scheduler(jobs, directory, make_pool(executor, len(jobs))).run():
        if executor is None and isinstance(ended.error, UnportableError):
            staying[ended.name] = jobs[ended.name]
        else:
            yield ended
    yield from _Scheduler(staying, directory, Here()).run()


def _check(jobs: Mapping[Any, Job], directory: Directory | None) -> dict[Hashable, Receipt]:
    """Refuse any job that cannot be run or stored, and return the receipts of the finished."""
    finished, accepted = {}, set()
    owners: dict[Any, Hashable] = {}
    for name, job in jobs.items():
        with about_job(name):
            if job.checkpoint and (owner := owners.setdefault(job.checkpoint, name)) != name:
                raise ValueError(
                    f"Its checkpoint is also that of job {owner!r}. Give each job its own file."
                )
            if directory and (receipt := directory.receipt(name, job)):
                finished[name] = receipt
                continue
            if directory:
                storage.require_savable(job.encoding, job.backend)
            if (kind := (job.target.program, job.backend, job.target.temperature)) not in accepted:
                require_target(job.backend, job.target)
                accepted.add(kind)
    return finished


class _Scheduler:
    def __init__(self, jobs: Mapping[Any, Job], directory: Directory | None, pool: Pool) -> None:
        self.jobs, self.directory, self.pool = jobs, directory, pool
        self.waiting: dict[Hashable, list[Hashable]] = defaultdict(list)  # names by shape
        for name, job in jobs.items():
            self.waiting[_shape(job)].append(name)
        self.running: dict[Hashable, tuple[Hashable, Any]] = {}  # name and future by slot
        self.worker_in: dict[Hashable, Hashable] = {}  # who last answered for a slot
        self.last_shape: dict[Hashable, Hashable] = {}  # by worker
        self.begun: set[Hashable] = set()
        self.done: queue.SimpleQueue[Hashable] = queue.SimpleQueue()
        self.ended: list[Ended] = []

    def run(self) -> Iterator[Ended]:
        try:
            while self.waiting or self.running:
                slots = self.pool.slots() if self.waiting else ()
                for slot in [slot for slot in slots if slot not in self.running]:
                    self._fill(slot)
                yield from self._drain()  # only now, so that the workers do not wait for the caller
                if self.running or self.waiting:
                    with contextlib.suppress(queue.Empty):
                        self._collect(self.done.get(timeout=_POLL))
            yield from self._drain()
        finally:
            for name in self.jobs:  # first, since a second Ctrl-C may cut the rest short
                self._release(name)
            for _, future in self.running.values():
                future.cancel()
            self.pool.close()

    def _drain(self) -> Iterator[Ended]:
        while self.ended:
            yield self.ended.pop(0)

    def _fill(self, slot: Hashable) -> None:
        """Start a job of the worker's last shape, or else of a new one, or of the commonest."""
        own = self.last_shape.get(self.worker_in.get(slot))

        def rank(shape: Hashable) -> tuple[bool, bool, int]:
            is_begun = shape in self.begun
            return shape != own, is_begun, -len(self.waiting[shape]) if is_begun else 0

        for shape in sorted(self.waiting, key=rank):
            self.begun.add(shape)
            for name in list(self.waiting[shape]):
                if self._start(slot, name):
                    self.waiting[shape].remove(name)
                    if not self.waiting[shape]:
                        del self.waiting[shape]
                if slot in self.running:
                    return

    def _start(self, slot: Hashable, name: Hashable) -> bool:
        """Submit a job, or find that it has ended. False if another process is at work on it."""
        job, witness = self.jobs[name], None
        if self.directory and not (lock := self.directory.claim(name)):
            return False
        try:
            if self.directory and (receipt := self.directory.receipt(name, job)):
                self._end(Ended(name, receipt))
                return True
            if self.directory and job.checkpoint is None:
                path = self.directory.checkpoint(name, job)
                job, witness = job._replace(checkpoint=path, is_disposable=True), lock
            future = self.pool.submit(slot, job, witness)
        except Exception as error:
            self._end(_failed(name, error, 0.0))
            return True
        self.running[slot] = name, future
        future.add_done_callback(lambda _: self.done.put(slot))
        return True

    def _collect(self, slot: Hashable) -> None:
        name, future = self.running.pop(slot)
        job = self.jobs[name]
        try:
            reply = self.pool.reply(future)
        except (Exception, CancelledError) as error:
            reply = Reply(error)
        self.worker_in[slot], self.last_shape[reply.worker] = reply.worker, _shape(job)
        self.last_shape.pop(None, None)
        if isinstance(reply.answer, Exception):
            self._end(_failed(name, reply.answer, reply.seconds))
            return
        result = Result(reply.answer[0], job.target, job.encoding, reply.answer[1], job.seed)
        receipt = Receipt(reply.seconds, result.diagnose().failures, advice_on(result) or "")
        is_stored = self.directory and self.directory.store(name, job, result, receipt)
        self._end(Ended(name, receipt, None if is_stored else result))

    def _end(self, ended: Ended) -> None:
        self._release(ended.name)
        self.ended.append(ended)

    def _release(self, name: Hashable) -> None:
        if self.directory:
            self.directory.release(name)


def _failed(name: Hashable, error: Exception, seconds: float) -> Ended:
    text = str(error) if isinstance(error, SamplingError) else f"{type(error).__name__}: {error}"
    return Ended(name, Receipt(seconds, text), error=error)


def _shape(job: Job) -> Hashable:
    """Jobs of one shape share their compiled code."""
    return job.target.program, type(job.backend)
