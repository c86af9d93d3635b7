"""The particles and the stages that a default run gets, from what its pilot met."""

import math
from typing import NamedTuple

import numpy as np

from bnnz._backends.evidence.plan import SPREAD, Knot, division, ess_for
from bnnz._compile.options import on_accelerator
from bnnz._kernels.population import Draw
from bnnz._target.target import Target

FEWEST_PARTICLES, MOST_PARTICLES = 8, 128  # in one replicate: fewer would not vectorise
NUM_REPLICATES = 8
USUAL_ESS = 0.98
# Time plus a multiple of the variance is least if the error goes as the fourth root of the work
# that an error of 1 takes. This is the error to plan for at this work, and the most at any. The
# pilot misses the slowest moves between modes, so a network's real error is up to twice as large.
_ERROR, _WORK, _MOST_ERROR = 0.06, 1.2e8, 0.3
_OVERHEAD = 4000  # a gradient's work is its dimension times its rows, plus this
# A longer autocorrelation time than this is a sign of such modes, whose masses need more stages
# rather than more particles.
_QUICK = 3
_ACCELERATOR_FACTOR = 16  # on the particles, which there cost little


class Budget(NamedTuple):
    """`num_particles` is that of one replicate."""

    num_particles: int
    target_ess: float


def budget(target: Target, draw: Draw, knots: tuple[Knot, ...]) -> Budget:
    """It rests on counts and never on the clock, so that the seed fixes the result."""
    variance, usual = SPREAD * len(knots), division(USUAL_ESS)
    num_gradients = sum(knot.tuning.num_steps for knot in knots)
    work = variance * num_gradients * (target.dimension * len(target.x) + _OVERHEAD)
    error = min(_ERROR * (work / _WORK) ** 0.25, _MOST_ERROR)
    # One replicate's particles, times the stages that it makes of each of the pilot's.
    effort = min(variance / error**2 / NUM_REPLICATES, MOST_PARTICLES * usual)
    time = float(np.quantile([knot.autocorrelation_time for knot in knots], 0.8))
    count = _power_of_two(effort / usual / max(1.0, time / _QUICK) ** 2)
    fewest = FEWEST_PARTICLES * knots[0].tuning.whitener.ndim  # a matrix product needs more
    count = max(count, _enough_to_start(draw, fewest))
    ess = 1 - float(f"{1 - ess_for(effort / count):.2g}")
    return Budget(count * (_ACCELERATOR_FACTOR if on_accelerator() else 1), max(USUAL_ESS, ess))


def _enough_to_start(draw: Draw, wanted: int) -> int:
    """The draws from the prior among which about so many have any likelihood."""
    points, _ = draw(np.random.default_rng(0), MOST_PARTICLES)
    found = max(int(np.isfinite(points.log_likelihood).sum()), wanted)
    return _power_of_two(wanted * MOST_PARTICLES / found)


def _power_of_two(number: float) -> int:
    """The nearest, so that few shapes are compiled."""
    return 1 << max(0, round(math.log2(number)))
