"""What a backend provides to the driver, and what it hands back."""

import abc
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from bnnz._backends import requirements
from bnnz._core import records
from bnnz._core.errors import require_choice
from bnnz._core.memory import require_memory
from bnnz._core.records import stored_as
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target

MODEL_SIZE = "the size of the model"
# The copies of a point that any backend needs, for gradients, momenta and the like.
_WORKING_COPIES = 8

State = TypeVar("State")
Answer = TypeVar("Answer")


@stored_as("Outcome")
@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """A finished run, in the model's units.

    Attributes:
        points: Each latent site's values, with the points on the leading axis.
        log_likelihood: Each point's tempered log-likelihood.
        weights: The points' posterior weights, which sum to 1. None for equal weights.
        contours: The birth and death contours of a nested sampling run, in the order of `points`.
            The points of any modes that were estimated separately come last, and have no contours.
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

    def some_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the row numbers of `count` points, drawn by their posterior weights."""
        return rng.choice(len(self.log_likelihood), count, p=self.weights)

    @property
    def own_error(self) -> float:
        """The standard error of log Z before reverse annealing widened it."""
        return float(self.diagnostics.get("forward_error", self.log_evidence_error or 0.0))

    def adding(self, checks: Sequence[Check], **diagnostics: Any) -> "Outcome":
        """Return a copy with these checks and diagnostics, which replace any of the same name."""
        by_name = {check.name: check for check in (*self.checks, *checks)}
        return dataclasses.replace(
            self, checks=tuple(by_name.values()), diagnostics=self.diagnostics | diagnostics
        )


class Round(abc.ABC, Generic[State]):
    """Work in independent replicates: chains, or whole populations.

    The driver advances them on as many threads as there are cores. A replicate's course depends on
    its group's keys alone, and so not on the number of cores. A state is never changed in
    place, and holds only named tuples, dicts, arrays and numbers, so that it can be checkpointed.

    Attributes:
        span: This round's share of the run's remaining work, for the progress bar.
        group_size: How many replicates advance together, on one thread and one array axis.
        deadline: The time on the sampler's `clock` at which unfinished replicates are dropped.
    """

    num_replicates: int
    span: float = 1.0
    group_size: int = 1
    deadline: float = math.inf

    @abc.abstractmethod
    def start(self, replicate: int, key: jax.Array) -> State:
        """A replicate's first state."""

    @abc.abstractmethod
    def advance(self, state: State) -> State:
        """Do a short piece of work. An interrupt by Ctrl-C waits for it to end."""

    def advance_group(self, states: Sequence[State]) -> list[State]:
        """Advance the unfinished replicates of one group."""
        return [self.advance(state) for state in states]

    @abc.abstractmethod
    def progress(self, state: State) -> float:
        """The estimated share of the replicate's work that is done: 1 at the end, and only then."""


class GroupedRound(Round[State]):
    """A round whose compiled code takes all the replicates of a group in one call."""

    @abc.abstractmethod
    def advance_group(self, states: Sequence[State]) -> list[State]:
        """Do a short piece of work for each."""

    def advance(self, state: State) -> State:
        return self.advance_group([state])[0]


# A run yields its rounds one by one, is sent the last states of each, and returns its answer.
Rounds = Generator[Round[Any], list[Any], Answer]


class Sampler(abc.ABC):
    """A backend applied to one target.

    Attributes:
        settings: The backend, with every choice that was left to bnnz filled in.
        clock: Returns the seconds since some origin. A resumed run replays its earlier readings.
        is_checkpointed: Whether the states are being saved.
    """

    settings: "Backend"
    target: Target
    clock: Callable[[], float] = time.monotonic
    is_checkpointed = False

    @abc.abstractmethod
    def rounds(self) -> Rounds[Outcome]:
        """Yield the rounds of one run, and return its outcome."""


