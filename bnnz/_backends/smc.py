"""Sequential Monte Carlo with adaptive tempering."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from bnnz._backends import population, requirements
from bnnz._backends.base import Backend, Outcome, Sampler, given
from bnnz._backends.moves.metric import initial_whitener
from bnnz._backends.smc_step import Island, Particles, Stages, first_increment, temper
from bnnz._core.errors import require_count, require_fraction
from bnnz._diagnostics import evidence
from bnnz._target.target import Target, map_points

_MIN_PARTICLES = 8  # in one replicate
_REMEDY = "Raise target_ess toward 1, or raise num_leapfrog or num_particles."


@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC(Backend):
    """Sequential Monte Carlo, which raises the likelihood's power from 0 to 1.

    At each stage the particles are reweighted, resampled if need be, and moved by one Hamiltonian
    trajectory. They are shared out among independent replicates, whose scatter gives the error.
    None leaves a setting to bnnz; `Result.backend` shows its choice.

    Args:
        num_particles: The particles in all replicates together, rounded up to an even number.
        num_replicates: The independent runs, at least two.
        target_ess: The share of the effective sample size that one stage keeps. Nearer to 1
            means more and smaller stages.
        num_leapfrog: The steps in one trajectory.

    Reference:
        Zhou, Johansen and Aston (2016), Toward automatic model comparison.
    """

    num_particles: int | None = None
    num_replicates: int | None = None
    target_ess: float | None = None
    num_leapfrog: int | None = None

    def __post_init__(self) -> None:
        require_count("num_replicates", self.num_replicates, 2, optional=True)
        least = _MIN_PARTICLES * (self.num_replicates or 2)
        require_count("num_particles", self.num_particles, least, optional=True)
        require_fraction("target_ess", self.target_ess, optional=True)
        require_count("num_leapfrog", self.num_leapfrog, optional=True)

    def _prepare(self, target: Target) -> "_SMCSampler":
        requirements.require_evidence(target)
        requirements.require_gradient(target)
        num_particles = given(self.num_particles, 128 * given(self.num_replicates, 8))
        settings = SMC(
            num_particles=num_particles + num_particles % 2,
            num_replicates=given(self.num_replicates, min(8, 2 * max(1, num_particles // 128))),
            target_ess=given(self.target_ess, 0.99),
            num_leapfrog=given(self.num_leapfrog, round(2.5 * math.sqrt(target.dimension)) + 2),
        )
        return _SMCSampler(settings, target)


class _Replicate(NamedTuple):
    particles: Particles
    num_nans: int
    log_evidence: np.ndarray  # of each island
    power: float = 0.0
    variance: float = 0.0  # of the islands' mean, if the moves mixed perfectly
    acceptance: tuple[float, ...] = ()
    posterior: Stages | None = None  # the stages that followed the arrival at power 1


class _SMCSampler(Sampler[_Replicate]):
    settings: SMC

    def __init__(self, settings: SMC, target: Target) -> None:
        self.settings, self.target = settings, target
        self.num_lanes = given(settings.num_replicates, 0)
        self.num_particles = given(settings.num_particles, 0)

    def start(self, lane: int, key: jax.Array) -> _Replicate:
        key, draw_key = jax.random.split(key)
        count = population.share_out(self.num_particles // 2, self.num_lanes, lane)
        points, num_nans = population.draw_prior(self.target, draw_key, 2 * count)
        points = jax.tree.map(lambda array: array.reshape(2, count, *array.shape[1:]), points)
        dtype = points.position.dtype
        islands = Island(
            points=points,
            log_weights=np.full((2, count), -math.log(count), dtype),
            whitener=np.stack([initial_whitener(position) for position in points.position]),
            step_size=np.full(2, 0.3, dtype),
        )
        increment = first_increment(points.log_likelihood, self.settings.target_ess)
        particles = Particles(islands, np.zeros((), dtype), increment, key)
        log_evidence = np.where(np.isfinite(points.log_likelihood).any(axis=1), 0.0, -np.inf)
        return _Replicate(jax.device_put(particles), num_nans, log_evidence)

    def advance(self, state: _Replicate) -> _Replicate:
        particles, stages = temper(
            self.target, state.particles, self.settings.target_ess, self.settings.num_leapfrog
        )
        stages = jax.device_get(stages)
        increments = np.diff(stages.power.astype(np.float64), axis=0, prepend=state.power)
        gained = np.sum(increments * stages.peak + stages.log_gain, axis=0)
        return _Replicate(
            particles=particles,
            num_nans=state.num_nans + int(stages.num_nans.sum()),
            power=float(stages.power[-1, 0]),
            log_evidence=state.log_evidence + gained,
            variance=state.variance + float(stages.variance.sum()) / 4,
            acceptance=(*state.acceptance, *stages.acceptance.mean(axis=1).tolist()),
            posterior=stages if state.power == 1 else None,
        )

    def progress(self, state: _Replicate) -> float:
        if np.isneginf(state.log_evidence).all() or state.posterior is not None:
            return 1.0
        if state.power == 0:
            return 0.0
        # Once the likelihood dominates, each stage raises the power by a steady factor.
        spread = math.sqrt(1 / given(self.settings.target_ess, 0) - 1)
        to_come = -math.log(state.power) * math.sqrt(0.3 * self.target.dimension) / spread
        return len(state.acceptance) / (len(state.acceptance) + to_come + 8)

    def finish(self, states: Sequence[_Replicate]) -> Outcome:
        num_nans = sum(state.num_nans for state in states)
        ends = [(state.log_evidence, state.posterior) for state in states if state.posterior]
        if not ends:
            raise population.nothing_found(self.num_particles, num_nans)
        replicates = logsumexp([state.log_evidence for state in states], axis=1) - math.log(2)
        log_evidence = float(logsumexp(replicates) - math.log(len(states)))
        position = np.concatenate(
            [end.position.reshape(-1, self.target.dimension) for _, end in ends]
        )
        log_likelihood = np.concatenate(
            [end.log_likelihood.ravel() for _, end in ends], dtype=float
        )
        weights = softmax(
            np.concatenate([(z[:, None] + end.log_weights).ravel() for z, end in ends])
        )
        ideal_error = math.sqrt(sum(state.variance for state in states)) / len(states)
        acceptance = min(evidence.worst_tenth(np.array(state.acceptance)) for state in states)
        return Outcome(
            points=map_points(Target.values, self.target, position),
            log_likelihood=log_likelihood,
            weights=weights,
            log_evidence=log_evidence,
            log_evidence_error=max(ideal_error, evidence.scatter(replicates)),
            diagnostics={
                "kl_divergence": evidence.kl_divergence(log_likelihood, weights, log_evidence),
                # The last stages hold the same particles, which count once.
                "effective_sample_size": evidence.effective_size(weights) / len(ends[0][1].power),
                "replicate_log_evidence": replicates,
                "num_stages": max(len(state.acceptance) for state in states),
                "acceptance": acceptance,
                "num_nans": num_nans,
            },
            checks=(
                evidence.check_replicates(replicates, ideal_error, _REMEDY),
                evidence.check_acceptance(acceptance, "Try Nested(moves='slice')."),
                evidence.check_nans(num_nans),
                evidence.check_precision(log_likelihood, weights, position.dtype),
            ),
        )
