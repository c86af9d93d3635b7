"""From settled climbers to a list of basins, each with its mass."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.basins.bridge import Bridge, Peak, Scout, Scouts, crossed
from bnnz._backends.evidence.basins.cells import Layers, Outline, Space
from bnnz._backends.evidence.plan import Plan, ess_for
from bnnz._backends.evidence.smc.outcome import smc_outcome
from bnnz._backends.evidence.smc.replicates import pooled
from bnnz._compile.blocks import take
from bnnz._diagnostics import evidence
from bnnz._diagnostics.directions import log_mean

_BATCH, _MOST_BATCHES = 4, 5  # of scouts. Peaks inside a basin already found need none
_MOST_WEIGHED, _NEGLIGIBLE = 6, 4.0  # basins, and nats below the heaviest
_NUM_OUTSIDERS = 16  # the run's draws that stand as centres for all the rest of the space
_WITHIN = 0.99  # of a basin's points, which lie within it
# Of the log of the share of a bridge's points that stay in its cell, as an error. Where basins run
# into each other, a bridge fills its own unevenly.
_LEAK = 0.25
_DIVISION = 2.0  # stages for each of a scout's


class Basin(NamedTuple):
    """One that a scout has seen. Its rough mass counts the mirror images."""

    peak: Peak
    scout: Scout
    outline: Outline
    rough_log_mass: float


class Weighed(NamedTuple):
    """A basin's cell, with all its mirror images.

    Attributes:
        outcome: That of its bridge, with the checks, and with points that may lie outside the cell.
        position, weights: Those points, and their weights in the cell.
    """

    log_mass: float
    error: float
    outcome: Outcome
    position: np.ndarray
    weights: np.ndarray
    effective_size: float


class Census:
    """The heaviest basins, and their cells.

    Attributes:
        log_others: The rough mass of the basins and the peaks that were left out.
        centres: Those of the basins, and then some of the run's draws that lie in none.
    """

    def __init__(
        self, space: Space, basins: list[Basin], log_others: float, draws: np.ndarray
    ) -> None:
        self.space, self.basins, self.log_others = space, basins, log_others
        self._draws = points = space.described(draws)
        outside = ~np.any([space.holds(basin.outline, points) for basin in basins], axis=0)
        self.centres: list[Layers] = [basin.outline.centre for basin in basins]
        self.centres += [take(points, row) for row in np.flatnonzero(outside)[:_NUM_OUTSIDERS]]

    def cells(self, position: np.ndarray) -> np.ndarray:
        """The number of each point's basin, or a higher one."""
        return self.space.nearest(self.space.described(position), self.centres)

    def visitors(self, position: np.ndarray) -> np.ndarray:
        """How many of these points lie well within each basin."""
        points = self.space.described(position)
        cells = self.space.nearest(points, self.centres)
        return np.array(
            [
                np.sum(self.space.holds(basin.outline, points) & (cells == number))
                for number, basin in enumerate(self.basins)
            ]
        )

    def fit_cell(self, number: int, position: np.ndarray) -> None:
        """Make a basin's cell hold the run's draws that lie among these points, and no others.

        The points are those of its bridge, whose estimate covers no draw beyond them all. The quick
        run that outlined the basin may have stopped short of its ridges, or have left it.
        """
        centre, count = self.centres[number], len(self.basins)
        distances = self.space.distance(self.space.described(position), centre)
        is_beyond = self.space.distance(self._draws, centre) > distances.max()
        is_beyond &= self.space.nearest(self._draws, self.centres) == number
        self.centres += [take(self._draws, r) for r in np.flatnonzero(is_beyond)[:_NUM_OUTSIDERS]]
        reach = np.quantile(distances, _WITHIN)
        self.centres[count:] = [
            other
            for other in self.centres[count:]
            if self.space.distance(take(other, None), centre)[0] > reach
        ]

    def weighed(self, number: int, count: int, slowness: float) -> Rounds[Weighed | None]:
        """By `count` replicates. None if no particle ends in the cell."""
        basin, centre = self.basins[number], self.centres[number]
        bridge = Bridge.at_peak(self.space.target, basin.peak)
        plan = Plan(basin.scout.knots, ess_for(_DIVISION * slowness))
        forward, reverse = yield from crossed(bridge, plan, count)
        if not reverse:
            return None
        scores, weights = pooled(forward)
        position = basin.peak.placed(scores.position)
        points = self.space.described(position)
        weights = weights * self.space.faces(points, centre)
        weights = weights * (self.space.nearest(points, self.centres) == number)
        if not weights.any():
            return None
        outcome = smc_outcome(bridge, plan, forward, reverse)
        assert outcome.log_evidence is not None and outcome.log_evidence_error is not None
        ends = np.cumsum([len(state.kept) * len(state.weights) for state in forward])[:-1]
        with np.errstate(divide="ignore"):
            replicates = np.log([count * part.sum() for part in np.split(weights, ends)])
        # A bridge errs low on the way out and high on the way back, so the truth is between.
        lead = max(0.0, outcome.diagnostics["reverse_log_evidence"].mean() - outcome.log_evidence)
        error = math.hypot(max(outcome.own_error, evidence.scatter(replicates)), lead / 2)
        return Weighed(
            outcome.log_evidence + log_mean(replicates) + self.space.log_copies(centre),
            math.hypot(max(error, outcome.log_evidence_error), _LEAK * log_mean(replicates)),
            outcome,
            position,
            weights / weights.sum(),
            outcome.diagnostics["effective_sample_size"] * weights.sum(),
        )


