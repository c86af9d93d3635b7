"""PolyChord, run in a child process.

The library ends its process on an error, cannot be interrupted, and resumes whatever it finds in
its output directory. So it gets a process and a directory of its own. For a checkpoint, its resume
file is copied from there into the state, and back.
"""

import contextlib
import dataclasses
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends import requirements
from bnnz._backends.base import (
    Backend,
    Outcome,
    Round,
    Rounds,
    Sampler,
    Traits,
    given,
    make_sampler,
)
from bnnz._backends.evidence import nested_run
from bnnz._backends.evidence.drift import with_drift
from bnnz._backends.evidence.modes.estimation import ModeStage
from bnnz._backends.evidence.polychord import child, resume
from bnnz._backends.evidence.smc.settings import SMC
from bnnz._compile.options import PLAIN_OPTIONS
from bnnz._core.child import child_environment
from bnnz._core.errors import SamplingError, needing_extra, require_count, require_flag
from bnnz._core.records import stored_as
from bnnz._diagnostics import evidence
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._kernels import population
from bnnz._target.target import Target, Values, map_points, positions_of

_NUM_LIVE = 1000
_RESUME = "run.resume"
# The wait before the next copy of that file, as a multiple of the time that the last copy took.
_PATIENCE = 30
_REMEDY = "Raise num_repeats, and compare with backend='nested'."
# PolyChord's slice moves can leave log Z several nats high, with no sign of it in the run itself.
_CROSS_CHECK = SMC()
# The two estimates may differ by `_ERRORS` standard errors plus `_ROUNDING` nats.
_ERRORS, _ROUNDING = 2.5, 0.02
_INSTALL = (
    "It is not on PyPI, and its licence is non-commercial: see "
    "https://github.com/PolyChord/PolyChordLite. backend='nested' needs no installation."
)


@stored_as("PolyChord")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PolyChord(Backend):
    """Nested sampling with the PolyChord library, which must be installed separately.

    Args:
        num_live: The number of live points. None means 1,000, as in Javid et al. (2020).
        num_repeats: The number of slice moves for each new live point. None means five times the
            dimension, as in Javid et al.
        clustering: Whether PolyChord looks for separate modes and adapts its moves to each. Javid
            et al. turned this on.

    Reference:
        Handley, Hobson and Lasenby (2015), arXiv:1502.01856 and arXiv:1506.00171.
    """

    num_live: int | None = None
    num_repeats: int | None = None
    clustering: bool = False

    def __post_init__(self) -> None:
        require_count("num_live", self.num_live, 2, optional=True)
        require_count("num_repeats", self.num_repeats, optional=True)
        require_flag("clustering", self.clustering)

    def _traits(self) -> Traits:
        return Traits(gives_evidence=True, retempers=True)

    def _with_effort(self, resolved: Any, factor: int) -> "PolyChord":
        more, slower = nested_run.split_effort(factor)
        return dataclasses.replace(
            self, num_live=more * resolved.num_live, num_repeats=slower * resolved.num_repeats
        )

    def _memory(self, target: Target) -> dict[str, float]:
        num_live, repeats = (
            given(self.num_live, _NUM_LIVE),
            given(self.num_repeats, 5 * target.dimension),
        )
        phantoms = num_live * repeats * 16 * target.dimension  # as a cube's point and a value
        return {
            "num_live": nested_run.dead_bytes(target, num_live),
            "num_live or num_repeats": phantoms,
        }

    def _sampler(self, target: Target) -> "_PolyChordSampler":
        settings = dataclasses.replace(
            self,
            num_live=given(self.num_live, _NUM_LIVE),
            num_repeats=given(self.num_repeats, 5 * target.dimension),
        )
        if given(settings.num_live, 0) <= target.dimension:
            raise ValueError(
                f"PolyChord needs more live points than the model's {target.dimension} dimensions. "
                "Raise num_live, or use backend='nested'."
            )
        likelihood = export_likelihood(target)
        if importlib.util.find_spec("pypolychord") is None:
            raise SamplingError(f"PolyChord (pypolychord) is not installed. {_INSTALL}")
        return _PolyChordSampler(settings, target, likelihood)


