"""A list of the posterior's modes, the region of each, and pilot estimates of their masses."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.modes.exploration import (
    SIZE,
    Chains,
    Optimise,
    Sample,
    evaluated,
    fitted_to,
)
from bnnz._backends.evidence.modes.student import Student
from bnnz._compile.blocks import Blocks, join, take
from bnnz._diagnostics import work
from bnnz._diagnostics.directions import Estimate
from bnnz._kernels.population import Points
from bnnz._target import units
from bnnz._target.target import Target

LEAST_SHARE = 0.02  # of the posterior: a smaller mode changes no answer by much
# A region ends at this many times the upper quartile of the squared distances of its mode's draws,
# and this much more for the sake of few dimensions.
_REACH, _LEAST_REACH = 8.0, 16.0
_NUM_DRAWS, _NUM_OWN = 1024, 16  # for any share or pilot estimate; and the run's, as candidates
_FIRST_SEARCH, _FULL_SEARCH = 4, 12  # populations of the optimiser
# Windows of moves: for end points to leave their peaks, for a new mode, and for one that matters.
_SETTLING, _SAMPLING, _REFINING = (4, 6, 6), (4, 6, 10, 12, 24), (24, 48, 96)
_BATCH, _MOST_BATCHES = 4, 6  # of candidates
_SDS = 2  # of the run's log-likelihood, by which a candidate may fall short of its mean
_PILOT_ERRORS, _RUN_ERRORS = 2, 3  # by which a mode's mass must exceed what the run gave it
_RATIO_SPREADS, _RATIO_MARGIN = 3, 1.0  # by which a log ratio may exceed those of a mode's draws
MOST_ERROR = 1.0  # nats, at which a pilot estimate is a guess. A huge error must not hide a mode


class Mode(NamedTuple):
    """One mode, in one of its symmetric copies.

    Attributes:
        reach: The squared distance from the Student-t's centre at which its region ends.
        draws: Posterior draws in it, which the Student-t was not fitted to.
        proposals: Draws of the Student-t.
    """

    student: Student
    reach: float
    draws: Points
    proposals: Points


def explored(target: Target, run: Outcome, position: np.ndarray) -> Rounds["Survey"]:
    """A first survey: of the run's own mode, and of the most promising others.

    It goes on while its candidates lead to new modes, and some fit better than all of those.
    """
    survey = Survey(target, run, position)
    yield from survey.optimise(_FIRST_SEARCH)
    for _ in range(_MOST_BATCHES):
        count = max(1, len(survey.modes))
        yield from survey.add_modes()
        if len(survey.modes) <= count or not survey.has_better_candidate():
            break
    return survey


class Survey:
    """The modes found so far, and the points from which more may be found.

    A position belongs to the mode whose Student-t gives it the highest density, if it is within
    that mode's reach. All its symmetric copies belong there too, so no mass is counted twice.

    Attributes:
        masses, errors: Pilot estimates of the log mass of each region, with all its copies.
        run, shares: The run that is being examined, and the share of its draws in each region.
        end_points: Where the optimiser's runs from the prior ended.
        candidates: Points that no mode accounts for.
        is_exhausted: Whether the last candidates that `complete` tried added no mass.
    """

    def __init__(self, target: Target, run: Outcome, position: np.ndarray) -> None:
        """`position` is that of each of the run's points. The run's own mode is sampled first."""
        self.target, self.layers = target, units.units_of(target)
        self.log_copies = units.log_num_symmetries(self.layers)
        self.modes: list[Mode] = []
        self.masses = self.errors = np.zeros(0)
        self.examine(run, position)
        draws = evaluated(target, self._run_draws)
        self.end_points, self.is_exhausted = draws.position[:0], False
        self.candidates, self._num_tried = take(draws, slice(_NUM_OWN)), 0
        # A run from the prior does not miss a mode that fits clearly worse than its draws, so such
        # candidates are not sampled. Chains can miss one.
        mean, sd = draws.log_likelihood.mean(), draws.log_likelihood.std()
        self.least_log_likelihood = -math.inf if run.log_evidence is None else mean - _SDS * sd

    def examine(self, run: Outcome, position: np.ndarray) -> None:
        """Compare the modes with this run from now on."""
        self.run = run
        self._run_draws = position[run.some_rows(_NUM_DRAWS, np.random.default_rng(0))]
        self.shares = self.counts(self._run_draws) / _NUM_DRAWS

    def optimise(self, num_populations: int) -> Rounds[None]:
        """Optimise from the prior, and let the end points settle into the modes around them."""
        optimised = yield Optimise(self.target, num_populations)
        starts, widths = [state.points for state in optimised], optimised[0].widths
        settled = yield Sample(self.target, starts, widths, _SETTLING, are_apart=True)
        ends, whitener = join([state.points for state in settled]), settled[0].whitener
        ends = take(ends, np.isfinite(ends.log_likelihood))
        self.widths = np.diag(whitener) if whitener.ndim == 2 else whitener
        self.end_points = np.concatenate([self.end_points, ends.position])
        self.candidates = join([self.candidates, take(ends, ~self._accounts_for(ends))])

    def add_modes(self) -> Rounds[None]:
        """Sample the modes of the next few candidates."""
        for _ in range(_BATCH):
            if (position := self._next_candidate()) is None:
                return
            start = evaluated(self.target, np.tile(position, (SIZE, 1)))
            (chains,) = yield Sample(self.target, [start], self.widths, _SAMPLING)
            mode = self._mode_of(chains)
            # Its chains may have drifted into a mode that is known.
            if mode and self._accounts_for(mode.draws).mean() < 0.5:
                self._set_modes([*self.modes, mode])
                self.candidates = take(self.candidates, ~self._accounts_for(self.candidates))

    def has_better_candidate(self) -> bool:
        """Whether a candidate has a higher likelihood than every draw of every known mode."""
        best = max(mode.draws.log_likelihood.max() for mode in self.modes)
        return bool(np.any(self.candidates.log_likelihood > best))

    def complete(self) -> Rounds[None]:
        """Search harder, and find out whether the last candidates still added mass."""
        yield from self.optimise(_FULL_SEARCH)
        for _ in range(_MOST_BATCHES):
            count = len(self.modes)
            yield from self._settle_candidates()
            yield from self.add_modes()
        least = max(logsumexp(self.masses), self.run.log_evidence or 0.0) + math.log(LEAST_SHARE)
        self.is_exhausted = not len(self.candidates.position) or all(self.masses[count:] < least)

    def _settle_candidates(self) -> Rounds[None]:
        """Move the candidates further, and drop those that arrive in a known mode.

        Most are still on their way to such a mode, and would hide the few that are in a new one.
        """
        if not (count := len(self.candidates.position)):
            return
        starts = [take(self.candidates, rows) for rows in Blocks.padded(count, SIZE).rows]
        settled = yield Sample(self.target, starts, self.widths, _SETTLING, are_apart=True)
        ends = take(join([state.points for state in settled]), slice(count))
        self.candidates = take(ends, ~self._accounts_for(ends))

    def _next_candidate(self) -> np.ndarray | None:
        """Remove one, and give its position. The best fit and a random good fit take turns.

        The best fits lead to modes that few starts reach, but they are often outliers of a mode
        that is known already. A random choice leads to the modes that many starts reach.
        """
        if self.modes:
            order = np.argsort(-self.candidates.log_likelihood, kind="stable")
            is_good = self.candidates.log_likelihood[order] > self.least_log_likelihood
            self.candidates = take(self.candidates, order[is_good])
        if not (count := len(self.candidates.position)):
            return None
        is_random = bool(self.modes) and self._num_tried % 2 == 0
        rank = int(count * np.random.default_rng(self._num_tried).random() ** 2) if is_random else 0
        position, self._num_tried = self.candidates.position[rank], self._num_tried + 1
        self.candidates = take(self.candidates, np.arange(count) != rank)
        return position

    def refine(self, number: int) -> Rounds[None]:
        """Sample a mode for longer, since a network's can have long, curved ridges."""
        mode = self.modes[number]
        start = take(mode.draws, slice(-SIZE, None))
        (chains,) = yield Sample(self.target, [start], mode.student.root, _REFINING)
        refined = self._mode_of(chains) or mode
        self._set_modes([*self.modes[:number], refined, *self.modes[number + 1 :]])
        if self.counts(mode.draws.position)[number] < len(mode.draws.position) / 2:
            self._set_modes([*self.modes, mode])  # the chains have left it, so it is another mode

    def regions(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each position's mode, or -1; and whether it is in that mode's own copy."""
        if not self.modes:
            return np.full(len(position), -1), np.zeros(len(position), bool)
        densities, is_reached, is_own_copy = [], [], []
        for mode in self.modes:
            matched = units.aligned(self.layers, position, mode.student.centre)
            distance = mode.student.squared_distance(matched)
            densities.append(mode.student.log_density(distance))
            is_reached.append(distance <= mode.reach)
            is_own_copy.append((matched == position).all(axis=1))
        best = np.argmax(densities, axis=0), np.arange(len(position))
        return np.where(np.array(is_reached)[best], best[0], -1), np.array(is_own_copy)[best]

    def holds(self, number: int, position: np.ndarray) -> np.ndarray:
        """Which positions lie in this mode's region, and in its own copy of that."""
        numbers, is_own_copy = self.regions(position)
        return (numbers == number) & is_own_copy

    def counts(self, position: np.ndarray) -> np.ndarray:
        """How many of these positions lie in each mode's region."""
        return np.bincount(self.regions(position)[0] + 1, minlength=len(self.modes) + 1)[1:]

    def _set_modes(self, modes: list[Mode]) -> None:
        """A new mode can take from the regions of the others."""
        self.modes = modes
        self.masses, self.errors = np.transpose([self._pilot(n) for n in range(len(modes))])
        self.shares = self.counts(self._run_draws) / _NUM_DRAWS

    def _pilot(self, number: int) -> Estimate:
        """By bridge sampling (Meng and Wong 1996)."""
        mode = self.modes[number]
        forward, reverse = (
            np.where(self.holds(number, points.position), self._log_ratios(mode, points), -math.inf)
            for points in (mode.proposals, mode.draws)
        )
        if not (np.isfinite(forward).any() and np.isfinite(reverse).any()):
            return Estimate(-math.inf, MOST_ERROR)
        value, error, _ = work.acceptance_ratio(forward, reverse[np.isfinite(reverse)])
        return Estimate(value + self.log_copies, min(error, MOST_ERROR))

    def lacking(self, given: np.ndarray, log_total: float) -> np.ndarray:
        """Which modes hold more mass than the run can explain, `given` these shares of it."""
        least, most = self._extremes(given, log_total)
        share = np.minimum(least, 1)
        size = min(self.run.diagnostics.get("effective_sample_size", math.inf), _NUM_DRAWS)
        return least - most > np.maximum(
            _RUN_ERRORS * np.sqrt(share * (1 - share) / size), LEAST_SHARE
        )

    def left_out(self, given: np.ndarray, log_total: float, is_counted: np.ndarray) -> float:
        """The mass that a result lacks, over its total, if it has `given` the regions these shares.

        Of the modes that it has not counted apart, it lacks those with over twice their share. The
        candidates that were never tried are taken to hold as much for each start as those do.
        """
        least, most = self._extremes(given, log_total)
        is_short = ~is_counted & (least > 2 * most)
        num_untried = np.sum(self.candidates.log_likelihood > self.least_log_likelihood)
        num_found = max(1, self.counts(self.end_points)[is_short].sum())
        return float(np.sum((least - given)[is_short]) * (1 + num_untried / num_found))

    def _extremes(self, given: np.ndarray, log_total: float) -> tuple[np.ndarray, np.ndarray]:
        """The least share of each region by its pilot, and the most by the run, within errors.

        A pilot estimate that is only a guess can point to a mode that the run missed. It cannot
        overrule the run about the mode that holds most of the run's own draws.
        """
        least = np.exp(np.minimum(self.masses - _PILOT_ERRORS * self.errors - log_total, 50))
        least[(self.errors >= MOST_ERROR) & (self.shares > 0.5)] = 0
        return least, given * math.exp(_RUN_ERRORS * min(self.run.own_error, MOST_ERROR))

    def _log_ratios(self, mode: Mode, points: Points) -> np.ndarray:
        """The log of the posterior's density, not normalised, over that of a mode's Student-t."""
        matched = units.aligned(self.layers, points.position, mode.student.centre)
        proposed = mode.student.log_density(mode.student.squared_distance(matched))
        with np.errstate(invalid="ignore"):
            ratios = points.log_prior + points.log_likelihood.astype(float) - proposed
        return np.where(np.isfinite(ratios), ratios, -math.inf)

    def _accounts_for(self, points: Points) -> np.ndarray:
        """Which points could be draws of the mode in whose region they lie.

        A point with a far higher ratio than those draws is on another peak within the region. A
        mode that no Student-t covers is known only by how well it fits. If that is the run's own
        mode, as for a wide network, it has no boundary, and accounts for all that fits no better.
        """
        numbers, found = self.regions(points.position)[0], np.zeros(len(points.position), bool)
        for number, mode in enumerate(self.modes):
            if self.errors[number] < MOST_ERROR:
                own, ratios = (self._log_ratios(mode, part) for part in (mode.draws, points))
                median, high = np.quantile(own, [0.5, 0.9], method="lower")  # a few may have left
                most = high + _RATIO_SPREADS * (high - median) + _RATIO_MARGIN
                found |= (numbers == number) & (ratios <= most)
            else:
                is_inside = (numbers == number) | (number == 0)
                found |= is_inside & (points.log_likelihood <= mode.draws.log_likelihood.max())
        return found

    def _mode_of(self, chains: Chains) -> Mode | None:
        split = 2 * len(chains.moves) // 3
        if (student := fitted_to(chains.moves[:split])) is None:
            return None
        draws = join([moved.points for moved in chains.moves[split:]])
        reach = _REACH * float(np.quantile(student.squared_distance(draws.position), 0.75))
        scores = student.draw_scores(np.random.default_rng(chains.seed), _NUM_DRAWS)
        proposals = evaluated(self.target, student.placed(scores))
        return Mode(student, reach + _LEAST_REACH, draws, proposals)
