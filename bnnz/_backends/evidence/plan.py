"""The stages of a tempered run, which are fixed before it starts."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bnnz._backends.evidence.annealing import Stage
from bnnz._kernels.isokinetic import Tuning
from bnnz._target.target import Target

SPREAD = 0.14  # the variance that a stage of the pilot adds to a particle's log weight
# The most that a stage of reverse annealing may divide beta by. From 2 on, its weights can have an
# infinite variance.
_MOST_RATIO = 1.5


class Knot(NamedTuple):
    """One stage of the pilot run.

    `beta` is the inverse temperature of the likelihood, and `autocorrelation_time` is the number of
    moves that it takes there to get an independent log-likelihood.
    """

    beta: float
    tuning: Tuning
    autocorrelation_time: float


class Plan:
    """The pilot's stages, divided so that each keeps `target_ess` of the effective sample size.

    A plan for reverse annealing has the same first stage, and divides any later one that is steep.
    """

    def __init__(self, knots: tuple[Knot, ...], target_ess: float, *, back: bool = False) -> None:
        ends = [0.0, *(knot.beta for knot in knots)]
        count = math.ceil(len(knots) * division(target_ess))
        even = np.interp(np.linspace(0, len(knots), count + 1), np.arange(len(ends)), ends)
        self.knots, self.target_ess = knots, target_ess
        self.betas = np.array([*even[:2], *_gentle(even[1:])]) if back else even
        self.num_stages = len(self.betas) - 1
        self._places = np.searchsorted(ends[1:], self.betas)

    def forward(self, target: Target) -> list[Stage]:
        """The path from beta = 0 to the posterior."""
        later = zip(self.betas[1:], map(self.knot, range(1, len(self.betas))), strict=True)
        return [Stage(target, 0.0)] + [
            Stage(target, beta, knot.tuning, knot.autocorrelation_time) for beta, knot in later
        ]

    def reverse(self, target: Target, to_stage: int, num_burn_in: int = 0) -> list[Stage]:
        """The reverse annealing path from the posterior to a stage, with the forward moves."""
        stages = self.forward(target)[to_stage:][::-1]
        path = [stages[0]] * (2 + num_burn_in)
        # A step between two stages has the autocorrelation time of the colder one, either way.
        path += [
            warmer._replace(autocorrelation_time=colder.autocorrelation_time)
            for colder, warmer in pairwise(stages)
        ]
        return [*path[:-1], path[-1]._replace(tuning=None)]

    def knot(self, stage: int) -> Knot:
        """The knot for the move at `betas[stage]`."""
        return self.knots[self._places[stage]]


def division(target_ess: float) -> float:
    """The number of stages into which this `target_ess` divides each stage of the pilot."""
    return math.sqrt(SPREAD / -math.log(target_ess))


def ess_for(division: float) -> float:
    """The inverse of `division`."""
    return math.exp(-SPREAD / division**2)


def _gentle(betas: np.ndarray) -> Iterator[float]:
    for low, high in pairwise(betas):
        if high > _MOST_RATIO * low:
            count = math.ceil(math.log(high / low, _MOST_RATIO))
            yield from np.geomspace(low, high, count + 1)[1:-1]
        yield high
