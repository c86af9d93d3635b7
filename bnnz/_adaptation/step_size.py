"""The step-size controller, and the goals that each kernel sets for it."""

from typing import Any, NamedTuple

import numpy as np

from bnnz._kernels.isokinetic import Tuning

# The target acceptance rates of isokinetic moves. Near a discontinuity of the likelihood, small
# steps raise the acceptance rate only because they hardly move. The target is therefore lower for a
# trajectory whose whitened length is under `_SHORT`.
_ACCEPTANCE, _SHORT_ACCEPTANCE, _SHORT = 0.82, 0.55, 2
_CHANCE = 0.15  # by how much the acceptance rate of 32 points may fall short by chance
_LONGEST_ISOKINETIC = 1.5  # in whitened units: a longer step would cross a whole standard normal
# A huge step bounces straight back to its own contour, and is accepted though it explores nothing.
# Half of such steps land inside the contour, so more than half are required to.
_REFLECTIVE_ACCEPTANCE, _INSIDE = 0.45, 0.6
_SLICE_ACCEPTANCE = 0.3  # of single evaluations


class Goal(NamedTuple):
    """A statistic that falls as the step grows, its target value, and the controller's gain."""

    observed: Any
    wanted: float
    gain: float = 1.0


def adapted(step_size: Any, *goals: Goal, largest: float = np.inf) -> Any:
    """The step times exp(gain * (observed - wanted)), for the goal that makes it shortest."""
    change = np.min([goal.gain * (goal.observed - goal.wanted) for goal in goals], axis=0)
    return np.minimum(step_size * np.exp(change), largest)


def for_isokinetic(tuning: Tuning, accepted: np.ndarray) -> float:
    """Return the next step size: noise moves it slowly, a significantly low acceptance at once."""
    wanted = _ACCEPTANCE if tuning.num_steps * tuning.step_size >= _SHORT else _SHORT_ACCEPTANCE
    goals = Goal(accepted.mean(), wanted, 0.5), Goal(accepted.mean(), wanted - _CHANCE, 3.0)
    return float(adapted(tuning.step_size, *goals, largest=_LONGEST_ISOKINETIC))


def for_reflective(step_size: float, acceptance: float, inside: float) -> float:
    """Return the next step size, from the acceptance rate and the fraction inside the contour."""
    goals = Goal(acceptance, _REFLECTIVE_ACCEPTANCE), Goal(inside, _INSIDE, 2.0)
    return float(adapted(step_size, *goals))


def for_slice(width: float, acceptance: float) -> float:
    """Return the next width of the slice sampler's initial interval."""
    return float(adapted(width, Goal(acceptance, _SLICE_ACCEPTANCE, 2.0)))
