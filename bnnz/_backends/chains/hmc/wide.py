"""HMC for a large hierarchical model: isokinetic trajectories, each with an accept step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bnnz._adaptation.step_size import Goal
from bnnz._backends.base import Outcome
from bnnz._backends.chains import checks
from bnnz._backends.chains.groups import ChainGroups, Group, Reading
from bnnz._backends.chains.hmc.run import DIVERGENCE, check_divergences
from bnnz._backends.chains.schedules import annealed
from bnnz._diagnostics.evidence import check_nans
from bnnz._kernels.microcanonical import Moved
from bnnz._target.target import Target

_HASTE = 4  # while the target anneals, trajectories are this many times shorter


class WideHMC(ChainGroups):
    settings: Any

    def __init__(self, settings: Any, target: Target) -> None:
        self.settings, length = settings, settings.num_leapfrog
        warmup = np.full(settings.num_warmup, length)
        warmup[: settings._num_annealing] = -(-length // _HASTE)
        sampling = [length] * settings.num_draws
        super().__init__(target, settings.num_chains, warmup.tolist(), sampling, 1, 0)

    def persistence(self, num_steps: int) -> float:
        return 0.0

    def step_factor(self, rng: np.random.Generator) -> np.ndarray:
        """Jitter the step, to avoid periodic orbits and to let short steps leave stiff regions."""
        return rng.uniform(0.5, 1.5, self.size)

    def target_at(self, iteration: int) -> Target:
        return annealed(self.target, (iteration + 1) / max(1, self.settings._num_annealing))

    def judge(self, moved: Moved, rng: np.random.Generator) -> Reading:
        acceptance = np.exp(-np.maximum(moved.energy_error, 0))
        is_kept = rng.random(self.size) < acceptance
        return Reading(is_kept, moved.energy_error > DIVERGENCE, moved.met_nan, acceptance)

    def goal(self, reading: Reading) -> Goal:
        """Aim for the target acceptance. The higher it is, the more slowly the step can grow."""
        return Goal(reading.figure, self.settings.target_acceptance)

    def finish(self, states: Sequence[Group]) -> Outcome:
        positions, table, readings = self.gather(states)
        figures = self.figures(states, readings)
        figures["acceptance"] = float(readings.figure.mean())
        figures["sample_stats"] = checks.sample_stats(
            diverging=readings.is_divergent > 0, acceptance_rate=readings.figure
        )
        own = (
            check_divergences(figures["num_divergences"], readings.figure.size, self.settings),
            check_nans(figures["num_nans"]),
        )
        return checks.chain_outcome(self.target, self.settings, positions, table, figures, own)
