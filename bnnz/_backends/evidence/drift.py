"""Move a nested run's posterior draws further, to see whether they stay where they are.

A run that misjudges the prior mass inside its contours puts the posterior at the wrong
likelihood. Exact Hamiltonian moves then carry the draws to the right one.

A metric learned from the very points that it moves makes the moves inexact: in 156 dimensions it
raises the log-likelihood of true draws by 4. So each half of the draws moves in the other's metric.
"""

from typing import NamedTuple

import jax
import numpy as np

from bnnz._adaptation.dense import Dense
from bnnz._adaptation.step_size import for_isokinetic
from bnnz._backends import requirements
from bnnz._backends.base import Outcome, Round, Rounds, host_seed
from bnnz._compile.blocks import join
from bnnz._diagnostics import mixing
from bnnz._kernels import isokinetic, population
from bnnz._kernels.isokinetic import Tuning
from bnnz._kernels.population import Points
from bnnz._target.target import Target

_HALF_SIZE = 64  # the same as in the search for modes, so that both use the same compiled moves.
_NUM_MOVES = 24
_LENGTH = 3.0


class _Walkers(NamedTuple):
    halves: tuple[Points, ...]
    metrics: tuple[Dense, ...]  # the metric that each half has learned
    step_size: float
    seed: int
    log_likelihood: tuple[np.ndarray, ...]


def with_drift(
    target: Target, outcome: Outcome, position: np.ndarray, remedy: str
) -> Rounds[Outcome]:
    """Add the check `drift` to a nested run's outcome, if the model has a gradient."""
    assert outcome.weights is not None and outcome.contours is not None
    if not requirements.is_differentiable(target):
        return outcome
    (state,) = yield _Walk(target, position, outcome.weights)
    traces = np.array(state.log_likelihood)
    weights = np.full(traces.shape[1], 1 / traces.shape[1])
    drift = mixing.measure_drift(traces, weights, outcome.contours.mean_error())
    return outcome.adding([mixing.check_drift(drift, remedy)], drift=drift.shift)


class _Walk(Round[_Walkers]):
    num_replicates, span = 1, 0.5

    def __init__(self, target: Target, position: np.ndarray, weights: np.ndarray) -> None:
        self.target, self.position, self.weights = target, position, weights

    def start(self, replicate: int, key: jax.Array) -> _Walkers:
        rng = np.random.default_rng(seed := host_seed(key))
        halves, metrics = zip(*(self._new_half(rng) for _ in range(2)), strict=True)
        return _Walkers(halves, metrics, 0.2, seed, (join(halves).log_likelihood,))

    def _new_half(self, rng: np.random.Generator) -> tuple[Points, Dense]:
        position = self.position[population.resample(self.weights, _HALF_SIZE, rng)]
        metric = Dense.first(position)
        points, gradient = isokinetic.stand(self.target, position, metric.whitener)
        return points, metric.narrowed(gradient)

    def advance(self, state: _Walkers) -> _Walkers:
        rng = np.random.default_rng([state.seed, len(state.log_likelihood)])
        num_steps = isokinetic.steps_for(_LENGTH, state.step_size, self.target.dimension)
        halves, metrics, accepted = [], [], []
        for half, own, other in zip(state.halves, state.metrics, state.metrics[::-1], strict=True):
            tuning = Tuning(other.whitener, state.step_size, num_steps)
            moved = isokinetic.move(self.target, rng, half, 1.0, tuning)
            halves.append(moved.points)
            metrics.append(own.updated(moved.gradient[moved.accepted]))
            accepted.append(moved.accepted)
        return state._replace(
            halves=tuple(halves),
            metrics=tuple(metrics),
            step_size=for_isokinetic(tuning, np.concatenate(accepted)),
            log_likelihood=(*state.log_likelihood, join(halves).log_likelihood),
        )

    def progress(self, state: _Walkers) -> float:
        return (len(state.log_likelihood) - 1) / _NUM_MOVES
