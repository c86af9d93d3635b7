"""Microcanonical Langevin Monte Carlo, a fast sampler with no accept step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bnnz._adaptation.step_size import Goal
from bnnz._backends.base import MODEL_SIZE, Backend, Outcome, Sampler, Traits, given
from bnnz._backends.chains import checks
from bnnz._backends.chains.chunks import draw_bytes
from bnnz._backends.chains.groups import ChainGroups, Group, Reading
from bnnz._core.errors import require_count, require_positive
from bnnz._core.records import stored_as
from bnnz._diagnostics.evidence import check_nans
from bnnz._diagnostics.report import Check
from bnnz._kernels.microcanonical import Moved
from bnnz._target.target import Target

_NUM_DRAWS, _THINNING, _NUM_OPTIMIZER_STEPS = 100, 200, 600
# One stiff direction can account for all of the energy error, and the usual 5e-4 would then inflate
# its width by a fifth.
_ENERGY_VARIANCE = 1e-5
# The number of steps between updates of the hyperparameters is the thinning, clipped to this range.
_TRAJECTORY = (50, 100)
_FIRST_TRAJECTORIES = 60  # these grow from a few steps, while the step size is being found
_RETUNING = 5000  # the steps of warm-up that a chain needs if it starts in the posterior
# The number of steps over which the velocity decorrelates. It is long for a network, which has
# long, flat valleys to follow, and short for a small model, whose orbits keep their amplitudes
# until noise changes them.
_PERSISTENCE, _PERSISTENCE_PER_DIMENSION = 2000, 5
_DIVERGENCE = 1000  # times the wanted energy variance, at which a trajectory is undone
_ROUNDING = 2  # units in the last place
# If the energy variance exceeds `_BACK_OFF_AT` times its target, the step is multiplied by
# `_BACK_OFF`.
_BACK_OFF_AT, _BACK_OFF = 50, 0.9
# The limits on the fraction of divergent trajectories, and on the energy variance over its target.
# A factor of 100 in that variance is one of 2.2 in the step.
_MOST_DIVERGENT, _MOST_EXCESS = 0.1, 100


@stored_as("MCLMC")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MCLMC(Backend):
    """Microcanonical Langevin Monte Carlo from optimised starting points.

    This is the fastest backend for good predictions. It has no Metropolis accept step, so the draws
    are biased, and the checks vouch only for the predictions, not for the posterior.

    bnnz chooses any setting that is left as None, and `Result.backend` shows the values it chose.

    Args:
        num_chains: The number of independent chains. For a small model they run in vectorised
            groups.
        num_draws: The number of draws kept from each chain.
        thinning: The number of steps from one draw to the next. Each step takes one full-data
            gradient.
        num_warmup: The number of steps that tune each chain before sampling. The default is the
            number of sampling steps, `num_draws * thinning`.
        num_optimizer_steps: The number of Adam steps before the warm-up.
        energy_variance: The target for the variance of one step's energy error, per dimension.
            Dividing it by 8 halves the bias and shortens the steps by 30%.

    Reference:
        Robnik, De Luca, Silverstein and Seljak (2023), Microcanonical Hamiltonian Monte Carlo.
        Sommer et al. (2025), Microcanonical Langevin ensembles, for the optimised starts.
    """

    num_chains: int = 8
    num_draws: int | None = None
    thinning: int | None = None
    num_warmup: int | None = None
    num_optimizer_steps: int | None = None
    energy_variance: float | None = None

    def __post_init__(self) -> None:
        require_count("num_chains", self.num_chains)
        for name in ("num_draws", "thinning", "num_warmup"):
            require_count(name, getattr(self, name), optional=True)
        require_count("num_optimizer_steps", self.num_optimizer_steps, 0, optional=True)
        require_positive("energy_variance", self.energy_variance, optional=True)

    def _traits(self) -> Traits:
        return Traits(
            needs_gradient=True, num_chains=self.num_chains, length="num_draws", is_biased=True
        )

    def _memory(self, target: Target) -> dict[str, float]:
        draws = self.num_chains * given(self.num_draws, _NUM_DRAWS)
        steps = draws * given(self.thinning, _THINNING) + given(self.num_warmup, 0)
        return {
            f"num_draws, num_chains or {MODEL_SIZE}": draw_bytes(target, draws),
            "thinning or num_warmup": 100 * steps / max(_TRAJECTORY),  # the trajectories' readings
        }

    def _device_memory(self, target: Target) -> dict[str, float]:
        return {"the number of rows, or use backend='sghmc'": target.working_bytes(len(target.x))}

    def _warm_started(self, is_extension: bool) -> "MCLMC":
        if not is_extension:
            return dataclasses.replace(self, num_optimizer_steps=0)
        num_warmup = min(given(self.num_warmup, _RETUNING), _RETUNING)
        return dataclasses.replace(self, num_optimizer_steps=0, num_warmup=num_warmup)

    def _sampler(self, target: Target) -> Sampler:
        num_draws, thinning = given(self.num_draws, _NUM_DRAWS), given(self.thinning, _THINNING)
        settings = dataclasses.replace(
            self,
            num_draws=num_draws,
            thinning=thinning,
            num_warmup=given(self.num_warmup, num_draws * thinning),
            num_optimizer_steps=given(self.num_optimizer_steps, _NUM_OPTIMIZER_STEPS),
            energy_variance=given(self.energy_variance, _ENERGY_VARIANCE),
        )
        return _Langevin(settings, target)


class _Langevin(ChainGroups):
    settings: Any

    def __init__(self, settings: Any, target: Target) -> None:
        self.settings, self.wanted = settings, settings.energy_variance * target.dimension
        longest = int(np.clip(settings.thinning, *_TRAJECTORY))
        first = np.linspace(2, longest, _FIRST_TRAJECTORIES) ** 2 // longest + 2
        first = first[np.cumsum(first) < settings.num_warmup]
        warmup = [*first, *_trajectories(settings.num_warmup - int(first.sum()), longest)]
        draw = _trajectories(settings.thinning, longest)
        sampling, num_steps = _uneven(draw * settings.num_draws), settings.num_optimizer_steps
        super().__init__(target, settings.num_chains, warmup, sampling, len(draw), num_steps)

    def persistence(self, num_steps: int) -> float:
        span = min(_PERSISTENCE, _PERSISTENCE_PER_DIMENSION * self.target.dimension)
        return math.exp(-num_steps / span)

    def judge(self, moved: Moved, rng: np.random.Generator) -> Reading:
        # However short the step, the energy error cannot fall below the rounding error of the log
        # density.
        size = np.abs(moved.log_density) + len(self.target.x)
        wanted = self.wanted + (_ROUNDING * np.finfo(size.dtype).eps * size) ** 2
        is_stable = moved.energy_variance < _DIVERGENCE * np.maximum(wanted, 1.0)
        is_stable &= np.isfinite(moved.energy_error)
        excess = np.where(is_stable, moved.energy_variance / wanted, np.inf)
        return Reading(is_stable, ~is_stable, moved.met_nan, excess)

    def goal(self, reading: Reading) -> Goal:
        """The energy error's variance goes as the sixth power of the step."""
        return Goal(np.clip(-np.log(reading.figure) / 6, -1.0, 1.0), 0.0)

    def frozen_step(self, step_size: np.ndarray, reading: Reading) -> np.ndarray:
        """Shorten an unstable step. On noiseless data a network's fit keeps getting sharper."""
        return step_size * np.where(reading.figure > _BACK_OFF_AT, _BACK_OFF, 1.0)

    def finish(self, states: Sequence[Group]) -> Outcome:
        positions, table, readings = self.gather(states)
        figures, wanted = self.figures(states, readings), self.settings.energy_variance
        excess, share = float(np.median(readings.figure)), float(readings.is_divergent.mean())
        stable = Check(
            "energy_error",
            excess <= _MOST_EXCESS and share <= _MOST_DIVERGENT,
            excess * wanted,
            f"The variance of one step's energy error is {excess * wanted:.2g} per dimension, and "
            f"the target is {wanted:g}. {share:.0%} of the trajectories diverged.",
            f"The steps are too long. Set energy_variance={wanted / 8:.2g} and "
            f"num_warmup={2 * self.settings.num_warmup}, which takes up to twice as long. Also "
            "look for a discontinuity in the likelihood.",
        )
        figures["energy_variance"] = excess * wanted
        own = (stable, self.check_balance(states), check_nans(figures["num_nans"]))
        return checks.chain_outcome(self.target, self.settings, positions, table, figures, own)


def _trajectories(num_steps: int, longest: int) -> list[int]:
    count = math.ceil(num_steps / longest)
    return [num_steps // count + (number < num_steps % count) for number in range(count)]


def _uneven(lengths: list[int]) -> list[int]:
    """Vary the lengths by up to 50%, in a golden-ratio sequence, to avoid resonance."""
    factors = 0.5 + (np.arange(len(lengths)) * (5**0.5 - 1) / 2 + 0.5) % 1
    return np.maximum(1, np.rint(lengths * factors)).astype(int).tolist()
