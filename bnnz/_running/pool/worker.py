"""A job on its way to a worker, and what the worker does with it.

Tasks and replies travel as pickles, between processes that the caller started or chose. They are
never stored.
"""

import dataclasses
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax

from bnnz._backends.base import Backend, Outcome
from bnnz._core import jax_settings
from bnnz._core.child import Child
from bnnz._core.errors import SamplingError
from bnnz._core.temperature import Temperature
from bnnz._model.inspection import inspect_model
from bnnz._results.result import parts_of
from bnnz._running.checkpoint import seconds_spent
from bnnz._running.fit import run
from bnnz._running.job import Job, environment
from bnnz._tables.encoding import Encoding
from bnnz._target.identity import code_digest
from bnnz._target.target import Target

_HOME = os.getpid()
# One job fills the cores that it is given, and some of jaxlib's routines deadlock two at a time.
_TURN = threading.Lock()
_stand_in: list[Child] = []


class Reply(NamedTuple):
    """A finished job's outcome and resolved settings, or the error that ended it."""

    answer: tuple[Outcome, Backend] | Exception
    seconds: float = 0.0
    worker: str | None = None


class UnportableError(SamplingError):
    """A job cannot be rebuilt in another process."""

    @classmethod
    def because(cls, cause: object) -> "UnportableError":
        return cls(
            f"The model cannot be sent to a worker: {cause}. Install your modules on the workers "
            "too, bind values with functools.partial, or leave out executor."
        )


class _Task(NamedTuple):
    model: Callable[..., Any]
    data: tuple[Any, Any]
    temperature: Temperature
    start: dict[str, Any] | None
    row_weights: Any
    encoding: Encoding
    backend: Backend
    seed: int
    checkpoint: Path | None
    is_disposable: bool
    witness: Path | None
    code: str | None
    environment: dict[str, Any]
    settings: dict[str, Any]


def as_task(job: Job, witness: Path | None) -> bytes:
    """The job, to send. A worker that cannot see the file `witness` keeps no checkpoint."""
    target, model = job.target, job.target.program.model
    task = _Task(
        model,
        jax.device_get((target.x, target.y)),
        target.temperature,
        jax.device_get(target.start),
        jax.device_get(target.row_weights),
        *job[1:],
        witness,
        None if target.program.is_built_in else code_digest(target),
        environment(),
        jax_settings.current(),
    )
    try:
        return cloudpickle.dumps(task)
    except Exception as error:
        raise UnportableError.because(error) from error


def work(task: bytes, num_threads: int | None, stop: Any = None) -> bytes:
    """Do a task, and return its pickled `Reply`. None means a thread for each core.

    It gives up soon after the event `stop` is set.
    """
    if os.getpid() != _HOME:  # JAX deadlocks in a forked process, so a fresh one stands in
        if not _stand_in or not _stand_in[0].is_alive:
            _stand_in[:] = [Child(jax.config.values["jax_platforms"] or "")]
        return _stand_in[0].call(work, task, num_threads)
    with _TURN:
        try:
            job, settings = _rebuild(task)
        except Exception as error:
            return pickle.dumps(Reply(UnportableError.because(error), worker=_address()))
        with jax_settings.applied(settings):
            reply = attempt(job, num_threads, stop)
    if isinstance(reply.answer, Exception):
        reply = reply._replace(answer=_portable(reply.answer))
    return cloudpickle.dumps(reply)


def attempt(job: Job, num_threads: int | None = None, stop: Any = None) -> Reply:
    """Run a job in this process."""
    start = time.perf_counter() - seconds_spent(job)
    try:
        result = run(job, progress=False, num_threads=num_threads, stop=stop)
    except Exception as error:
        return Reply(error, time.perf_counter() - start, _address())
    return Reply(
        (parts_of(result).outcome, result.backend), time.perf_counter() - start, _address()
    )


def _rebuild(pickled: bytes) -> tuple[Job, dict[str, Any]]:
    task = pickle.loads(pickled)
    with jax_settings.applied(task.settings):
        program = inspect_model(task.model, *task.data)
        target = Target(program, *jax.device_put(task.data), *dataclasses.astuple(task.temperature))
        start, row_weights = jax.device_put((task.start, task.row_weights))
        target = dataclasses.replace(target, start=start, row_weights=row_weights)
        # A function from a module travels by name, without any changes made since its import.
        if task.code and task.environment == environment() and task.code != code_digest(target):
            raise ValueError("the worker's copy of it computes something else")
    checkpoint = None if task.witness and not task.witness.exists() else task.checkpoint
    job = Job(target, task.encoding, task.backend, task.seed, checkpoint, task.is_disposable)
    return job, task.settings


def _portable(error: Exception) -> Exception:
    """The error, with its traceback as a note, in a form that survives pickling."""
    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = SamplingError(f"{type(error).__name__}: {error}")
    if not isinstance(error, SamplingError):
        error.add_note(f"In the worker:\n{trace}")
    return error


def _address() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
