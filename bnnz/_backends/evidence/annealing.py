"""Annealed importance sampling along a plan, from the prior to the posterior and back."""

from typing import NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Round, Rounds, host_seed
from bnnz._backends.evidence.pilot import piloted
from bnnz._backends.evidence.plan import Plan
from bnnz._backends.kernels import isokinetic, population
from bnnz._backends.kernels.population import Points
from bnnz._target.target import Target


class Chains(NamedTuple):
    """Independent chains. `work` is each one's sum of log-likelihood times rise of beta.

    `course` lists the stages still to come. `burn_in` holds the log-likelihoods of reverse chains
    from their start until they leave the posterior.
    """

    points: Points
    work: np.ndarray
    course: np.ndarray
    reverse: bool
    seed: int
    burn_in: tuple[np.ndarray, ...] = ()
    num_nans: int = 0


def annealed_both_ways(
    target: Target, starts: np.ndarray, target_ess: float
) -> Rounds[list[Chains]]:
    """A pilot, and then as many chains each way as there are positions to come back from."""
    knots = yield from piloted(target, None, len(starts))
    blocks = np.array_split(starts, -(-len(starts) // population.block_size(target)))
    return (yield Annealing(target, Plan(knots, target_ess), blocks))


class Annealing(Round[Chains]):
    """Even replicates run forward from the prior, and odd ones back, each from one of `starts`.

    Both make the same move at each beta. So the mean of exp(work) is Z going forward, and the mean
    of exp(-work) is 1/Z in reverse.
    """

    def __init__(self, target: Target, plan: Plan, starts: list[np.ndarray]) -> None:
        self.target, self.plan, self.starts = target, plan, starts
        self.num_replicates, last = 2 * len(starts), plan.num_stages
        self.num_burn_in = max(8, last // 5)
        forward = np.arange(1, last + 1)
        self.courses = forward, np.concatenate([np.full(self.num_burn_in, last + 1), forward[::-1]])

    def start(self, replicate: int, key: jax.Array) -> Chains:
        seed, starts, reverse = host_seed(key), self.starts[replicate // 2], bool(replicate % 2)
        if reverse:
            points, _ = isokinetic.stand(self.target, starts, self.plan.knot(0).tuning.whitener)
            burn_in = (points.log_likelihood,)
            return Chains(points, np.zeros(len(starts)), self.courses[1], True, seed, burn_in)
        points, nans = population.draw_prior(self.target, np.random.default_rng(seed), len(starts))
        return Chains(points, np.zeros(len(starts)), self.courses[0], False, seed, (), nans)

    def advance(self, state: Chains) -> Chains:
        """Forward, a stage weighs and then moves. In reverse it moves and then weighs."""
        stage, betas = state.course[0], self.plan.betas
        rng = np.random.default_rng([state.seed, len(state.course)])
        burning = stage > self.plan.num_stages
        beta = 1.0 if burning else betas[stage]
        moved = isokinetic.move(self.target, rng, state.points, beta, self.plan.knot(stage).tuning)
        weighed = (moved.points if state.reverse else state.points).log_likelihood
        return state._replace(
            points=moved.points,
            work=state.work + (0 if burning else (beta - betas[stage - 1]) * weighed.astype(float)),
            course=state.course[1:],
            burn_in=(*state.burn_in, weighed) if burning else state.burn_in,
            num_nans=state.num_nans + moved.num_nans,
        )

    def progress(self, state: Chains) -> float:
        return 1 - len(state.course) / len(self.courses[state.reverse])
