"""A folder of finished jobs, which several processes may fill at once.

Each job has one result file, which is written atomically. `.unfinished` holds the checkpoints, and
the locks with which processes claim jobs. The system releases the locks of a process that dies.
"""

import contextlib
import hashlib
import re
import tempfile
import unicodedata
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from bnnz._core import archive, records
from bnnz._core.errors import expanded_path, warn
from bnnz._model.inspection import require_unchanged
from bnnz._results import storage
from bnnz._results.loading import load
from bnnz._results.result import Result, parts_of
from bnnz._running.job import CODE_DIFFERS, Job, describe, differences, environment
from bnnz._target.identity import Identity, identify, spread_points


class Receipt(NamedTuple):
    """What is known of a finished job without its result.

    Attributes:
        warning: The checks that it failed.
        advice: Any warning about its model. Jobs that were stored in format 1 or 2 have none.
    """

    seconds: float
    warning: str
    advice: str = ""


class Directory:
    """The files of the jobs in one folder."""

    def __init__(self, path: Any) -> None:
        self.path = expanded_path("directory", path).absolute()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"directory must be a folder, but {path} is a file.")
        self._unfinished = self.path / ".unfinished"
        self._locks: dict[Hashable, filelock.BaseFileLock] = {}

    def receipt(self, name: Hashable, job: Job) -> Receipt | None:
        """The job's receipt, if it is finished. Raises ValueError if another job has its name."""
        if not (path := self._file(name)).exists():
            return None
        stored = Receipt._field_defaults | storage.read_job(path)
        try:
            then, now = dict(stored["key"]), describe(job)
            fault, receipt = (
                differences(then, now),
                Receipt(
                    *(
                        records.typed(name, stored[name], kind)
                        for name, kind in Receipt.__annotations__.items()
                    )
                ),
            )
            if fault in ("", CODE_DIFFERS):  # so these are the data that it was fitted to
                with contextlib.suppress(OSError):  # a read-only folder can still be used
                    storage.restore_data(path, job.target)
            # Code digests are comparable only under the same software. Otherwise compare the values
            # that the model computes.
            if fault == CODE_DIFFERS and stored["environment"] != environment():
                load(path, model=job.target.program.source)
                fault = _identity(stored).difference(job.target)
        except (LookupError, TypeError, AttributeError) as error:
            raise archive.damaged(path, "bnnz job", error) from error
        if fault:
            raise ValueError(
                f"{path} holds another job of this name: {fault}. Give another name or directory, "
                "or delete the file to fit it again."
            )
        return receipt

    def load(self, name: Hashable, job: Job) -> Result:
        """A finished job's result."""
        if self.receipt(name, job) is None:  # which also refuses a file that has been replaced
            raise FileNotFoundError(
                f"The result of job {name!r} is read from {self._file(name)}, which has been "
                "moved or deleted. Put it back, or repeat the call with the directory's new "
                "location. Finished jobs are not fitted again."
            )
        outcome, backend = storage.read_run(self._file(name))
        return Result(outcome, job.target, job.encoding, backend, job.seed)

    def create(self) -> None:
        """Make the folder, or raise if nothing can be written in it."""
        self._unfinished.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path).close()

    def claim(self, name: Hashable) -> Path | None:
        """Take a job, and return its lock file. None if another process has it."""
        lock = filelock.FileLock(self._unfinished / f"{_stem(name)}.lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            return None
        except OSError:  # on a full disk, a job done twice is better than none
            pass
        self._locks[name] = lock
        return Path(lock.lock_file)

    def checkpoint(self, name: Hashable, job: Job) -> Path:
        """Where to keep a job's checkpoint. If the job changes, it starts again in another file."""
        key = repr(describe(job) | environment())
        path = self._unfinished / f"{_stem(name)}.{_digest(key)}.checkpoint"
        if (others := self._checkpoints(name)) and path not in others:
            warn(
                f"Job {name!r} starts again, because the job, or the version of bnnz or of a "
                "library, has changed since its checkpoint. The old checkpoint is kept until the "
                "job ends, so you can still stop, undo the change and resume."
            )
        return path

    def store(self, name: Hashable, job: Job, result: Result, receipt: Receipt) -> bool:
        """Save a finished job and delete its checkpoints, or else warn and return False."""
        about: dict[str, Any] = {
            "key": describe(job),
            "environment": environment(),
            **receipt._asdict(),
        }
        try:
            if "code" in about["key"]:
                require_unchanged(job.target.program)
                about["identity"] = records.flatten(identify(job.target, spread_points(job.target)))
            storage.write(self._file(name), parts_of(result), about)
        except (OSError, ValueError) as error:
            message = f"Job {name!r} could not be stored ({error}). Its result is in memory only."
            warn(message, RuntimeWarning)
            return False
        for path in self._checkpoints(name):
            with contextlib.suppress(OSError):
                path.unlink()
        return True

    def release(self, name: Hashable) -> None:
        """Give up any claim to a job."""
        if lock := self._locks.pop(name, None):
            lock.release()

    def _checkpoints(self, name: Hashable) -> list[Path]:
        return list(self._unfinished.glob(f"{_stem(name)}.*.checkpoint"))

    def _file(self, name: Hashable) -> Path:
        return self.path / f"{_stem(name)}.bnnz"


def _identity(stored: dict[str, Any]) -> Identity:
    """The stored identity of a job's model, which format 1 calls `survey`.

    It is evaluated at more widely spread points than the identity that `load` checks.
    """
    return (
        Identity(*stored["survey"]) if "survey" in stored else records.rebuild(stored["identity"])
    )


def _stem(name: Hashable) -> str:
    """A readable part that is safe on any system, and a digest that keeps all names apart."""
    plain = _plain(name)
    letters = unicodedata.normalize("NFKD", str(plain)).encode("ascii", "ignore").decode()
    readable = "-".join(re.findall("[a-z0-9]+", letters.lower()))[:60]
    return f"{readable or 'job'}_{_digest(ascii(plain))}"


def _plain(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    if isinstance(name, np.generic):
        return name.item()
    if name is None or isinstance(name, str | int | float):
        return name
    raise TypeError(
        f"In a directory a job's name must be text, a number or a tuple of those, not {name!r}."
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
