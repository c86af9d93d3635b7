"""The record of a run so far, from which it can resume.

A run is a sequence of rounds, each determined by the final states of the earlier rounds and by the
clock. To resume, the run starts again and replays the recorded states and clock readings.
"""

import time
import warnings
from collections.abc import Sequence
from typing import Any

from bnnz._backends.base import state_packages
from bnnz._core import archive
from bnnz._running.job import Job, describe, differences, environment
from bnnz._running.packing import Packed, pack, unpack

_KIND, _VERSION = "bnnz checkpoint", 1
_INTERVAL = 2.0  # seconds between writes
_PATIENCE = 30  # or this many times what a write takes, if that is longer


class Record:
    """The record of a run that has no checkpoint: it keeps only the time."""

    def now(self) -> float:
        """The run's clock, in seconds. It stands still while the run is interrupted."""
        return time.monotonic()

    def read_clock(self) -> float:
        """The time, for a decision that a resumed run must make in the same way."""
        return self.now()

    def finished_round(self) -> list[Any] | None:
        """The last states of the next round, if it has been run."""
        return None

    def unfinished_round(self, num_replicates: int) -> list[Any]:
        """The states from which the next round goes on: None for a replicate that has not begun."""
        return [None] * num_replicates

    def note(self, states: Sequence[Any], *, urgent: bool = False) -> None:
        """Take note of the current round's states."""

    def end_round(self, states: Sequence[Any]) -> None:
        """Take note of a round's last states."""

    def end_run(self) -> None:
        """Take note that no round follows."""


def seconds_spent(job: Job) -> float:
    """The time spent on a job before it was interrupted, or 0 without a readable checkpoint."""
    try:
        return archive.read(job.checkpoint, _KIND, _VERSION, "seconds") if job.checkpoint else 0.0
    except (OSError, ValueError):
        return 0.0


class Checkpoint(Record):
    """A record in the job's checkpoint file. Any other `settings` that decide the run are kept too.

    Raises:
        ValueError: If the file is there, and is not this job's.
    """

    def __init__(self, job: Job, **settings: Any) -> None:
        assert job.checkpoint is not None
        self._path, self._key = job.checkpoint, describe(job) | settings | environment()
        self._packages = state_packages(job.backend)
        self._rounds: list[Packed] = []
        self._readings: list[float] = []
        self._to_replay: list[list[Any]] = []
        self._unfinished: list[Any] = []
        self._num_read, self._has_warned, self._start = 0, False, time.monotonic()
        try:
            if self._path.exists() and self._path.stat().st_size:
                self._read()
            else:
                self._write(())  # a bad path is an error now, and not after hours
        except (OSError, ValueError):
            if not job.is_disposable:
                raise
        self._due = self.now() + _INTERVAL

    def now(self) -> float:
        return time.monotonic() - self._start

    def read_clock(self) -> float:
        if self._num_read == len(self._readings):
            self._readings.append(self.now())
        self._num_read += 1
        return self._readings[self._num_read - 1]

    def finished_round(self) -> list[Any] | None:
        return self._to_replay.pop(0) if self._to_replay else None

    def unfinished_round(self, num_replicates: int) -> list[Any]:
        states, self._unfinished = self._unfinished, []
        return states or super().unfinished_round(num_replicates)

    def note(self, states: Sequence[Any], *, urgent: bool = False) -> None:
        start = self.now()
        if start < self._due and not urgent:
            return
        try:
            self._write(states)
        except OSError as error:
            if not self._has_warned:
                warnings.warn(
                    f"The checkpoint {self._path} could not be renewed ({error}). The run "
                    "continues, and the last good checkpoint is intact.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            self._has_warned = True
        self._due = start + max(_INTERVAL, _PATIENCE * (self.now() - start))

    def end_round(self, states: Sequence[Any]) -> None:
        self._rounds.append(pack(tuple(states)))
        self.note(())

    def end_run(self) -> None:
        self.note((), urgent=True)

    def _write(self, states: Sequence[Any]) -> None:
        content = {
            "key": self._key,
            "seconds": self.now(),
            "readings": self._readings,
            "rounds": [*self._rounds, pack(tuple(states))],
        }
        archive.write(self._path, _KIND, _VERSION, content)

    def _read(self) -> None:
        content = archive.read(self._path, _KIND, _VERSION)
        try:
            if not (fault := differences(content["key"], self._key)):
                *self._to_replay, self._unfinished = (
                    list(unpack(r, self._packages)) for r in content["rounds"]
                )
                self._rounds, self._readings = (
                    list(content["rounds"][:-1]),
                    list(content["readings"]),
                )
                self._start -= content["seconds"]
        except archive.DAMAGE as error:
            raise archive.damaged(self._path, _KIND, error) from error
        if fault:
            raise ValueError(
                f"The checkpoint {self._path} belongs to another run: {fault}. Restore what has "
                "changed, give another path, or delete the file to start again."
            )
