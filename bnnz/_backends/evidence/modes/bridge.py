"""The mass of one mode's region, by sequential Monte Carlo from its Student-t to the posterior."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends import rounding
from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.annealing import Replicate
from bnnz._backends.evidence.effort import Aim
from bnnz._backends.evidence.modes.exploration import evaluated, long_steps
from bnnz._backends.evidence.modes.student import log_spherical
from bnnz._backends.evidence.modes.survey import Survey
from bnnz._backends.evidence.plan import Knot
from bnnz._backends.evidence.smc.replicates import pooled
from bnnz._backends.evidence.smc.tempering import Effort, Tempering
from bnnz._core.errors import SamplingError
from bnnz._diagnostics import evidence
from bnnz._diagnostics.directions import log_mean
from bnnz._kernels.population import Points, times
from bnnz._model.execution import Sites
from bnnz._target.target import Target, Values

_EFFORT = Effort(num_particles=256, num_replicates=8, target_ess=0.997)
# The Student-t is far too thin along a mode's curved ridges. They open only as 1 - beta nears zero,
# which a pilot's few particles do not foresee, and long trajectories are needed to fill them.
_LAST_BETAS = 1 - 0.7 ** np.arange(3, 17)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bridge(Target):
    """A target in a Student-t's scores. Their density is its prior, and the rest its likelihood."""

    student: Any = None
    log_volume: Any = None

    def densities(self, position: Any) -> tuple[jax.Array, jax.Array]:
        log_start = log_spherical(jnp.sum(position**2), self.dimension)
        return log_start, sum(super().densities(position)) + self.log_volume - log_start

    def _visit(self, position: Any) -> tuple[Sites, Values, jax.Array]:
        return super()._visit(self.student.centre + times(position, self.student.root))


class ModeSampler(Tempering):
    """Its outcome is that of the region: its log mass, with all its copies, and points in it."""

    def __init__(self, survey: Survey, number: int, aim: Aim) -> None:
        self.survey, self.number, self.student = survey, number, survey.modes[number].student
        student, log_volume = jax.device_put((self.student, self.student.log_volume))
        bridge = _Bridge(**vars(survey.target), student=student, log_volume=log_volume)
        super().__init__(_EFFORT, bridge, aim)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Points, int]:
        return evaluated(self.target, self.student.draw_scores(rng, count)), 0

    def plan(self) -> Rounds[tuple[Knot, ...]]:
        knots = yield from super().plan()
        betas = [knot.beta for knot in knots]

        def at(beta: float) -> Knot:
            tuning, time = knots[np.searchsorted(betas, beta)][1:]
            num_steps = max(tuning.num_steps, long_steps(self.target, tuning.step_size))
            return Knot(beta, tuning._replace(num_steps=num_steps), time)

        return tuple(map(at, np.union1d(betas, _LAST_BETAS).tolist()))

    def judge(self, plan: Any, states: list[Replicate], mixing: float) -> Rounds[Outcome]:
        whole = yield from super().judge(plan, states, mixing)
        scores, weights = pooled(states)
        position = self.student.placed(scores.position)
        weights = weights * self.survey.holds(self.number, position)
        if not (share := float(weights.sum())):
            raise SamplingError("No particle ended in the mode's region.")
        ends = np.cumsum([len(state.kept) * len(state.weights) for state in states])[:-1]
        with np.errstate(divide="ignore"):
            masses = np.log([len(states) * part.sum() for part in np.split(weights, ends)])
        shift = log_mean(masses) + self.survey.log_copies
        shift -= rounding.prior_shift(self.survey.target, position)
        assert whole.log_evidence is not None and whole.log_evidence_error is not None
        # Forward annealing errs low and reverse annealing high, so the truth lies between.
        lead = max(0.0, -log_mean(-whole.diagnostics["reverse_log_evidence"]) - whole.log_evidence)
        error = math.hypot(max(whole.log_evidence_error, evidence.scatter(masses)), lead)
        return dataclasses.replace(
            whole,
            log_likelihood=evaluated(self.survey.target, position).log_likelihood.astype(float),
            weights=weights / share,
            log_evidence=whole.log_evidence + shift,
            log_evidence_error=error,
        ).adding(
            [],
            upper_log_evidence=whole.diagnostics["upper_log_evidence"] + shift,
            effective_sample_size=whole.diagnostics["effective_sample_size"] * share,
        )