def census(
    space: Space, peaks: list[Peak], draws: np.ndarray, log_evidence: float
) -> Rounds[Census | None]:
    """Scout the peaks, those of the greatest promise first. None if no basin could matter."""
    peaks = sorted(peaks, key=lambda peak: -peak.log_mass)
    tops = space.described(np.array([peak.centre for peak in peaks]))
    is_open, basins, gains = np.ones(len(peaks), bool), list[Basin](), []
    for _ in range(_MOST_BATCHES):
        if not len(chosen := np.flatnonzero(is_open)[:_BATCH]):
            break
        is_open[chosen], batch = False, [peaks[number] for number in chosen]
        scouts = yield Scouts([Bridge.at_peak(space.target, peak) for peak in batch])
        for peak, scout in sorted(zip(batch, scouts, strict=True), key=lambda p: -p[1].log_mass):
            if scout.kept:
                basins = _with_basin(space, basins, peak, scout)
                gains.append(scout.log_mass - peak.log_mass)
        for basin in basins:
            is_open &= ~space.holds(basin.outline, tops)
    basins.sort(key=lambda basin: -basin.rough_log_mass)
    masses = [basin.rough_log_mass for basin in basins]
    count = sum(mass > max(log_evidence, *masses) - _NEGLIGIBLE for mass in masses[:_MOST_WEIGHED])
    if not count:
        return None
    gain = np.median(gains) + space.log_copies(take(tops, 0))
    unseen = [peaks[number].log_mass + gain for number in np.flatnonzero(is_open)]
    log_others = float(logsumexp([-math.inf, *masses[count:], *unseen]))
    return Census(space, basins[:count], log_others, draws)


def _with_basin(space: Space, basins: list[Basin], peak: Peak, scout: Scout) -> list[Basin]:
    """Of two scouts in one basin, the one that found more mass stands for it."""
    position = peak.placed(np.concatenate(scout.kept))
    outline, points = space.outline(peak.centre, position), space.described(position)
    faces = space.faces(points, outline.centre)  # in a wide layer, most reach other images
    log_copies = space.log_copies(outline.centre) + math.log(max(faces.mean(), 1 / len(faces)))
    basin = Basin(peak, scout, outline, scout.log_mass + log_copies)
    for number, other in enumerate(basins):
        if space.holds(other.outline, points).mean() > 0.5:
            heavier = max(other, basin, key=lambda either: either.rough_log_mass)
            return [*basins[:number], heavier, *basins[number + 1 :]]
    return [*basins, basin]