def export_likelihood(target: Target) -> bytes:
    """The log-likelihood of the cube's normal scores, as a program that needs JAX alone."""
    scores = jax.ShapeDtypeStruct((target.dimension,), jnp.result_type(float))
    on_host = jax.device_get(target)
    try:
        function = jax.jit(lambda scores: on_host.from_scores(scores)[1])
        with needing_extra("polychord", "PolyChord"):
            return bytes(jax.export.export(function, platforms=["cpu"])(scores).serialize())
    except NotImplementedError as error:
        raise ValueError(
            "The model calls back into Python, so it cannot be sent to PolyChord's process. "
            "Use Nested(moves='slice')."
        ) from error


def read_run(path: Path) -> tuple[np.ndarray, Contours]:
    """The scores and the contours in a dead-birth file, whose last columns are those two."""
    table = np.loadtxt(path, ndmin=2)
    table = table[table[:, -2] > table[:, -1]]  # the others are failed attempts at a new point
    table = table[np.argsort(table[:, -2], kind="stable")]
    levels = np.where(table[:, -2:] < child.EXCLUDED / 2, -np.inf, table[:, -2:])
    birth = np.where(table[:, -1] < child.LOGZERO / 2, np.nan, levels[:, 1])
    return table[:, :-2], Contours(levels[:, 0], birth)


class _Run(NamedTuple):
    """What is known of the run, which itself lives in the child."""

    seed: int
    figures: dict[str, Any]
    share: float = 0.0
    resume: np.ndarray | None = None
    dead: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # scores, deaths and births


