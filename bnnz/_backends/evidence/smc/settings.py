"""Sequential Monte Carlo with adaptive tempering."""

import dataclasses
import math
from typing import Any

import numpy as np

from bnnz._backends.base import Backend, Outcome, Rounds, Traits, given
from bnnz._backends.evidence.effort import Replicated, require_precision
from bnnz._backends.evidence.pilot import Knot, Pilot, Plan
from bnnz._backends.evidence.smc.replicates import KEPT_STAGES, Replicates, smc_outcome
from bnnz._backends.kernels import population
from bnnz._compile.options import on_accelerator
from bnnz._core.errors import require_count, require_fraction
from bnnz._core.records import stored_as
from bnnz._target.target import Target

_MIN_PARTICLES = 8  # in one replicate


@stored_as("SMC")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC(Backend):
    """Sequential Monte Carlo, which raises the likelihood's inverse temperature from 0 to 1.

    A small pilot run chooses the stages and tunes the moves. Then, at each stage, the particles are
    reweighted, resampled if need be, and moved by one isokinetic HMC trajectory. They are shared
    out among independent replicates, whose scatter gives the error.
    None leaves a setting to bnnz; `Result.backend` shows its choice.

    Args:
        num_particles: The particles in all replicates together.
        num_replicates: The independent runs, at least two.
        target_ess: The share of the effective sample size that one stage keeps, allowing for how
            slowly the moves mix there. Nearer to 1 means more and smaller stages.
        num_leapfrog: The steps in one trajectory. By default each stage has its own number, and
            `Result.backend` shows their mean.
        target_error: Spend more effort, beyond the other settings, until the error of log Z is
            at most this and the checks of mixing pass.
        time_limit: The seconds after which to give up on `target_error`. The first, ordinary run
            always finishes. With a limit, the result depends on the machine's speed.

    Reference:
        Zhou, Johansen and Aston (2016), Toward automatic model comparison.
    """

    num_particles: int | None = None
    num_replicates: int | None = None
    target_ess: float | None = None
    num_leapfrog: int | None = None
    target_error: float | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        require_precision(self.target_error, self.time_limit)
        require_count("num_replicates", self.num_replicates, 2, optional=True)
        least = _MIN_PARTICLES * (self.num_replicates or 2)
        require_count("num_particles", self.num_particles, least, optional=True)
        require_fraction("target_ess", self.target_ess, optional=True)
        require_count("num_leapfrog", self.num_leapfrog, optional=True)

    def _traits(self) -> Traits:
        return Traits(gives_evidence=True, needs_gradient=True)

    def _num_particles(self, target: Target) -> int:
        each = 2048 if on_accelerator() else 128 if target.dimension <= 200 else 32
        return given(self.num_particles, each * given(self.num_replicates, 8))

    def _memory(self, target: Target) -> dict[str, float]:
        points = KEPT_STAGES * self._num_particles(target) * (3 * target.point_bytes + 32)
        return {
            "num_particles" if self.num_particles else "num_replicates": points,
            "the number of rows": population.block_bytes(target),
        }

    def _sampler(self, target: Target) -> "_SMCSampler":
        num_particles = self._num_particles(target)
        settings = dataclasses.replace(
            self,
            num_particles=num_particles,
            num_replicates=given(self.num_replicates, min(8, max(2, num_particles // 32 * 2))),
            target_ess=given(self.target_ess, 0.98),
        )
        return _SMCSampler(settings, target)


class _SMCSampler(Replicated):
    mendable = ("replicates", "weights", "drift")

    def __init__(self, settings: SMC, target: Target) -> None:
        self.settings, self.target = settings, target

    def plan(self) -> Rounds[tuple[Knot, ...]]:
        (pilot,) = yield Pilot(self.target, self.settings.num_leapfrog, self.settings.num_particles)
        return pilot.knots

    def needs_mixing(self, outcome: Outcome) -> bool:
        """The mean of widely scattered Z rests on its few largest terms."""
        spread = outcome.diagnostics["replicate_log_evidence"]
        return super().needs_mixing(outcome) or (np.isfinite(spread).all() and spread.std() > 0.6)

    def replicates(self, plan: Any, first: int, count: int, mixing: float) -> Replicates:
        total, parts = self.settings.num_particles, self.settings.num_replicates
        counts = [
            population.share_out(total, parts, k % parts) for k in range(first, first + count)
        ]
        return Replicates(self.target, Plan(plan, self._target_ess(mixing)), counts)

    def judge(self, plan: Any, states: list[Any], mixing: float) -> Rounds[Outcome]:
        yield from ()
        tuned = {
            "num_particles": sum(len(state.weights) for state in states),
            "num_replicates": len(states),
            "target_ess": self._target_ess(mixing),
            "num_leapfrog": round(np.mean([knot.tuning.num_steps for knot in plan])),
        }
        outcome = smc_outcome(self.target, Plan(plan, tuned["target_ess"]), states)
        return dataclasses.replace(outcome, tuned=tuned)

    def _target_ess(self, mixing: float) -> float:
        """The setting that gives `mixing` times the stages."""
        return math.pow(self.settings.target_ess, mixing**-2)
