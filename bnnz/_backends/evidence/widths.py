"""The evidences of successively narrower networks, from the posterior of the widest.

Each replicate keeps its own particles from one network to the next, so the scatter of the
replicates shows the accumulated error.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bnnz._adaptation.diagonal import Diagonal
from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence import narrowing
from bnnz._backends.evidence.annealing import Annealing, Replicate, Stage, equal_log_weights
from bnnz._backends.evidence.modes.estimation import ModeStage
from bnnz._backends.evidence.narrowing import BLOCK, Removal, Tune, Tuner
from bnnz._backends.evidence.smc.outcome import replicate_variance
from bnnz._backends.evidence.smc.replicates import pooled
from bnnz._compile.blocks import take
from bnnz._diagnostics import evidence, mixing
from bnnz._diagnostics.directions import Estimate, log_mean, log_mean_error
from bnnz._diagnostics.report import Check
from bnnz._kernels import population
from bnnz._kernels.population import Points
from bnnz._target.target import Target, map_points, positions_of
from bnnz._target.units import units_of

NUM_REPLICATES, _PARTICLES_EACH = 8, 16
_FIRST_TUNING, _LATER_TUNING, _NUM_KEPT = 40, 10, 4  # moves
# `_STAGES` is the number of stages for removing one of 8 units. Narrower layers mix more slowly and
# need more stages, until their modes separate. No number of stages is then enough, and the search
# for modes takes over.
_STAGES, _POWER, _FEWEST_STAGES = 250, 1.5, 16
_SEARCHED_WIDTH = 3  # up to this width, a layer has separate modes even if the checks pass.
_MOST_ERROR = 1.0  # nats, beyond which eight replicates understate their own error
_REMEDY = (
    "Raise the effort argument of compare_widths, or fit this width on its own with backend='smc'."
)


class _Lineages(NamedTuple):
    """Replicates that started from one outcome, and each one's log evidence ratio since then."""

    origin: Outcome
    states: Sequence[Replicate]
    log_ratios: np.ndarray
    variance: float = 0.0


class Narrowing:
    """Anneals through the `targets`, each one unit narrower, from the outcome of the first."""

    def __init__(self, widest: Outcome, targets: Sequence[Target], effort: float) -> None:
        self.targets, self.effort = list(targets), effort
        self.lineages, self.tuner = _set_out(widest, targets[0])

    def next_outcome(self) -> Rounds[Outcome]:
        """Remove one more unit."""
        removal = Removal(self.targets.pop(0), target := self.targets[0])
        path = yield from self._path(removal)
        starts = [partial(_resampled, state) for state in self.lineages.states]
        span, group_size = 1 / len(self.targets), BLOCK // _PARTICLES_EACH
        states = yield Annealing(path, starts, span=span, group_size=group_size)
        self.lineages = _Lineages(
            self.lineages.origin,
            states,
            self.lineages.log_ratios + [state.log_evidence for state in states],
            self.lineages.variance + replicate_variance(states),
        )
        outcome, position = _outcome(target, self.lineages)
        if min(len(layer.outgoing) for layer in units_of(target)) > _SEARCHED_WIDTH:
            finding = (
                "No search for missed modes is made while every layer has more than "
                f"{_SEARCHED_WIDTH} units."
            )
            return outcome.adding([Check("modes", True, 0.0, finding, "")])
        stage = ModeStage(target)
        outcome = yield from stage.completed(outcome, position, is_ample=self.effort >= 1)
        if stage.parts:
            self.lineages, self.tuner = _set_out(outcome, target)
        return outcome

    def _path(self, removal: Removal) -> Rounds[list[Stage]]:
        if not self.tuner.num_moves:
            (self.tuner,) = yield Tune(removal.wide, self.tuner, _FIRST_TUNING)
        wide, (width, fan_out) = self.tuner, removal.units.outgoing.shape
        (self.tuner,) = yield Tune(removal.narrow, removal.narrowed(wide), _LATER_TUNING)
        factor = (8 / width) ** _POWER if width > _SEARCHED_WIDTH else 1.0
        num_stages = max(_STAGES * factor, _FEWEST_STAGES) * fan_out**0.5
        path = removal.path(wide, self.tuner.tuning, math.ceil(self.effort * num_stages))
        return path + [path[-1]._replace(enter=None, is_kept=True)] * _NUM_KEPT