class _PolyChordSampler(Sampler, Round[_Run]):
    settings: PolyChord
    num_replicates, span = 1, 0.99

    def __init__(self, settings: PolyChord, target: Target, likelihood: bytes) -> None:
        self.settings, self.target, self.likelihood = settings, target, likelihood
        self.resources, self.is_launched, self.resume_stamp = contextlib.ExitStack(), False, 0
        self.resume_due = 0.0

    def rounds(self) -> Rounds[Outcome]:
        with self.resources:
            (state,) = yield self
        outcome = self._outcome(state)
        position = positions_of(self.target, outcome.points)
        outcome = yield from with_drift(self.target, outcome, position, _REMEDY)
        outcome = yield from ModeStage(self.target).completed(outcome, position, is_ample=False)
        if not requirements.is_differentiable(self.target):
            return outcome
        try:
            annealed = yield from make_sampler(_CROSS_CHECK, self.target).rounds()
        except SamplingError as error:  # which must not lose hours of PolyChord's work
            return outcome.adding([_unconfirmed(f"An independent SMC run stopped: {error}")])
        return outcome.adding([_check_against(outcome, annealed)])

    def start(self, replicate: int, key: jax.Array) -> _Run:
        seed = int(jax.random.randint(key, (), 1, 2**30))
        return _Run(seed, {"num_evaluations": 0, "num_nans": 0})

    def advance(self, state: _Run) -> _Run:
        if not self.is_launched:
            self._launch(state)
            return state._replace(seed=state.seed + 1)  # a resumed run must not repeat the stream
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(0.2)
            if not (self.folder / "summary").exists():  # a Fortran stop may exit with status 0
                raise self._failure()
            scores, contours = read_run(self.folder / "run_dead-birth.txt")
            summary = json.loads((self.folder / "summary").read_text())
            return _Run(state.seed, summary, 1.0, dead=(scores, contours.death, contours.birth))
        with contextlib.suppress(FileNotFoundError):
            status = json.loads((self.folder / "status").read_text())
            live, depth = np.array(status["live"]), status["depth"]
            log_share = live.max() - depth - status["log_evidence"]
            share = nested_run.estimate_progress(live, depth, log_share, self.target.dimension)
            state = state._replace(share=share, figures=status["counts"])
        with contextlib.suppress(FileNotFoundError):  # PolyChord replaces this file in one step
            stamp, start = (self.folder / _RESUME).stat().st_mtime_ns, time.monotonic()
            if stamp != self.resume_stamp and start >= self.resume_due:
                self.resume_stamp, state = (
                    stamp,
                    state._replace(resume=resume.read(self.folder / _RESUME)),
                )
                self.resume_due = start + _PATIENCE * (time.monotonic() - start)
        return state

    def progress(self, state: _Run) -> float:
        return state.share

    def _launch(self, state: _Run) -> None:
        self.is_launched = True
        self.folder = Path(
            self.resources.enter_context(tempfile.TemporaryDirectory(prefix="bnnz-"))
        )
        (self.folder / "likelihood").write_bytes(self.likelihood)
        if state.resume is not None:
            resume.write(self.folder / _RESUME, state.resume)
        options = {
            "nlive": int(given(self.settings.num_live, 0)),
            "num_repeats": int(given(self.settings.num_repeats, 0)),
            "do_clustering": self.settings.clustering,
            "precision_criterion": nested_run.TOLERANCE,
            "seed": state.seed,
            "read_resume": state.resume is not None,
            "write_resume": self.is_checkpointed,
        }
        environment = child_environment("cpu") | {"JAX_ENABLE_X64": str(jax.enable_x64.value)}
        arguments = json.dumps(options), json.dumps(state.figures), json.dumps(PLAIN_OPTIONS)
        with (self.folder / "log").open("w") as log:
            self.child = subprocess.Popen(
                [sys.executable, "-P", child.__file__, *arguments],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self.resources.enter_context(self.child)
        self.resources.callback(self.child.kill)

    def _outcome(self, state: _Run) -> Outcome:
        assert state.dead is not None
        (scores, death, birth), num_nans = state.dead, state.figures["num_nans"]
        if not np.isfinite(death).any():
            raise population.nothing_found(given(self.settings.num_live, 0), num_nans)
        return nested_run.nested_outcome(
            map_points(_values, self.target, scores.astype(jnp.result_type(float))),
            Contours(death, birth),
            diagnostics=state.figures,
            checks=(evidence.check_nans(num_nans),),
            remedy=_REMEDY,
        )

    def _failure(self) -> SamplingError:
        lines = (self.folder / "log").read_text(errors="replace").strip().splitlines()
        if self.child.returncode == child.IMPORT_FAILED:
            return SamplingError(f"PolyChord failed to import ({lines[-1]}). {_INSTALL}")
        return SamplingError(
            f"PolyChord stopped early, with exit status {self.child.returncode}. Try "
            "backend='nested'. Its last output was:\n" + "\n".join(lines[-12:])
        )


def _check_against(own: Outcome, annealed: Outcome) -> Check:
    assert own.log_evidence is not None and annealed.log_evidence is not None
    gap = own.log_evidence - annealed.log_evidence
    error = math.hypot(own.log_evidence_error or 0, annealed.log_evidence_error or 0)
    finding = (
        f"PolyChord's log Z differs from that of an independent SMC run by {gap:+.2f} ± "
        f"{error:.2f}."
    )
    if failed := [check.name for check in annealed.checks if not check.ok]:
        return _unconfirmed(f"{finding} That run failed the check `{failed[0]}`.", gap)
    remedy = "Use backend='smc' or 'nested', or raise num_repeats and num_live."
    return Check("annealing", abs(gap) <= _ERRORS * error + _ROUNDING, gap, finding, remedy)


def _unconfirmed(reason: str, gap: float = math.nan) -> Check:
    remedy = "Compare it with a run of backend='smc' at its default effort."
    return Check("annealing", False, gap, f"{reason} PolyChord's log Z is unconfirmed.", remedy)


def _values(target: Target, scores: jax.Array) -> Values:
    return target.from_scores(scores)[0]
