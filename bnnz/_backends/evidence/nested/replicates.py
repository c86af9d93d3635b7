"""Run the replicates of `Nested`, and merge them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Outcome, Round, host_seed
from bnnz._backends.evidence import nested_run
from bnnz._backends.evidence.nested.step import Dead, Live, Moves, batch_size, first_live, iterate
from bnnz._compile.blocks import join, take
from bnnz._diagnostics import evidence, mixing
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._kernels import population
from bnnz._target.target import Target, map_points

# Once the live points hold less than this share of the evidence, the moves are no longer checked.
# They hardly matter by then, and they can stall on a low-dimensional peak that is too narrow for
# float32.
_JUDGED_SHARE = 0.02
_STOPS = {
    "converged": "The run stopped when the live points held under "
    f"{nested_run.TOLERANCE:.1%} of the evidence.",
    "plateau": "The run stopped because the live points reached a plateau of the likelihood, "
    "with none above it. A region of higher likelihood would have been missed if it was too "
    "small for any live point to land in.",
}


class Replicate(NamedTuple):
    """A nested run in progress. `depth` and `log_evidence` serve only to stop it."""

    live: Live
    num_nans: int
    seed: int
    dead: tuple[Dead, ...] = ()
    acceptance: tuple[float, ...] = ()
    jump_distance: tuple[float, ...] = ()
    depth: float = 0.0
    log_evidence: float = -math.inf

    @property
    def levels(self) -> np.ndarray:
        """The live log-likelihoods, sorted, in float64."""
        return np.sort(self.live.points.log_likelihood.astype(np.float64))

    @property
    def log_share(self) -> float:
        """The log of the live points' evidence over the dead points'."""
        log_mean = float(np.logaddexp.reduce(self.levels)) - math.log(len(self.live.birth))
        return log_mean - self.depth - self.log_evidence

    @property
    def stop_reason(self) -> str | None:
        levels = self.levels
        if levels[batch_size(len(levels)) - 1] == levels[-1]:
            return "plateau"
        return "converged" if self.log_share < math.log(nested_run.TOLERANCE) else None

    def all_points(self) -> Dead:
        """The dead points and the final live ones."""
        live = Dead(self.live.points.position, self.live.points.log_likelihood, self.live.birth)
        return join([*self.dead, live])


class Replicates(Round[Replicate]):
    """One replicate for each count of live points."""

    span = 0.95

    def __init__(self, target: Target, counts: Sequence[int], moves: Moves) -> None:
        self.target, self.counts, self.num_replicates = target, counts, len(counts)
        self.moves = moves

    def start(self, replicate: int, key: jax.Array) -> Replicate:
        rng = np.random.default_rng(seed := host_seed(key))
        points, num_nans = population.draw_prior(self.target, rng, self.counts[replicate])
        return Replicate(first_live(self.target, points, self.moves), num_nans, seed)

    def advance(self, state: Replicate) -> Replicate:
        rng = np.random.default_rng([state.seed, len(state.dead) + 1])
        live, dead, moved = iterate(self.target, rng, state.live, self.moves)
        num_live = len(live.birth) - np.arange(len(dead.death))
        depths = state.depth + np.cumsum(1 / num_live)
        gained = np.logaddexp.reduce(dead.death - depths - np.log(num_live))
        judged = [moved] if state.log_share > math.log(_JUDGED_SHARE) else []
        return Replicate(
            live=live,
            num_nans=state.num_nans + int(moved.num_nans.sum()),
            seed=state.seed,
            dead=(*state.dead, dead),
            acceptance=(*state.acceptance, *(float(m.acceptance.mean()) for m in judged)),
            jump_distance=(*state.jump_distance, *(float(m.jump_distance.mean()) for m in judged)),
            depth=float(depths[-1]),
            log_evidence=float(np.logaddexp(state.log_evidence, gained)),
        )

    def progress(self, state: Replicate) -> float:
        if state.stop_reason:
            return 1.0
        return nested_run.estimate_progress(
            state.levels, state.depth, state.log_share, self.target.dimension
        )


def merge(target: Target, states: Sequence[Replicate]) -> tuple[Outcome, np.ndarray]:
    """The replicates as one run, and the positions of its points."""
    runs = [state.all_points() for state in states]
    replicate = np.repeat(np.arange(len(runs)), [len(run.death) for run in runs])
    merged, num_nans = join(runs), sum(state.num_nans for state in states)
    (position, death, birth), replicate = take(
        (merged, replicate), np.argsort(merged.death, kind="stable")
    )
    if death[-1] == -np.inf:
        raise population.nothing_found(len(death), num_nans)
    acceptance = min(mixing.worst_tenth(state.acceptance) for state in states)
    jump_distance = float(np.mean([mixing.worst_tenth(state.jump_distance) for state in states]))
    reason = "plateau" if any(state.stop_reason == "plateau" for state in states) else "converged"
    outcome = nested_run.nested_outcome(
        map_points(Target.values, target, position),
        Contours(death.astype(np.float64), birth.astype(np.float64), replicate),
        diagnostics={
            "stop_reason": reason,
            "acceptance": acceptance,
            "travel": jump_distance,
            "num_nans": num_nans,
        },
        checks=(
            Check("stop", True, max(state.depth for state in states), _STOPS[reason], ""),
            mixing.check_jump_distance(jump_distance, 0.5, "Raise num_moves."),
            mixing.check_acceptance(
                acceptance,
                "Try the other kind of moves: Nested(moves='slice') or Nested(moves='gradient').",
            ),
            evidence.check_nans(num_nans),
        ),
        remedy=nested_run.REMEDY,
    )
    return outcome, position
