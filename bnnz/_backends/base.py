"""What a backend provides to the driver, and what it hands back."""

import abc
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import jax
import numpy as np

from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target

State = TypeVar("State")
Answer = TypeVar("Answer")


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """A finished run, in the model's units.

    Attributes:
        points: Each latent site's values, with the points on the leading axis.
        log_likelihood: Each point's tempered log-likelihood.
        weights: The points' posterior weights, which sum to 1. None for equal weights.
        contours: A nested run's births and deaths, in the order of `points`.
        tuned: Settings that the run itself chose.
    """

    points: dict[str, np.ndarray]
    log_likelihood: np.ndarray
    diagnostics: dict[str, Any]
    checks: tuple[Check, ...]
    weights: np.ndarray | None = None
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    contours: Contours | None = None
    tuned: dict[str, Any] = dataclasses.field(default_factory=dict)

    def adding(self, checks: Sequence[Check], **diagnostics: Any) -> "Outcome":
        """This outcome with more checks and figures, in place of any of the same name."""
        by_name = {check.name: check for check in (*self.checks, *checks)}
        return dataclasses.replace(
            self, checks=tuple(by_name.values()), diagnostics=self.diagnostics | diagnostics
        )


class Round(abc.ABC, Generic[State]):
    """Work in independent lanes, such as replicates or chains.

    The driver advances them on as many threads as there are cores. A lane's course depends on its
    key alone, so the result does not depend on the number of cores. A state is never changed in
    place, and holds only named tuples, dicts, arrays and numbers, so that it can be checkpointed.

    Attributes:
        span: This round's share of the run's remaining work, for the progress bar.
        deadline: The time on the sampler's `clock` at which unfinished lanes are dropped.
    """

    num_lanes: int
    span: float = 1.0
    deadline: float = math.inf

    @abc.abstractmethod
    def start(self, lane: int, key: jax.Array) -> State:
        """A lane's first state."""

    @abc.abstractmethod
    def advance(self, state: State) -> State:
        """Do a short piece of work. Ctrl-C waits for it."""

    @abc.abstractmethod
    def progress(self, state: State) -> float:
        """The estimated share of the lane's work that is done: 1 at the end, and only then."""


# A run yields its rounds one by one, is sent the last states of each, and returns its answer.
Rounds = Generator[Round[Any], list[Any], Answer]


class Sampler(abc.ABC):
    """A backend applied to one target.

    Attributes:
        settings: The backend, with every choice that was left to bnnz filled in.
        clock: The seconds from some origin. A resumed run gets its earlier readings again.
        is_checkpointed: Whether the states are being saved.
    """

    settings: "Backend"
    target: Target
    clock: Callable[[], float] = time.monotonic
    is_checkpointed = False

    @abc.abstractmethod
    def rounds(self) -> Rounds[Outcome]:
        """The course of one run."""


class OneRound(Sampler, Round[State]):
    """A sampler whose lanes are the whole run."""

    def rounds(self) -> Rounds[Outcome]:
        return self.finish((yield self))

    @abc.abstractmethod
    def finish(self, states: Sequence[State]) -> Outcome:
        """Combine the finished lanes."""


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """The base of the frozen dataclasses that hold a backend's settings."""

    _gives_evidence: ClassVar[bool] = False

    @abc.abstractmethod
    def _prepare(self, target: Target) -> Sampler:
        """Resolve the settings for `target`, or refuse it."""

    def _require(self, target: Target) -> None:
        """Refuse `target` if `_prepare` would, without compiling the sampler."""
        self._prepare(target)


def given(setting: Any, default: Any) -> Any:
    """The user's setting, or the default where it is None."""
    return default if setting is None else setting


def host_seed(key: jax.Array) -> int:
    """A seed for NumPy, from a lane's key."""
    return int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())
