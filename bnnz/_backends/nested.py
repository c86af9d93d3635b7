"""Batched nested sampling."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bnnz._backends import nested_run, population, requirements
from bnnz._backends.base import Backend, Outcome, Sampler, given
from bnnz._backends.moves.metric import initial_whitener
from bnnz._backends.nested_step import Dead, Live, batch_size, iterate, slopes_at
from bnnz._core.errors import require_choice, require_count
from bnnz._diagnostics import evidence
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target, map_points

_MIN_LIVE = 4  # in one replicate
_STOPS = {
    "converged": f"The live points held under {nested_run.TOLERANCE:.1%} of the evidence.",
    "plateau": "The live points reached a plateau of the likelihood, with none above it.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nested(Backend):
    """Nested sampling, which replaces a quarter of the live points at a time.

    The live points are shared out among independent replicates, which run on separate cores and
    are merged at the end. None leaves a setting to bnnz; `Result.backend` shows its choice.

    Args:
        num_live: The live points in all replicates together. The error falls as its square root.
        num_replicates: The independent runs, at least two, whose scatter checks the error.
        moves: "gradient" for trajectories that bounce off the likelihood contour, or "slice".
            By default gradient moves are used if the likelihood has a finite gradient that is
            not zero.
        num_moves: The trajectories, or slice moves, that make one new live point. Too few bias
            the evidence.
        num_steps: The steps in one trajectory. Slice moves do not use it.

    Reference:
        Skilling (2006), Nested sampling for general Bayesian computation.
    """

    num_live: int | None = None
    num_replicates: int | None = None
    moves: str | None = None
    num_moves: int | None = None
    num_steps: int | None = None

    def __post_init__(self) -> None:
        require_count("num_replicates", self.num_replicates, 2, optional=True)
        require_count(
            "num_live", self.num_live, _MIN_LIVE * (self.num_replicates or 2), optional=True
        )
        require_count("num_moves", self.num_moves, optional=True)
        require_count("num_steps", self.num_steps, optional=True)
        if self.moves is not None:
            require_choice("moves", self.moves, ("gradient", "slice"))

    def _prepare(self, target: Target) -> "_NestedSampler":
        requirements.require_evidence(target)
        num_live = given(self.num_live, 250 * given(self.num_replicates, 4))
        num_replicates = given(self.num_replicates, 2 * max(1, num_live // 500))
        moves = self.moves
        if moves == "gradient":
            requirements.require_gradient(target)
        elif moves is None:
            count = population.share_out(num_live, num_replicates, 0)
            moves = "gradient" if _gradients_serve(target, count) else "slice"
        settings = Nested(
            num_live=num_live,
            num_replicates=num_replicates,
            moves=moves,
            num_moves=given(self.num_moves, 8 if moves == "gradient" else 5 * target.dimension + 5),
            num_steps=given(self.num_steps, round(3 * math.sqrt(target.dimension)) + 2),
        )
        return _NestedSampler(settings, target)


def _gradients_serve(target: Target, count: int) -> bool:
    if not requirements.is_differentiable(target):
        return False
    points, _ = population.draw_prior(target, jax.random.key(0), count)
    slopes = np.asarray(slopes_at(target, points.position).likelihood)
    slopes = slopes[np.isfinite(points.log_likelihood)]
    return bool(len(slopes) and np.mean(np.isfinite(slopes).all(1) & slopes.any(1)) > 0.9)


class _Replicate(NamedTuple):
    live: Live
    levels: np.ndarray  # the live log-likelihoods, sorted, in float64
    num_nans: int
    dead: tuple[Dead, ...] = ()
    acceptance: tuple[float, ...] = ()
    depth: float = 0.0  # this and the running evidence serve only to stop the run
    log_evidence: float = -math.inf

    @property
    def log_share(self) -> float:
        """The log of the live points' evidence over the dead points'."""
        log_mean = float(np.logaddexp.reduce(self.levels)) - math.log(len(self.levels))
        return log_mean - self.depth - self.log_evidence

    @property
    def stop_reason(self) -> str | None:
        if self.levels[batch_size(len(self.levels)) - 1] == self.levels[-1]:
            return "plateau"
        return "converged" if self.log_share < math.log(nested_run.TOLERANCE) else None

    def all_points(self) -> Dead:
        """The dead points and the final live ones."""
        live = Dead(self.live.points.position, self.live.points.log_likelihood, self.live.birth)
        return _join([*self.dead, live])


class _NestedSampler(Sampler[_Replicate]):
    settings: Nested

    def __init__(self, settings: Nested, target: Target) -> None:
        self.settings, self.target = settings, target
        self.num_lanes, self.num_live = (
            given(settings.num_replicates, 0),
            given(settings.num_live, 0),
        )

    def start(self, lane: int, key: jax.Array) -> _Replicate:
        key, draw_key = jax.random.split(key)
        count = population.share_out(self.num_live, self.num_lanes, lane)
        points, num_nans = population.draw_prior(self.target, draw_key, count)
        gradient = self.settings.moves == "gradient"
        live = Live(
            points=points,
            slopes=slopes_at(self.target, points.position) if gradient else None,
            birth=np.full_like(points.log_likelihood, np.nan),
            whitener=initial_whitener(points.position) if gradient else None,
            step_size=np.asarray(0.3 if gradient else 1.0, points.position.dtype),
            key=key,
        )
        return _Replicate(jax.device_put(live), _levels(live), num_nans)

    def advance(self, state: _Replicate) -> _Replicate:
        live, *rest = iterate(
            self.target, state.live, self.settings.num_moves, self.settings.num_steps
        )
        dead, acceptance, num_nans = jax.device_get(rest)
        num_live = len(state.levels) - np.arange(len(dead.death))
        depths = state.depth + np.cumsum(1 / num_live)
        gained = np.logaddexp.reduce(dead.death - depths - np.log(num_live))
        return _Replicate(
            live=live,
            levels=_levels(live),
            num_nans=state.num_nans + int(num_nans),
            dead=(*state.dead, dead),
            acceptance=(*state.acceptance, float(acceptance)),
            depth=float(depths[-1]),
            log_evidence=float(np.logaddexp(state.log_evidence, gained)),
        )

    def progress(self, state: _Replicate) -> float:
        if state.stop_reason:
            return 1.0
        return nested_run.estimate_progress(
            state.levels, state.depth, state.log_share, self.target.dimension
        )

    def finish(self, states: Sequence[_Replicate]) -> Outcome:
        runs = [state.all_points() for state in states]
        replicate = np.repeat(np.arange(len(runs)), [len(run.death) for run in runs])
        merged, num_nans = _join(runs), sum(state.num_nans for state in states)
        (position, death, birth), replicate = population.take(
            (merged, replicate), np.argsort(merged.death, kind="stable")
        )
        if death[-1] == -np.inf:
            raise population.nothing_found(self.num_live, num_nans)
        acceptance = min(evidence.worst_tenth(np.array(state.acceptance)) for state in states)
        reason = "plateau" if any(s.stop_reason == "plateau" for s in states) else "converged"
        return nested_run.nested_outcome(
            map_points(Target.values, self.target, position),
            Contours(death.astype(np.float64), birth.astype(np.float64), replicate),
            diagnostics={"stop_reason": reason, "acceptance": acceptance, "num_nans": num_nans},
            checks=(
                Check("stop", True, max(state.depth for state in states), _STOPS[reason], ""),
                evidence.check_acceptance(acceptance, "Try the other kind of moves."),
                evidence.check_nans(num_nans),
            ),
            remedy=nested_run.REMEDY,
        )


def _levels(live: Live) -> np.ndarray:
    return np.sort(np.asarray(live.points.log_likelihood, np.float64))


def _join(parts: Sequence[Dead]) -> Dead:
    return Dead(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))
