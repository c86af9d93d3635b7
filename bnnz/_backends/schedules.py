"""The step sizes and temperatures of a cyclical run."""

import dataclasses

import numpy as np

SCHEDULES = ("cosine", "constant")


@dataclasses.dataclass(frozen=True)
class Cycles:
    """Burn-in cycles, then sampling cycles, each of which ends in a draw.

    Burn-in runs at the full step and at temperature 0, except that the temperature rises linearly
    over its last cycle (Wenzel et al. 2020).
    """

    length: int
    num_burn_in: int
    num_sampling: int
    schedule: str

    @property
    def first_sampling_step(self) -> int:
        return self.length * self.num_burn_in

    @property
    def num_steps(self) -> int:
        return self.length * (self.num_burn_in + self.num_sampling)

    def factor(self, steps: np.ndarray) -> np.ndarray:
        """The share of the full step size at these step numbers."""
        falling = (steps >= self.first_sampling_step) & (self.schedule == "cosine")
        return np.where(falling, (1 + np.cos(np.pi * (steps % self.length) / self.length)) / 2, 1.0)

    def warmth(self, steps: np.ndarray) -> np.ndarray:
        """The share of the temperature at these step numbers."""
        return np.clip((steps + 1 - self.first_sampling_step) / self.length + 1, 0.0, 1.0)
