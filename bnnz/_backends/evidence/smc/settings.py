"""Sequential Monte Carlo with adaptive tempering."""

import dataclasses
import math
from typing import Any

from bnnz._backends.base import Backend, Outcome, Rounds, Traits, given
from bnnz._backends.evidence.annealing import Replicate
from bnnz._backends.evidence.effort import Aim, aim_of, require_precision
from bnnz._backends.evidence.modes.estimation import ModeStage
from bnnz._backends.evidence.pilot import for_tempering
from bnnz._backends.evidence.smc.budget import (
    FEWEST_PARTICLES,
    NUM_REPLICATES,
    USUAL_ESS,
)
from bnnz._backends.evidence.smc.replicates import (
    KEPT_STAGES,
    pooled,
)
from bnnz._backends.evidence.smc.tempering import Tempering, slowed
from bnnz._core.errors import require_count, require_fraction
from bnnz._core.records import stored_as
from bnnz._kernels import population
from bnnz._target.target import Target

_MOST_DIMENSIONS = 10_000  # the most that has been checked against a known answer


@stored_as("SMC")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC(Backend):
    """Sequential Monte Carlo, which raises the likelihood's inverse temperature from 0 to 1.

    A small pilot run chooses the stages, the metric and the effort. Then, at each stage, the
    particles are reweighted, resampled if need be, and moved by one isokinetic HMC trajectory. They
    are shared out among independent replicates, whose scatter gives the error. Half as many
    replicates then anneal back, which checks the answer and gives `Result.log_evidence_bounds`.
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
        least = FEWEST_PARTICLES * (self.num_replicates or 2)
        require_count("num_particles", self.num_particles, least, optional=True)
        require_fraction("target_ess", self.target_ess, optional=True)
        require_count("num_leapfrog", self.num_leapfrog, optional=True)

    def _traits(self) -> Traits:
        return Traits(gives_evidence=True, needs_gradient=True, most_dimensions=_MOST_DIMENSIONS)

    def _with_effort(self, resolved: Any, factor: int) -> "SMC":
        more = math.ceil(math.sqrt(factor))
        return SMC(
            num_particles=more * resolved.num_particles,
            num_replicates=more * resolved.num_replicates,
            target_ess=slowed(resolved.target_ess, factor / more),
            num_leapfrog=self.num_leapfrog,
        )

    def _memory(self, target: Target) -> dict[str, float]:
        least = FEWEST_PARTICLES * given(self.num_replicates, NUM_REPLICATES)
        points = KEPT_STAGES * given(self.num_particles, least) * (3 * target.point_bytes + 32)
        return {"num_particles" if self.num_particles else "num_replicates": points}

    def _device_memory(self, target: Target) -> dict[str, float]:
        return {"the number of rows": population.block_bytes(target)}

    def _sampler(self, target: Target) -> "_SMCSampler":
        usual = NUM_REPLICATES
        if self.num_particles:
            usual = min(usual, max(2, self.num_particles // 32 * 2))
        settings = dataclasses.replace(self, num_replicates=given(self.num_replicates, usual))
        return _SMCSampler(settings, for_tempering(target), aim_of(self))


class _SMCSampler(Tempering):
    def __init__(self, settings: SMC, target: Target, aim: Aim) -> None:
        super().__init__(settings, target, aim)
        self.modes = ModeStage(target, settings.target_error, settings.time_limit)

    def judge(self, plan: Any, states: list[Replicate], mixing: float) -> Rounds[Outcome]:
        run = yield from super().judge(plan, states, mixing)
        is_ample = (
            self.settings.num_leapfrog is None
            and run.tuned["target_ess"] >= USUAL_ESS
            and run.tuned["num_particles"] >= FEWEST_PARTICLES * NUM_REPLICATES
        )
        return (yield from self.modes.completed(run, pooled(states)[0].position, is_ample))