def _set_out(origin: Outcome, target: Target) -> tuple[_Lineages, Tuner]:
    rows = _some_rows(origin, NUM_REPLICATES * _PARTICLES_EACH, 0)
    points = narrowing.evaluated(target, positions_of(target, take(origin.points, rows)))
    states = [
        Replicate(take(points, own), equal_log_weights(_PARTICLES_EACH), 0.0, 0, 0)
        for own in np.arange(len(rows)).reshape(NUM_REPLICATES, -1)
    ]
    position = positions_of(target, take(origin.points, _some_rows(origin, BLOCK, 1)))
    tuner = Tuner(position, Diagonal.first(position, target.site_sizes))
    return _Lineages(origin, states, np.zeros(NUM_REPLICATES)), tuner


def _some_rows(outcome: Outcome, count: int, seed: int) -> np.ndarray:
    return outcome.some_rows(count, np.random.default_rng(seed))


def _resampled(state: Replicate, rng: np.random.Generator) -> tuple[Points, int]:
    return take(state.points, population.resample(state.weights, _PARTICLES_EACH, rng)), 0


def _outcome(target: Target, lineages: _Lineages) -> tuple[Outcome, np.ndarray]:
    """Return the outcome of the network that the replicates have reached, and its positions."""
    origin, states, log_ratios, variance = lineages
    assert origin.log_evidence is not None and origin.log_evidence_error is not None
    variance = max(variance, float(np.var(log_ratios, ddof=1)))
    ratio = Estimate(log_mean(log_ratios), log_mean_error(variance, len(states)))
    value = origin.log_evidence + ratio.value
    points, weights = pooled(
        [state._replace(log_evidence=own) for state, own in zip(states, log_ratios, strict=True)]
    )
    log_likelihood = points.log_likelihood.astype(float)
    values = map_points(narrowing.values_and_log_priors, target, points.position)
    del values[narrowing.LOG_PRIORS]
    acceptance = min(mixing.worst_tenth(state.acceptance) for state in states)
    num_nans = sum(state.num_nans for state in states)
    finding = (
        "The log evidence relative to the wider network has a standard error of "
        f"{ratio.error:.2f}, where the limit is {_MOST_ERROR:g}."
    )
    outcome = Outcome(
        points=values,
        log_likelihood=log_likelihood,
        weights=weights,
        log_evidence=value,
        log_evidence_error=math.hypot(origin.log_evidence_error, ratio.error),
        diagnostics={
            "kl_divergence": evidence.kl_divergence(log_likelihood, weights, value),
            "effective_sample_size": evidence.effective_size(weights) / _NUM_KEPT,
            "replicate_log_evidence": origin.log_evidence + log_ratios,
            "acceptance": acceptance,
            "num_nans": num_nans,
        },
        checks=(
            Check("replicates", ratio.error <= _MOST_ERROR, ratio.error, finding, _REMEDY),
            mixing.check_acceptance(acceptance, _REMEDY),
            evidence.check_nans(num_nans),
            _check_origin(origin),
        ),
    )
    return outcome, points.position


def _check_origin(origin: Outcome) -> Check:
    failed = [check for check in origin.checks if not check.ok]
    finding = "The wider network from which this evidence was measured "
    finding += (
        f"failed the check `{failed[0].name}`. {failed[0].finding}"
        if failed
        else "passed its checks."
    )
    return Check("origin", not failed, len(failed), finding, failed[0].remedy if failed else "")
