"""The check `modes` above 30 dimensions: search, weigh, and then pass, mend or refute the run."""

from typing import NamedTuple

import numpy as np

from bnnz._backends import requirements
from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.basins.bridge import peaks_near
from bnnz._backends.evidence.basins.cells import Space
from bnnz._backends.evidence.basins.census import census
from bnnz._backends.evidence.basins.ledger import Ledger, error_of, fails_to_mix, value_of
from bnnz._backends.evidence.basins.search import searched
from bnnz._backends.evidence.pilot import ALWAYS_DENSE
from bnnz._diagnostics.mixing import MOST_SEARCHED_DIMENSIONS
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target

_NUM_DRAWS, _NUM_OWN_PEAKS = 1024, 16  # of the run's
_SDS = 2  # of the run's log-likelihood, above its mean. Annealing does not miss a poorer fit
_ROUGH = 0.5  # an error that the basins' own masses may improve on
_FEWEST_REPLICATES, _SLOWER = 8, 4.0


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


def with_basins(
    target: Target, outcome: Outcome, position: np.ndarray, effort: Effort
) -> Rounds[Outcome]:
    """The outcome with the check `modes`, and unless it is a nested run's, with what it missed.

    Fewer dimensions are left to the audit's search, and more would need a diagonal metric.
    """
    is_in_range = MOST_SEARCHED_DIMENSIONS < target.dimension <= ALWAYS_DENSE
    if not (is_in_range and requirements.is_differentiable(target)):
        return outcome
    if not effort.is_ample and not all(check.ok for check in outcome.checks):
        return outcome
    rows = outcome.some_rows(_NUM_DRAWS, np.random.default_rng(0))
    draws, levels = position[rows], outcome.log_likelihood[rows]
    is_rough = effort.is_ample and (fails_to_mix(outcome) or error_of(outcome) > _ROUGH)
    nothing = Check("modes", True, 0.0, "A search found no basin with mass that the run lacks.", "")
    if (settled := (yield from searched(target, draws, effort.size, is_rough))) is None:
        return outcome.adding([nothing])
    least = levels.mean() + (-_SDS if is_rough else _SDS) * levels.std()
    starts = settled.position[settled.log_likelihood > least]
    starts = np.concatenate([starts, draws[: is_rough * _NUM_OWN_PEAKS]])
    peaks = peaks_near(target, settled, starts, effort.size) if len(starts) else []
    found = (yield from census(Space(target), peaks, draws, value_of(outcome))) if peaks else None
    if found is None:
        return outcome.adding([nothing])

    ledger = Ledger(outcome, found, found.cells(draws), found.visitors(settled.position))
    count = max(_FEWEST_REPLICATES, effort.num_replicates)
    yield from ledger.weigh(list(range(len(found.basins))), count, effort.slowness)
    is_wanted = outcome.contours is None and (is_rough or ledger.refutes())
    if is_wanted and ledger.is_complete():
        yield from ledger.weigh(ledger.rough(), count, _SLOWER * effort.slowness)
    if is_wanted and ledger.is_complete() and ledger.is_sound():
        return ledger.mended(position, effort.size, is_final=True)
    if not ledger.refutes():
        return outcome.adding([nothing])
    if outcome.contours is None:
        return ledger.mended(position, effort.size, is_final=False)
    total, _, shares = ledger.total(ledger.missed())
    finding = f"The run missed basins of the posterior. With them, log Z is about {total:.1f}."
    remedy = "Use backend='smc', which counts them in."
    return outcome.adding([Check("modes", False, float(1 - shares[-1]), finding, remedy)])