class OneRound(Sampler, Round[State]):
    """A sampler whose replicates are the whole run."""

    def rounds(self) -> Rounds[Outcome]:
        return self.finish((yield self))

    @abc.abstractmethod
    def finish(self, states: Sequence[State]) -> Outcome:
        """Combine the finished replicates."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What a backend can do and what it needs. Callers consult this, never the backend's class.

    Attributes:
        gives_evidence: It estimates log Z, starting from the prior, which must be proper.
        most_dimensions: The largest dimension at which it estimates log Z.
        retempers: One run can be reweighted to any higher likelihood temperature.
        is_point_estimate: It gives one point, and so has no temperature to sweep.
        needs_gradient: JAX must be able to differentiate the model.
        needs_purity: It compares likelihoods, which must be deterministic functions of the latents.
        is_biased: Its draws are meant to predict well, and are not exact draws from the posterior.
        length: The setting that counts each chain's draws, if a run can be lengthened.
        num_chains: The number of chains. They have equal lengths, and are stored one after another.
        state_libraries: The packages, besides bnnz and its own, whose named tuples a state holds.
    """

    gives_evidence: bool = False
    most_dimensions: int = 2000
    retempers: bool = False
    is_point_estimate: bool = False
    needs_gradient: bool = False
    needs_purity: bool = True
    is_biased: bool = False
    length: str | None = None
    num_chains: int = 1
    state_libraries: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """The base of the frozen dataclasses that hold a backend's settings.

    They are public, so their hooks are private. Other packages use the functions below.
    """

    def _traits(self) -> Traits:
        """Return the backend's capabilities and needs under these settings."""
        return Traits()

    @abc.abstractmethod
    def _sampler(self, target: Target) -> Sampler:
        """Resolve the settings for a target that suits the traits, or refuse it."""

    def _require(self, target: Target) -> None:
        """Refuse the target if `_sampler` would. Override it where that is costly."""
        self._sampler(target)

    def _warm_started(self, is_extension: bool) -> "Backend":
        """Return the settings for chains that start at a result's draws and need no mode search.

        For an extension, the chains are those of the result, and the settings are already resolved.
        """
        return self

    def _with_effort(self, resolved: Any, factor: int) -> "Backend":
        """Return the settings for `factor` times the effort of a run. `factor` is a power of two.

        Every backend that estimates the evidence implements this.
        """
        raise NotImplementedError

    def _memory(self, target: Target) -> dict[str, float]:
        """Estimate the least bytes that a run keeps, keyed by the setting that lowers them.

        It must compile nothing.
        """
        return {}

    def _device_memory(self, target: Target) -> dict[str, float]:
        """Estimate, as `_memory` does, the bytes that compiled code needs on the device."""
        return {}


def as_backend(backend: Backend | str) -> Backend:
    """Return a backend unchanged, or the default settings for a backend's lower-case name."""
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(
            f"backend must be a name, such as 'nested', or settings, such as Nested(), "
            f"not {backend!r}."
        )
    kinds = {name.lower(): c for name, c in records.CLASSES.items() if issubclass(c, Backend)}
    evidence_first = sorted(
        kinds, key=lambda name: (not kinds[name]()._traits().gives_evidence, name)
    )
    require_choice("backend", backend, evidence_first)
    return kinds[backend]()


def traits_of(backend: Backend) -> Traits:
    """What a backend can do and what it needs."""
    return backend._traits()


def warm_started(backend: Backend, *, is_extension: bool = False) -> Backend:
    """The settings for chains that start at a result's draws."""
    return backend._warm_started(is_extension)


def with_effort(backend: Backend, resolved: Backend, factor: int) -> Backend:
    """Return settings for `factor`, a power of two, times the effort of the `resolved` ones."""
    return backend._with_effort(resolved, factor)


def state_packages(backend: Backend) -> tuple[str, ...]:
    """The packages whose named tuples a checkpoint of this backend may name."""
    own = (
        kind.__module__.partition(".")[0]
        for kind in type(backend).__mro__
        if issubclass(kind, Backend)
    )
    return (*own, *backend._traits().state_libraries)


def make_sampler(backend: Backend, target: Target) -> Sampler:
    """Apply the backend to a target. Raise ValueError if it cannot handle that target."""
    _require(backend, target)
    return backend._sampler(target)


def require_target(backend: Backend, target: Target) -> None:
    """Raise what `make_sampler` would, without compiling the sampler."""
    _require(backend, target)
    backend._require(target)


def _require(backend: Backend, target: Target) -> None:
    traits = backend._traits()
    if not traits.is_point_estimate:
        requirements.require_priors(target)
    if traits.needs_purity:
        requirements.require_purity(target)
    if traits.gives_evidence:
        requirements.require_evidence(target, traits.most_dimensions)
    copies = {MODEL_SIZE: _WORKING_COPIES * target.point_bytes}
    require_memory(backend._memory(target), copies | backend._device_memory(target))
    if traits.needs_gradient:
        requirements.require_gradient(target)


def given(setting: Any, default: Any) -> Any:
    """The user's setting, or the default where it is None."""
    return default if setting is None else setting


def host_seed(key: jax.Array) -> int:
    """A seed for NumPy, from a replicate's key."""
    return int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())
