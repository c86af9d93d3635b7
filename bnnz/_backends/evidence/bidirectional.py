"""Annealed importance sampling, forward from the prior and in reverse from the posterior."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bnnz._backends.base import Rounds
from bnnz._backends.evidence.annealing import Annealing, Replicate
from bnnz._backends.evidence.pilot import piloted
from bnnz._backends.evidence.plan import Plan
from bnnz._kernels import isokinetic, population
from bnnz._kernels.population import Points
from bnnz._target.target import Target


class Work(NamedTuple):
    """The work of each chain: the sum over stages of log-likelihood times the increase in beta.

    The mean of exp(forward) estimates Z, and the mean of exp(-reverse) estimates 1 / Z.

    Attributes:
        burn_in: The reverse chains' log-likelihoods, at the start and after each burn-in move.
    """

    forward: np.ndarray
    reverse: np.ndarray
    burn_in: np.ndarray
    num_nans: int


def annealed_both_ways(target: Target, starts: np.ndarray, target_ess: float) -> Rounds[Work]:
    """Run a pilot, and then one forward and one reverse chain for each of the `starts`."""
    draw = partial(population.draw_prior, target)
    plan = Plan((yield from piloted(target, draw, None, len(starts))), target_ess)
    blocks = np.array_split(starts, max(2, math.ceil(len(starts) / population.block_size(target))))

    def at(block: np.ndarray, _: np.random.Generator) -> tuple[Points, int]:
        return isokinetic.stand(target, block, plan.knot(0).tuning.whitener)[0], 0

    from_prior = [partial(draw, count=len(block)) for block in blocks]
    forward = yield Annealing(plan.forward(target), from_prior, span=0.45, resamples=False)
    num_burn_in = max(8, plan.num_stages // 5)
    path = plan.reverse(target, to_stage=0, num_burn_in=num_burn_in)
    reverse = yield Annealing(path, [partial(at, b) for b in blocks], span=1.0, resamples=False)
    return Work(
        _log_ratios(forward),
        -_log_ratios(reverse),
        np.concatenate([state.settling[: 1 + num_burn_in] for state in reverse], axis=1),
        sum(state.num_nans for state in (*forward, *reverse)),
    )


def _log_ratios(states: Sequence[Replicate]) -> np.ndarray:
    """Each chain's own estimate of the log ratio of the normalising constants."""
    return np.concatenate(
        [s.log_evidence + s.log_weights + math.log(len(s.log_weights)) for s in states]
    )
