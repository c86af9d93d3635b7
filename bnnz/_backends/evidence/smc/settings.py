"""Sequential Monte Carlo with adaptive tempering."""

import dataclasses
import math
from typing import Any

import numpy as np

from bnnz._backends.base import Backend, Outcome, Rounds, Traits, given
from bnnz._backends.evidence.annealing import Annealing, Replicate
from bnnz._backends.evidence.basins.account import Basins, Effort
from bnnz._backends.evidence.effort import Aim, Replicated, aim_of, require_precision
from bnnz._backends.evidence.pilot import for_tempering, piloted
from bnnz._backends.evidence.plan import Knot, Plan
from bnnz._backends.evidence.smc.budget import (
    FEWEST_PARTICLES,
    MOST_PARTICLES,
    NUM_REPLICATES,
    USUAL_ESS,
    budget,
)
from bnnz._backends.evidence.smc.outcome import MIXING_CHECKS, smc_outcome
from bnnz._backends.evidence.smc.replicates import (
    KEPT_STAGES,
    forward_replicates,
    pooled,
    reverse_replicates,
)
from bnnz._compile.blocks import even_size
from bnnz._core.errors import require_count, require_fraction
from bnnz._core.records import stored_as
from bnnz._kernels import population
from bnnz._target.target import Target

_MOST_DIMENSIONS = 10_000  # the most that has been checked against a known answer
_PILOT_BLOCK = 64  # points, for which the pilot has compiled its moves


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
            target_ess=_slowed(resolved.target_ess, factor / more),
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


class _SMCSampler(Replicated):
    mixing_checks = MIXING_CHECKS

    def __init__(self, settings: SMC, target: Target, aim: Aim) -> None:
        self.settings, self.target, self.aim = settings, target, aim
        self._reverse: dict[float, list[Replicate]] = {}  # by the factor on the stages
        self._basins = Basins(target)

    def plan(self) -> Rounds[tuple[Knot, ...]]:
        asked = self.settings
        num_draws = given(asked.num_particles, MOST_PARTICLES * asked.num_replicates)
        knots = yield from piloted(self.target, asked.num_leapfrog, num_draws)
        chosen = budget(self.target, knots)
        self.settings = dataclasses.replace(
            asked,
            num_particles=given(asked.num_particles, chosen.num_particles * asked.num_replicates),
            target_ess=given(asked.target_ess, chosen.target_ess),
        )
        return knots

    def needs_mixing(self, outcome: Outcome) -> bool:
        """The mean of widely scattered Z rests on its few largest terms."""
        spread = outcome.diagnostics["replicate_log_evidence"]
        return super().needs_mixing(outcome) or (np.isfinite(spread).all() and spread.std() > 0.6)

    def is_fair_part(self, states: list[Any]) -> bool:
        """A replicate that finds no likelihood ends at once, and so beats any deadline."""
        return all(state.kept for state in states)

    def replicates(self, plan: Any, first: int, count: int, mixing: float) -> Annealing:
        total, parts = self.settings.num_particles, self.settings.num_replicates
        counts = [
            population.share_out(total, parts, k % parts) for k in range(first, first + count)
        ]
        plan = Plan(plan, _slowed(self.settings.target_ess, mixing))
        return forward_replicates(
            self.target, plan, counts, self._group_size, population.draw_prior
        )

    @property
    def _group_size(self) -> int:
        """That of the reverse replicates, which are fewer. Both then share their compiled code."""
        total, parts = self.settings.num_particles, self.settings.num_replicates
        return population.group_size(self.target, math.gcd(parts, parts // 2), total // parts)

    def judge(self, plan: Any, states: list[Replicate], mixing: float) -> Rounds[Outcome]:
        counts = [len(state.weights) for state in states]
        if not any(state.kept for state in states):
            raise population.nothing_found(sum(counts), sum(state.num_nans for state in states))
        plan = Plan(knots := plan, _slowed(self.settings.target_ess, mixing))
        reverse = self._reverse.setdefault(mixing, [])
        # Each that goes back is one block of the moves, whose code is compiled already.
        size = even_size(counts[0], population.block_size(self.target))
        if more := max(2, len(states) // 2, sum(counts) // 4 // size) - len(reverse):
            reverse += yield reverse_replicates(
                self.target, plan, [size] * more, self._group_size, states
            )
        tuned = {
            "num_particles": sum(counts),
            "num_replicates": len(states),
            "target_ess": _slowed(self.settings.target_ess, mixing),
            "num_leapfrog": round(np.mean([knot.tuning.num_steps for knot in knots])),
        }
        outcome = dataclasses.replace(smc_outcome(self.target, plan, states, reverse), tuned=tuned)
        is_ample = (
            self.settings.num_leapfrog is None
            and plan.target_ess >= USUAL_ESS
            and sum(counts) >= FEWEST_PARTICLES * NUM_REPLICATES
        )
        effort = Effort(_PILOT_BLOCK, len(states), mixing, is_ample)
        return (yield from self._basins.checked(outcome, pooled(states)[0].position, effort))


def _slowed(target_ess: float, factor: float) -> float:
    """The setting that gives so many times the stages."""
    return math.pow(target_ess, factor**-2)
