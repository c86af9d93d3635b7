"""Set the basins' own masses against those that a run gave them."""

import dataclasses
import math
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.basins.census import Census, Weighed
from bnnz._backends.evidence.basins.search import measured
from bnnz._backends.evidence.smc.outcome import MIXING_CHECKS
from bnnz._compile.blocks import in_blocks, join, take
from bnnz._diagnostics import evidence
from bnnz._diagnostics.report import Check

AS_A_BOUND = "Read log Z as a lower bound. A network with wider layers has fewer such basins."
_OF_MOVES = (*MIXING_CHECKS, "travel", "acceptance")
_ERRORS, _LEAST_GAIN = 2, 0.3  # by which the basins must raise log Z to refute it; and in nats
_MOST_MARGIN = 2.0
_SCOUTS_LAG = 1.5  # nats, by which a scout's mass may be too low
_UNMET = 0.03  # a share of Z that the run's draws could hardly have missed by chance
_MINOR = 0.1  # a share of Z that need not be vouched for
_FEWEST_VISITORS = 16  # where mass lies in basins that fewer climbers found, more are unfound


class Ledger:
    """The mass of each cell, by the run and by its own bridge.

    Attributes:
        given: Each cell's share of the run's draws.
        visitors: The number of climbers that settled in each basin.
    """

    def __init__(
        self, outcome: Outcome, found: Census, draws: np.ndarray, visitors: np.ndarray
    ) -> None:
        self.outcome, self.found, self.visitors = outcome, found, visitors
        self.draws, self.masses = draws, dict[int, Weighed]()
        self._count_draws()

    def weigh(self, numbers: list[int], count: int, slowness: float) -> Rounds[None]:
        for number in numbers:
            if weighed := (yield from self.found.weighed(number, count, slowness)):
                self.masses[number] = weighed
                self.found.fit_cell(number, weighed.position)
        self._count_draws()

    def may_refute(self) -> bool:
        """Whether the scouts' masses leave room for it, before any basin is weighed."""
        return self._would_refute(self._rough() + _SCOUTS_LAG) or self.found.space.mirrors is None

    def doubtful(self) -> list[int]:
        """Those whose bridges failed, heaviest first, if only their scouts refute the run."""
        rough = self._rough() - _MOST_MARGIN
        rough[[n for n, mass in self.masses.items() if not fails_to_mix(mass.outcome)]] = -math.inf
        if self.refutes() or not self._would_refute(rough):
            return []
        return np.flatnonzero(rough > self._given_masses()[: len(rough)]).tolist()

    def may_replace(self) -> bool:
        """Whether bridges can stand for the run. No search finds all of a deep network's basins."""
        return self.found.space.mirrors is not None and len(self.found.centres[0]) == 1

    def is_finer(self) -> bool:
        """Whether the bridges have the smaller error, or the run fails to mix."""
        error = self.total(list(self.masses))[1]
        return error < error_of(self.outcome) or fails_to_mix(self.outcome)

    def total(self, numbers: list[int]) -> tuple[float, float, np.ndarray]:
        """Log Z with these cells' own masses; its error; and the shares, the run's rest last."""
        rest = np.delete(self.given, numbers).sum()
        parts = [self.masses[number].log_mass for number in numbers]
        parts.append(value_of(self.outcome) + math.log(rest) if rest else -math.inf)
        errors = [*(self.masses[number].error for number in numbers), error_of(self.outcome)]
        shares = softmax(parts)
        return float(logsumexp(parts)), float(np.linalg.norm(shares * errors)), shares

    def missed(self) -> list[int]:
        """The cells that hold more than the run gave them. A bridge, like a run, errs low."""
        given = self._given_masses()
        return [n for n, m in self.masses.items() if m.log_mass - _margin(m.error) > given[n]]

    def refutes(self) -> bool:
        """Whether the missed cells raise log Z by more than the errors explain.

        One that the run never met may have any number of unknown images, and so needs less mass.
        """
        value, error, shares = self.total(missed := self.missed())
        is_unmet = (shares[:-1] > _UNMET) & (self.given[missed] == 0)
        if self.found.space.mirrors is None and is_unmet.any():
            return True
        return value - value_of(self.outcome) > max(_LEAST_GAIN, self._noise(error))

    def is_complete(self) -> bool:
        """Whether the cells, with any rest of a sound run, can be taken for the whole."""
        if not (self.masses and self.may_replace()):
            return False
        numbers = list(self.masses)
        value, error, shares = self.total(numbers)
        rough = self._rough()
        lag = max(self.masses[n].log_mass - rough[n] for n in numbers)
        unweighed = logsumexp([self.found.log_others, *np.delete(rough, numbers)])
        unseen = math.exp(min(0, unweighed + max(0, lag) - value))
        unseen += shares[:-1] @ (self.visitors[numbers] < _FEWEST_VISITORS)
        is_below = value + self._noise(error) < value_of(self.outcome)
        has_sound_rest = self._is_alone() or not fails_to_mix(self.outcome)
        return unseen < _MINOR and not is_below and has_sound_rest

    def major(self) -> list[int]:
        """The cells that hold enough of Z to be vouched for, by bridge, scout or run.

        A bridge that fails may find next to no mass, and so look minor.
        """
        least = self.total(list(self.masses))[0] + math.log(_MINOR)
        given, rough = self._given_masses(), self._rough()
        return [n for n, m in self.masses.items() if max(m.log_mass, given[n], rough[n]) > least]

    def unsound(self) -> list[int]:
        """The cells that matter, and whose bridges fail their checks."""
        return [number for number in self.major() if fails_to_mix(self.masses[number].outcome)]

    def mended(self, position: np.ndarray, size: int, *, is_final: bool) -> Outcome:
        """The outcome with the bridges' masses and points: of all cells, or else of the missed."""
        numbers, run = list(self.masses) if is_final else self.missed(), self.outcome
        value, error, shares = self.total(numbers)
        masses = [self.masses[number] for number in numbers]
        assert run.weights is not None
        rest = run.weights * ~np.isin(self.found.cells(position), numbers)
        parts = [s * mass.weights for s, mass in zip(shares, masses, strict=False)]
        weights = np.concatenate([*parts, shares[-1] * rest / (rest.sum() or 1)])
        target = self.found.space.target
        own = np.concatenate([mass.position for mass in masses])
        own = in_blocks(partial(measured, target), own, size)[0].log_likelihood
        outcomes, kept = [*(mass.outcome for mass in masses), run], weights > 0
        log_likelihood = np.concatenate([own, run.log_likelihood])[kept]
        weights = weights[kept] / weights.sum()
        leads = [o.diagnostics["upper_log_evidence"] - value_of(o) for o in outcomes]
        sizes = [*(m.effective_size for m in masses), run.diagnostics["effective_sample_size"]]
        checks = [self._check(value, float(1 - shares[-1]), is_final)]
        if is_final and self._is_alone():  # the run's own mixing then has no bearing
            heaviest = masses[int(np.argmax(shares[:-1]))].outcome
            leads[-1] = min(leads[-1], _MOST_MARGIN)
            checks += [check for check in heaviest.checks if check.name in _OF_MOVES]
        return dataclasses.replace(
            run,
            points=take(join([o.points for o in outcomes]), kept),
            log_likelihood=log_likelihood,
            weights=weights,
            log_evidence=value,
            log_evidence_error=error,
        ).adding(
            checks,
            annealed_log_evidence=value_of(run),
            kl_divergence=evidence.kl_divergence(log_likelihood, weights, value),
            effective_sample_size=float(1 / np.sum(shares**2 / sizes)),
            lower_log_evidence=value - _ERRORS * error,
            upper_log_evidence=value + max(_ERRORS * error, float(logsumexp(leads, b=shares))),
        )

    def _check(self, value: float, share: float, is_final: bool) -> Check:
        finding = (
            f"Annealing from the prior gave a log Z of {value_of(self.outcome):.2f}. Basins "
            f"weighed apart hold {share:.0%} of the posterior, and make it {value:.2f}."
        )
        if is_final:
            return Check("modes", True, share, finding, "")
        reason = "There are probably more such basins"
        if self.found.space.mirrors is None:
            reason = "The model may have mirror images of them, which are not counted"
        return Check("modes", False, share, f"{finding} {reason}.", AS_A_BOUND)

    def _count_draws(self) -> None:
        cells = self.found.cells(self.draws)
        self.given = np.bincount(cells, minlength=len(self.found.centres)) / len(cells)

    def _given_masses(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return value_of(self.outcome) + np.log(self.given)

    def _rough(self) -> np.ndarray:
        return np.array([basin.rough_log_mass for basin in self.found.basins], float)

    def _would_refute(self, log_masses: np.ndarray) -> bool:
        """Whether these masses of the basins, were they exact, would."""
        masses = self._given_masses()
        masses[: len(log_masses)] = np.maximum(masses[: len(log_masses)], log_masses)
        return logsumexp(masses) - value_of(self.outcome) > max(_LEAST_GAIN, self._noise(0))

    def _noise(self, error: float) -> float:
        """By which a total with this error may differ from the run's.

        A sign that the run is low must not make that harder to show, so its own error counts.
        """
        return math.hypot(_margin(error), _margin(self.outcome.own_error))

    def _is_alone(self) -> bool:
        """Whether the rest of the run is minor."""
        return self.total(list(self.masses))[2][-1] < _MINOR


def _margin(error: float) -> float:
    """Two errors, up to a limit.

    An unbiased mass is k nats high with a probability below exp(-k), whatever its error. A run's
    error is huge just when some of its replicates have met the basins.
    """
    return min(_ERRORS * error, _MOST_MARGIN)


def fails_to_mix(outcome: Outcome) -> bool:
    return any(not check.ok and check.name in MIXING_CHECKS for check in outcome.checks)


def value_of(outcome: Outcome) -> float:
    assert outcome.log_evidence is not None
    return outcome.log_evidence


def error_of(outcome: Outcome) -> float:
    return outcome.log_evidence_error or 0.0
