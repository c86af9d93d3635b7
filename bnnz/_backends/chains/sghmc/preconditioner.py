"""The state of an SGHMC chain, and what a preconditioner does to it."""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from bnnz._backends.chains import checks
from bnnz._backends.chains.schedules import Cycles
from bnnz._kernels.langevin import Phase, step_size
from bnnz._model.execution import random_key_data
from bnnz._target import batches
from bnnz._target.target import Target, Values

# The largest factor by which one survey raises the step size. A step that suits one flat region
# could make the chain diverge in the next steep one, and a chain at a high temperature meets many
# of both.
_ANNEALING_GROWTH, _BURN_IN_GROWTH = 1.1, 2.0
_RECOVERY = 1.2  # the factor on `caution` at each survey, so that four surveys undo one divergence.


class Chain(NamedTuple):
    """One chain after `step` steps.

    Attributes:
        stiffest: The direction of the greatest curvature, at the last survey.
        centre: The reference point of the configurational temperature, which is where the last
            burn-in cycle ended.
        caution: A factor on the stable step, which a divergence halves.
        readings: Each cycle's kinetic and configurational temperatures, by tensor.
    """

    phase: Phase
    seed: int
    stiffest: Values
    centre: Values
    step: int = 0
    step_size: float = math.inf
    caution: float = 1.0
    next_survey: int = 0
    num_trajectories: int = 0
    num_divergent: int = 0
    readings: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    draws: tuple[np.ndarray, ...] = ()

    def randomness(self, stream: int, count: int, size: int, num_rows: int) -> tuple[Any, Any]:
        """Key data for the noise, and the rows, of `count` batches of this size."""
        rng = np.random.default_rng([self.seed, stream, self.num_trajectories, 1])
        rows = batches.batch_rows(self.seed + stream, num_rows, size, self.step, count)
        return random_key_data(rng, count), rows


class Preconditioner(abc.ABC):
    """Sets a chain's masses and step size from surveys of the potential.

    A survey measures the curvature and the gradient noise at the chain's position.

    Attributes:
        first_wait, least_wait: The steps between surveys at the start, where the potential changes
            fastest, and later, if an epoch is shorter than that.
        most_chunk: The most steps between two checks of stability.
        block_size: The number of rows that a step processes at a time, or None for all of them.
        when_given: What a remedy must tell the user to set along with a learning rate.
    """

    first_wait, least_wait = 10, 250
    most_chunk = math.inf
    block_size: int | None = None
    when_given = ""

    def __init__(self, settings: Any, target: Target, cycles: Cycles) -> None:
        self.settings, self.target, self.cycles = settings, target, cycles
        self.sizes, self.decay = checks.tensor_sizes(target), settings.momentum_decay
        self.unit_step = step_size(settings.integrator, 1.0, self.decay, target.num_rows)

    @abc.abstractmethod
    def surveyed(self, state: Chain, target: Target) -> Chain:
        """Return the chain with new masses and step size, where the settings and stage allow."""

    @abc.abstractmethod
    def tunes_step(self, state: Chain) -> bool:
        """Whether the step is the preconditioner's to choose, and not the user's."""

    def first_shapes(self, position: Values) -> Values | None:
        """The `shapes` of a new chain's phase."""
        return None

    def step_of_unit_rate(self, phase: Phase) -> float:
        """The step size that a learning rate of 1 stands for."""
        return self.unit_step

    def is_calm(self, state: Chain, phase: Phase) -> bool:
        """Whether to keep the steps that led to `phase`, on grounds other than their energy."""
        return True

    def next_survey(self, step: int) -> int:
        """Return the step of the next survey: once an epoch, sooner at first, and at each stage.

        Adapting the step size during sampling would bias the chain, so there are no surveys then
        unless the preconditioner is "adaptive".
        """
        cycles = self.cycles
        wait = max(self.least_wait, self.target.num_rows // self.settings.batch_size)
        if step >= cycles.first_sampling_step:
            return step + wait if self.settings.preconditioner == "adaptive" else cycles.num_steps
        is_annealing = step < cycles.first_burn_in_step
        end = cycles.first_burn_in_step if is_annealing else cycles.first_sampling_step
        return min(step + min(wait, self.first_wait + step // 2), end)

    def with_step(self, state: Chain, wanted: float) -> Chain:
        """Return the chain with this step size, or the nearest that one survey may raise it to."""
        is_annealing = state.step < self.cycles.first_burn_in_step
        growth = _ANNEALING_GROWTH if is_annealing else _BURN_IN_GROWTH
        step = min(wanted, growth * state.step_size)
        return state._replace(step_size=step, caution=min(1.0, _RECOVERY * state.caution))
