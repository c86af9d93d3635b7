"""The replicates of tempered sequential Monte Carlo, which follow a pilot's plan both ways."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import softmax

from bnnz._backends.evidence.annealing import Annealing, Replicate
from bnnz._backends.evidence.plan import Plan
from bnnz._compile.blocks import join, take
from bnnz._kernels.population import Draw, Points
from bnnz._target.target import Target

# At the posterior the particles move on, for a share of the number of stages. Those of the last few
# moves are kept, or with few particles those of more.
_SETTLING, KEPT_STAGES, _KEPT_PER_REPLICATE = 0.05, 8, 256
_SPAN = 0.7  # of the progress bar's remainder, since a run may yet be repeated


def forward_replicates(
    target: Target, plan: Plan, counts: Sequence[int], group_size: int, draw: Draw
) -> Annealing:
    """From points that `draw` gives at beta = 0: one replicate for each count of particles."""
    path = plan.forward(target)
    num_settling = max(KEPT_STAGES, int(_SETTLING * plan.num_stages))
    num_kept = int(np.clip(_KEPT_PER_REPLICATE // max(counts), KEPT_STAGES, num_settling))
    path += [path[-1]] * (num_settling - num_kept) + [path[-1]._replace(is_kept=True)] * num_kept

    def start(count: int, rng: np.random.Generator) -> tuple[Points, int]:
        return draw(rng, count)

    starts = [partial(start, count) for count in counts]
    return Annealing(path, starts, span=_SPAN, group_size=group_size)


def reverse_replicates(
    target: Target, plan: Plan, counts: Sequence[int], group_size: int, forward: Sequence[Replicate]
) -> Annealing:
    """From the forward replicates' posterior back to the first stage, which cannot be undone.

    That stage drops the part of the prior that has no likelihood, or next to none.
    """
    path = Plan(plan.knots, plan.target_ess, back=True).reverse(target, to_stage=1)
    points, weights = pooled(forward)

    def start(count: int, rng: np.random.Generator) -> tuple[Points, int]:
        return take(points, rng.choice(len(weights), count, p=weights)), 0

    starts = [partial(start, count) for count in counts]
    return Annealing(path, starts, span=_SPAN, group_size=group_size)


def pooled(states: Sequence[Replicate]) -> tuple[Points, np.ndarray]:
    """The kept points of forward replicates, and weights that give each its share of Z."""
    shares = softmax([state.log_evidence for state in states])
    weights = [
        share * state.weights / len(state.kept)
        for share, state in zip(shares, states, strict=True)
        for _ in state.kept
    ]
    return join([points for state in states for points in state.kept]), np.concatenate(weights)
