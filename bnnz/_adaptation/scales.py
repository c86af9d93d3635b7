"""The tuning of the moves of a hierarchical prior's hyperparameters."""

from typing import NamedTuple

import numpy as np

from bnnz._adaptation.curvature import Curvature
from bnnz._adaptation.step_size import Goal, adapted
from bnnz._kernels.hyperparameters import Feedback

_FIRST_STEP, _LONGEST_STEP = 0.01, 0.6  # in conditional standard deviations
_ACCEPTANCE, _LEAST_GAIN = 0.75, 0.3
# The least fraction of a gradient that counts, so that a chain which has not moved keeps a finite
# step.
_LEAST_SHARE = 0.1


def fluctuation(gradient: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """The part of a chain's gradient that measures curvature, from its change between two moves.

    At equilibrium its mean square equals that of the gradient. Far from equilibrium the gradient is
    mostly a constant term, and using it would give the shortest steps to the chain that has
    farthest to go.
    """
    return np.hypot((gradient - previous) / 2**0.5, _LEAST_SHARE * gradient)


class ScaleTuning(NamedTuple):
    """A step size for each move, and each hyperparameter's mean squared gradient in that move."""

    step_size: np.ndarray
    mass: Curvature

    @classmethod
    def first(cls, size: int, shape: tuple[int, ...] = ()) -> "ScaleTuning":
        """Cautious steps for an array of moves of this shape, each of `size` hyperparameters."""
        return cls(np.full(shape, _FIRST_STEP), Curvature(np.ones((*shape, size))))

    @property
    def steps(self) -> np.ndarray:
        """Each hyperparameter's own step."""
        return self.step_size[..., None] / np.sqrt(self.mass.mean + np.finfo(np.float32).tiny)

    def updated(self, feedback: Feedback, weight: float) -> "ScaleTuning":
        """Return the tuning after moves whose gradients get this weight in the running mean."""
        goal = Goal(feedback.acceptance, _ACCEPTANCE, max(_LEAST_GAIN, 10 * weight))
        step_size = adapted(self.step_size, goal, largest=_LONGEST_STEP)
        return ScaleTuning(np.asarray(step_size), self.mass.adding(feedback.gradient, weight))
