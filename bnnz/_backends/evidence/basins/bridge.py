"""Anneal from a Student-t distribution at a peak to the posterior.

In theory that gives all of Z. In practice the particles stay in the basin, and give its mass.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from bnnz._adaptation.dense import Dense
from bnnz._adaptation.step_size import for_isokinetic
from bnnz._backends.base import Round, Rounds, host_seed
from bnnz._backends.evidence.annealing import Replicate, are_uneven
from bnnz._backends.evidence.basins.search import Settled, climbed, measured
from bnnz._backends.evidence.pilot import increment
from bnnz._backends.evidence.plan import SPREAD, Knot, Plan
from bnnz._backends.evidence.smc.replicates import forward_replicates, reverse_replicates
from bnnz._compile.blocks import in_blocks, take
from bnnz._kernels import isokinetic, population
from bnnz._kernels.isokinetic import Tuning
from bnnz._kernels.population import Points, times
from bnnz._model.execution import Sites
from bnnz._target.target import Target, Values

_SIZE = 16  # of every population here, so that one move is compiled
_NUM_CLIMBS, _CLIMB_RATE, _DIFFERENCE = 100, 0.3, 0.1  # the last two in a basin's widths
# A basin's long, curved ridges need long trajectories, and a start with heavy tails.
_LENGTH, _FREEDOM = 12.0, 30
_AUTOCORRELATION = 2.0
_LEAST_RISE = 5e-4  # of beta, so that a scout ends
# Of what is left of the way. A basin's far reaches open only near the end, unseen by few particles.
_MOST_SHARE = 0.25
_STAGES_PER_METRIC = 3  # a plan holds every one
_NUM_KEPT = 6  # a scout's moves at the posterior, whose points outline the basin


class Peak(NamedTuple):
    """The normal `centre + z @ root` for a standard normal z, and Laplace's log mass."""

    centre: np.ndarray
    root: np.ndarray
    log_mass: float

    def placed(self, scores: np.ndarray) -> np.ndarray:
        return self.centre + scores @ self.root


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bridge(Target):
    """A target in a peak's scores z. Their Student-t is its prior, and the rest its likelihood."""

    centre: Any = None
    root: Any = None
    log_volume: Any = None

    @classmethod
    def at_peak(cls, target: Target, peak: Peak) -> "Bridge":
        own = peak.centre, peak.root, np.linalg.slogdet(peak.root)[1].astype(peak.root.dtype)
        inherited = (getattr(target, field.name) for field in dataclasses.fields(target))
        return cls(*inherited, *jax.device_put(own))

    def densities(self, position: Any) -> tuple[jax.Array, jax.Array]:
        power, half = (_FREEDOM + self.dimension) / 2, _FREEDOM / 2
        log_scale = math.lgamma(power) - math.lgamma(half)
        log_scale -= self.dimension / 2 * math.log(_FREEDOM * math.pi)
        log_start = log_scale - power * jnp.log1p(jnp.sum(position**2) / _FREEDOM)
        return log_start, sum(super().densities(position)) + self.log_volume - log_start

    def _visit(self, position: Any) -> tuple[Sites, Values, jax.Array]:
        return super()._visit(self.centre + times(position, self.root))


def peaks_near(target: Target, settled: Settled, position: np.ndarray, size: int) -> list[Peak]:
    """Each point's peak. It is no wider than the prior, and any upward curvature counts as down."""
    steps, scale, found = np.diag(_DIFFERENCE * settled.widths), settled.prior_widths, []
    for centre in climbed(target, position, _CLIMB_RATE * settled.widths, _NUM_CLIMBS).position:
        around = centre + np.concatenate([steps, -steps, 0 * steps[:1]])
        points, force = in_blocks(partial(measured, target), around, size)
        ahead, behind = np.split(force[:-1].astype(float), 2)
        hessian = (behind - ahead) / (2 * np.diag(steps)[:, None]) * np.outer(scale, scale)
        height = float(points.log_prior[-1] + points.log_likelihood[-1])
        if np.isfinite(hessian).all() and math.isfinite(height):
            curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
            root = (axes / np.sqrt(np.maximum(abs(curvature), 1))).T * scale
            volume = np.linalg.slogdet(root)[1] + target.dimension * math.log(2 * math.pi) / 2
            found.append(Peak(centre, root.astype(centre.dtype), height + volume))
    return found


