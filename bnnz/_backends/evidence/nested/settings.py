"""Batched nested sampling."""

import dataclasses
import math
from typing import Any

import numpy as np

from bnnz._backends import requirements
from bnnz._backends.base import Backend, Outcome, Rounds, Traits, given
from bnnz._backends.evidence import nested_run
from bnnz._backends.evidence.drift import with_drift
from bnnz._backends.evidence.effort import Aim, Replicated, aim_of, require_precision
from bnnz._backends.evidence.modes.estimation import ModeStage
from bnnz._backends.evidence.nested.replicates import Replicates, merge
from bnnz._backends.evidence.nested.step import Moves, batch_size, first_live
from bnnz._compile.options import on_accelerator
from bnnz._core.errors import require_choice, require_count
from bnnz._core.records import stored_as
from bnnz._diagnostics import evidence
from bnnz._kernels import hyperparameters, population
from bnnz._target.target import Target

_MIN_LIVE = 4  # in one replicate
_FEWEST_AMPLE = 400  # with fewer live points than this, a failed check calls for more of them.
# Above this dimension hyperparameters are the slowest to move. They then get moves of their own,
# and the trajectories rescale the weights further along with them.
_MANY_WEIGHTS, _CENTRING = 64, 0.75


@stored_as("Nested")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Nested(Backend):
    """Nested sampling that replaces half of the live points in each iteration.

    It estimates the evidence (marginal likelihood) and the posterior. The live points are divided
    among independent replicates, which run on separate cores and are merged at the end.

    bnnz chooses any setting that is left as None, and `Result.backend` shows the values it chose.

    Args:
        num_live: The total number of live points in all the replicates. The error of log Z is
            inversely proportional to its square root.
        num_replicates: The number of independent runs, at least two. Their scatter is used to check
            the reported error.
        moves: How new live points are drawn: "gradient" for trajectories that reflect off the
            likelihood contour, or "slice" for slice sampling. The default is "gradient" if the
            likelihood has a finite, nonzero gradient.
        num_moves: The number of trajectories, or of slice moves, for each new live point. Too few
            moves bias the evidence.
        num_steps: The number of steps in one trajectory. Slice moves do not use it.
        target_error: A target for the standard error of log Z. The run spends more effort than the
            other settings specify, until the error is at most this and the checks of mixing pass.
        time_limit: The number of seconds after which to give up on `target_error`. The initial run
            always finishes. With a limit, the result depends on the speed of the machine.

    Reference:
        Skilling (2006), Nested sampling for general Bayesian computation.
    """

    num_live: int | None = None
    num_replicates: int | None = None
    moves: str | None = None
    num_moves: int | None = None
    num_steps: int | None = None
    target_error: float | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        require_precision(self.target_error, self.time_limit)
        require_count("num_replicates", self.num_replicates, 2, optional=True)
        require_count(
            "num_live", self.num_live, _MIN_LIVE * (self.num_replicates or 2), optional=True
        )
        require_count("num_moves", self.num_moves, optional=True)
        require_count("num_steps", self.num_steps, optional=True)
        if self.moves is not None:
            require_choice("moves", self.moves, ("gradient", "slice"))

    def _traits(self) -> Traits:
        return Traits(gives_evidence=True, retempers=True, needs_gradient=self.moves == "gradient")

    def _require(self, target: Target) -> None:
        """Do nothing: the traits cover every requirement, and `_sampler` would compile moves."""

    def _with_effort(self, resolved: Any, factor: int) -> "Nested":
        more, slower = nested_run.split_effort(factor)
        return dataclasses.replace(
            resolved,
            num_live=more * resolved.num_live,
            num_replicates=more * resolved.num_replicates,
            num_moves=slower * resolved.num_moves,
            target_error=None,
            time_limit=None,
        )

    def _sizes(self) -> tuple[int, int]:
        each = 4000 if on_accelerator() else 250
        num_live = given(self.num_live, each * given(self.num_replicates, 4))
        return num_live, given(self.num_replicates, 2 * max(1, num_live // (2 * each)))

    def _memory(self, target: Target) -> dict[str, float]:
        num_live, num_replicates = self._sizes()
        ranks = 3 * batch_size(num_live // num_replicates) ** 2  # of the insertion test
        return {
            "num_live" if self.num_live else "num_replicates": nested_run.dead_bytes(
                target, num_live
            )
            + ranks,
        }

    def _device_memory(self, target: Target) -> dict[str, float]:
        return {"the number of rows": population.block_bytes(target)}

    def _sampler(self, target: Target) -> "_NestedSampler":
        num_live, num_replicates = self._sizes()
        moves = self.moves
        names = (
            hyperparameters.find(target)
            if moves != "slice" and target.dimension > _MANY_WEIGHTS
            else ()
        )
        target = dataclasses.replace(target, centring=_CENTRING) if names else target
        if moves is None:
            count = population.share_out(num_live, num_replicates, 0)
            moves = "gradient" if _gradients_serve(target, count, names) else "slice"
        num_steps = round(3 * math.sqrt(target.dimension)) + 2
        # Short trajectories need to be more numerous: in 14 dimensions, six bias log Z upward by
        # 0.07.
        num_trajectories = int(np.clip(math.ceil(120 / num_steps), 6, 12))
        num_moves = num_trajectories if moves == "gradient" else 5 * target.dimension + 5
        settings = dataclasses.replace(
            self,
            num_live=num_live,
            num_replicates=num_replicates,
            moves=moves,
            num_moves=given(self.num_moves, num_moves),
            num_steps=given(self.num_steps, num_steps),
        )
        is_ample = (
            num_live >= _FEWEST_AMPLE
            and given(settings.num_moves, 0) >= num_moves
            and given(settings.num_steps, 0) >= num_steps
        )
        names = names if moves == "gradient" else ()
        return _NestedSampler(settings, target, names, aim_of(self), is_ample)


def _gradients_serve(target: Target, count: int, names: tuple[str, ...]) -> bool:
    if not requirements.is_differentiable(target):
        return False
    points, _ = population.draw_prior(target, np.random.default_rng(0), count)
    slopes = first_live(target, points, Moves(True, names)).slopes.likelihood
    slopes = slopes[np.isfinite(points.log_likelihood)]
    return bool(len(slopes) and np.mean(np.isfinite(slopes).all(1) & slopes.any(1)) > 0.9)


class _NestedSampler(Replicated):
    mixing_checks = ("replicates", "drift", "travel", "insertion")

    def __init__(
        self, settings: Nested, target: Target, names: tuple[str, ...], aim: Aim, is_ample: bool
    ) -> None:
        self.settings, self.target, self.names, self.aim = settings, target, names, aim
        self.modes, self.is_ample = (
            ModeStage(target, settings.target_error, settings.time_limit),
            is_ample,
        )

    def needs_mixing(self, outcome: Outcome) -> bool:
        """More replicates reduce the scatter, but not the downward bias of the merged run."""
        spread = evidence.scatter(outcome.diagnostics["replicate_log_evidence"])
        assert outcome.contours is not None and outcome.log_evidence_error is not None
        is_short = outcome.log_evidence_error > 1.5 * max(spread, outcome.contours.error())
        return is_short or super().needs_mixing(outcome)

    def replicates(self, plan: None, first: int, count: int, mixing: float) -> Replicates:
        total, parts = self.settings.num_live, self.settings.num_replicates
        return Replicates(
            self.target,
            [population.share_out(total, parts, k % parts) for k in range(first, first + count)],
            Moves(
                self.settings.moves == "gradient",
                self.names,
                round(mixing * self.settings.num_moves),
                self.settings.num_steps,
            ),
        )

    def judge(self, plan: None, states: list[Any], mixing: float) -> Rounds[Outcome]:
        outcome, position = merge(self.target, states)
        tuned = {
            "num_live": sum(len(state.levels) for state in states),
            "num_replicates": len(states),
            "num_moves": round(mixing * self.settings.num_moves),
        }
        outcome = dataclasses.replace(outcome, tuned=tuned)
        outcome = yield from with_drift(self.target, outcome, position, nested_run.REMEDY)
        return (yield from self.modes.completed(outcome, position, self.is_ample))
