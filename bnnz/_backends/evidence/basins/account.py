"""The check `modes` above 30 dimensions: search, weigh, and then pass, mend or refute the run."""

from typing import NamedTuple

import numpy as np

from bnnz._backends import requirements
from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.basins.bridge import peaks_near
from bnnz._backends.evidence.basins.cells import Space
from bnnz._backends.evidence.basins.census import Census, census
from bnnz._backends.evidence.basins.ledger import (
    AS_A_BOUND,
    Ledger,
    error_of,
    fails_to_mix,
    value_of,
)
from bnnz._backends.evidence.basins.search import searched
from bnnz._backends.evidence.pilot import ALWAYS_DENSE
from bnnz._diagnostics.mixing import MOST_SEARCHED_DIMENSIONS
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target

_NUM_DRAWS, _NUM_OWN_PEAKS = 1024, 16  # of the run's
_SDS = 2  # of the run's log-likelihood, above its mean. Annealing does not miss a poorer fit
_ROUGH = 0.5  # an error that the basins' own masses may improve on
_FEWEST_REPLICATES, _SLOWER = 8, 4.0
_NOTHING = Check("modes", True, 0.0, "A search found no basin with mass that the run lacks.", "")
_IN_DOUBT = Check(
    "modes",
    False,
    1.0,
    "A search found a basin that seems to hold more than the run gave it, and could not weigh it.",
    AS_A_BOUND,
)


class Effort(NamedTuple):
    """That of a run.

    Attributes:
        size: The block for which its moves are compiled.
        slowness: Its factor on the stages.
        is_ample: Whether a failure to mix would be the posterior's doing, and not its settings'.
    """

    size: int
    num_replicates: int = _FEWEST_REPLICATES
    slowness: float = 1.0
    is_ample: bool = False


class Basins:
    """The check for one run. Basins that have once refuted it are kept for its later outcomes."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._known: tuple[Census, np.ndarray] | None = None

    def checked(self, outcome: Outcome, position: np.ndarray, effort: Effort) -> Rounds[Outcome]:
        """The outcome with the check `modes`, and unless it is a nested run's, with what it missed.

        Fewer dimensions are left to the audit's search, and more would need a diagonal metric.
        """
        is_in_range = MOST_SEARCHED_DIMENSIONS < self.target.dimension <= ALWAYS_DENSE
        is_due = effort.is_ample or all(check.ok for check in outcome.checks)
        if not (is_in_range and is_due and requirements.is_differentiable(self.target)):
            return outcome
        rows = outcome.some_rows(_NUM_DRAWS, np.random.default_rng(0))
        is_rough = effort.is_ample and (fails_to_mix(outcome) or error_of(outcome) > _ROUGH)
        known = self._known or (yield from self._found(outcome, position, rows, effort, is_rough))
        if known is None:
            return outcome.adding([_NOTHING])
        ledger = Ledger(outcome, known[0], position[rows], known[1])
        judged = yield from _judged(ledger, position, effort, is_rough)
        self._known = self._known or (known if ledger.refutes() else None)
        return judged

    def _found(
        self,
        outcome: Outcome,
        position: np.ndarray,
        rows: np.ndarray,
        effort: Effort,
        is_rough: bool,
    ) -> Rounds[tuple[Census, np.ndarray] | None]:
        """The basins that could matter, and the number of climbers in each."""
        draws, levels = position[rows], outcome.log_likelihood[rows]
        if (settled := (yield from searched(self.target, draws, effort.size, is_rough))) is None:
            return None
        least = levels.mean() + (-_SDS if is_rough else _SDS) * levels.std()
        starts = settled.position[settled.log_likelihood > least]
        starts = np.concatenate([starts, draws[: is_rough * _NUM_OWN_PEAKS]])
        if not (len(starts) and (peaks := peaks_near(self.target, settled, starts, effort.size))):
            return None
        found = yield from census(Space(self.target), peaks, draws, value_of(outcome))
        return None if found is None else (found, found.visitors(settled.position))


def _judged(
    ledger: Ledger, position: np.ndarray, effort: Effort, is_rough: bool
) -> Rounds[Outcome]:
    outcome, found = ledger.outcome, ledger.found
    count = max(_FEWEST_REPLICATES, effort.num_replicates)
    may_improve = is_rough and ledger.may_replace()
    if not (may_improve or ledger.may_refute()):
        return outcome.adding([_NOTHING])
    yield from ledger.weigh(list(range(len(found.basins))), count, effort.slowness)
    # The best of many scouts can be 3 nats high, and a quick bridge can fail by chance.
    for number in ledger.doubtful():
        if ledger.doubtful()[:1] != [number]:  # the doubt has cleared, or a heavier one keeps it
            break
        yield from ledger.weigh([number], count, _SLOWER * effort.slowness)
    is_wanted = outcome.contours is None and (
        (may_improve and ledger.is_finer()) or ledger.refutes()
    )
    if is_wanted and ledger.is_complete():
        was_sound = not ledger.unsound()
        yield from ledger.weigh(ledger.major(), count, _SLOWER * effort.slowness)
        if was_sound:  # a slower bridge then fails only by chance, as by one huge weight
            yield from ledger.weigh(ledger.unsound(), count, _SLOWER * effort.slowness)
    if is_wanted and ledger.is_complete() and not ledger.unsound():
        return ledger.mended(position, effort.size, is_final=True)
    if not ledger.refutes():
        return outcome.adding([_IN_DOUBT if ledger.doubtful() else _NOTHING])
    if outcome.contours is None:
        return ledger.mended(position, effort.size, is_final=False)
    total, _, shares = ledger.total(ledger.missed())
    finding = f"The run missed basins of the posterior. With them, log Z is about {total:.1f}."
    remedy = "Use backend='smc', which counts them in."
    return outcome.adding([Check("modes", False, float(1 - shares[-1]), finding, remedy)])