class Scout(NamedTuple):
    """A quick run that adapts as it goes. Its mass is rough, and its stages plan the real runs."""

    number: int
    points: Points
    log_weights: np.ndarray
    seed: int
    metric: Dense
    step_size: float = 0.5
    knots: tuple[Knot, ...] = ()
    kept: tuple[np.ndarray, ...] = ()

    @property
    def log_mass(self) -> float:
        return float(logsumexp(self.log_weights) - math.log(_SIZE))


class Scouts(Round[Scout]):
    """One for each bridge."""

    span = 0.1

    def __init__(self, bridges: list[Bridge]) -> None:
        self.bridges, self.num_replicates = bridges, len(bridges)

    def start(self, replicate: int, key: jax.Array) -> Scout:
        rng = np.random.default_rng(seed := host_seed(key))
        points, _ = _drawn(self.bridges[replicate], rng, _SIZE)
        found = np.flatnonzero(np.isfinite(points.log_likelihood))
        metric = Dense(np.eye(points.position.shape[1], dtype=points.position.dtype))
        if not len(found):
            return Scout(replicate, points, np.full(_SIZE, -np.inf), seed, metric)
        log_weights = np.full(_SIZE, math.log(len(found) / _SIZE))
        return Scout(replicate, take(points, np.resize(found, _SIZE)), log_weights, seed, metric)

    def advance(self, state: Scout) -> Scout:
        rng = np.random.default_rng([state.seed, len(state.knots), len(state.kept)])
        bridge, points = self.bridges[state.number], state.points
        last, ratios = state.knots[-1].beta if state.knots else 0.0, points.log_likelihood
        spread, ratios = SPREAD / _AUTOCORRELATION, ratios.astype(float)
        rise = increment(ratios, softmax(state.log_weights), spread, last or 1.0)
        rise = min(max(rise, _LEAST_RISE * last), _MOST_SHARE * (1 - last) + _LEAST_RISE)
        beta = min(1.0, last + rise)
        state = state._replace(log_weights=state.log_weights + (beta - last) * ratios)
        weights = softmax(state.log_weights)
        if are_uneven(weights):
            points = take(points, population.resample(weights, _SIZE, rng))
            state = state._replace(log_weights=np.full(_SIZE, state.log_mass))
        num_steps = isokinetic.steps_for(_LENGTH, state.step_size, bridge.dimension)
        is_renewed = len(state.knots) % _STAGES_PER_METRIC == 0
        whitener = state.metric.whitener if is_renewed else state.knots[-1].tuning.whitener
        tuning = Tuning(whitener, state.step_size, num_steps)
        moved = isokinetic.move(bridge, rng, points, beta, tuning)
        knot = Knot(beta, tuning, _AUTOCORRELATION)
        return state._replace(
            points=moved.points,
            metric=state.metric.updated(moved.gradient[moved.accepted]),
            step_size=for_isokinetic(tuning, moved.accepted),
            knots=(*state.knots, knot) if last < 1 else state.knots,
            kept=(*state.kept, moved.points.position) if beta == 1 else (),
        )

    def progress(self, state: Scout) -> float:
        if state.log_mass == -math.inf:
            return 1.0
        return (state.knots[-1].beta + len(state.kept)) / (1 + _NUM_KEPT) if state.knots else 0.0


def crossed(
    bridge: Bridge, plan: Plan, count: int
) -> Rounds[tuple[list[Replicate], list[Replicate]]]:
    """So many replicates forward, by a fixed plan and so with no bias, and half as many back."""
    replicates = forward_replicates(bridge, plan, [_SIZE] * count, 1, _drawn)
    replicates.span = 0.2  # other basins may follow
    forward = yield replicates
    if not any(state.kept for state in forward):
        return forward, []
    return forward, (yield reverse_replicates(bridge, plan, [_SIZE] * (count // 2), 1, forward))


def _drawn(bridge: Target, rng: np.random.Generator, count: int) -> tuple[Points, int]:
    start = stats.multivariate_t(np.zeros(bridge.dimension), df=_FREEDOM)
    scores = start.rvs(count, random_state=rng).astype(jnp.result_type(float))
    return measured(bridge, scores)[0], 0
