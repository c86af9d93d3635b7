"""The course of sequential Monte Carlo: a pilot, replicates forward, and half as many back."""

import dataclasses
import math
from typing import Any

import numpy as np

from bnnz._backends.base import Outcome, Rounds, given
from bnnz._backends.evidence.annealing import Annealing, Replicate
from bnnz._backends.evidence.effort import Aim, Replicated
from bnnz._backends.evidence.pilot import piloted
from bnnz._backends.evidence.plan import Knot, Plan
from bnnz._backends.evidence.smc.budget import (
    MOST_PARTICLES,
    budget,
)
from bnnz._backends.evidence.smc.outcome import MIXING_CHECKS, smc_outcome
from bnnz._backends.evidence.smc.replicates import (
    forward_replicates,
    reverse_replicates,
)
from bnnz._compile.blocks import even_size
from bnnz._kernels import population
from bnnz._kernels.population import Points
from bnnz._target.target import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effort:
    """The settings of a run that no user sees. They are as for `SMC`."""

    num_particles: int
    num_replicates: int
    target_ess: float
    num_leapfrog: None = None
    target_error: None = None
    time_limit: None = None


class Tempering(Replicated):
    """Its settings are an `SMC` or an `Effort`."""

    mixing_checks = MIXING_CHECKS

    def __init__(self, settings: Any, target: Target, aim: Aim) -> None:
        self.settings, self.target, self.aim = settings, target, aim
        self._reverse: dict[float, list[Replicate]] = {}  # by the factor on the stages

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Points, int]:
        """Points at beta = 0, and the number of them whose likelihood is NaN."""
        return population.draw_prior(self.target, rng, count)

    def plan(self) -> Rounds[tuple[Knot, ...]]:
        asked = self.settings
        num_draws = given(asked.num_particles, MOST_PARTICLES * asked.num_replicates)
        knots = yield from piloted(self.target, self.draw, asked.num_leapfrog, num_draws)
        chosen = budget(self.target, self.draw, knots)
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
        plan = Plan(plan, slowed(self.settings.target_ess, mixing))
        return forward_replicates(self.target, plan, counts, self._group_size, self.draw)

    @property
    def _group_size(self) -> int:
        """That of the reverse replicates, which are fewer. Both then share their compiled code."""
        total, parts = self.settings.num_particles, self.settings.num_replicates
        return population.group_size(self.target, math.gcd(parts, parts // 2), total // parts)

    def judge(self, plan: Any, states: list[Replicate], mixing: float) -> Rounds[Outcome]:
        counts = [len(state.weights) for state in states]
        if not any(state.kept for state in states):
            raise population.nothing_found(sum(counts), sum(state.num_nans for state in states))
        plan = Plan(knots := plan, slowed(self.settings.target_ess, mixing))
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
            "target_ess": slowed(self.settings.target_ess, mixing),
            "num_leapfrog": round(np.mean([knot.tuning.num_steps for knot in knots])),
        }
        return dataclasses.replace(smc_outcome(self.target, plan, states, reverse), tuned=tuned)


def slowed(target_ess: float, factor: float) -> float:
    """The setting that gives so many times the stages."""
    return math.pow(target_ess, factor**-2)
