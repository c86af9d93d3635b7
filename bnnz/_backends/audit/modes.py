"""Whether all the chains missed a mode. The search is that of the evidence backends."""

import dataclasses

import numpy as np
from scipy.special import logsumexp

from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.modes.survey import explored
from bnnz._core.errors import SamplingError
from bnnz._diagnostics.report import Check
from bnnz._model.coordinates import HALF_CENTRED
from bnnz._target.target import Target, map_points, positions_of

# Beyond so many dimensions, or dimensions times rows, the search would cost more than the chains.
_MOST_DIMENSIONS, _MOST_WORK = 30, 100_000
_LEAST_RATIO = 2  # of a mode's mass to its share of the draws. Chains cross between modes slowly


def check(run: Outcome, target: Target) -> Rounds[Check]:
    """`modes`, for chains. It compares the modes' pilot masses with their shares of the draws."""
    if target.dimension > min(_MOST_DIMENSIONS, _MOST_WORK / len(target.x)):
        return _passed("No search was made. At this size, only an evidence backend makes one.")
    target = dataclasses.replace(target, start=None, centring=HALF_CENTRED)
    position = positions_of(target, run.points)
    if not (target.program.has_proper_prior and np.isfinite(position).all()):
        return _passed("No search was made, since it needs a proper prior and finite draws.")
    try:
        survey = yield from explored(target, run, position)
    except (SamplingError, NotImplementedError):
        return _passed("No search was made, since it needs draws from the prior.")
    given, masses = survey.shares, survey.masses
    if not np.isfinite(masses[given > 0]).any():
        return _passed("The search could not estimate the mass of the chains' own mode.")
    main = np.argmax(np.where(np.isfinite(masses), given, 0))
    log_total = masses[main] - np.log(given[main])
    is_missed = survey.lacking(_LEAST_RATIO * given, log_total)
    if not is_missed.any():
        return _passed(f"A search found no mode that the chains lack, among {len(masses)}.")
    number = np.argmax(np.where(is_missed, masses, -np.inf))
    rest = np.log(max(1 - given[is_missed].sum(), 1e-9)) + log_total
    share = float(np.exp(masses[number] - logsumexp([rest, *masses[is_missed]])))
    values = map_points(Target.values, target, survey.modes[number].student.centre[None])
    start = {
        name: np.vectorize(lambda v: float(f"{v:.5g}"))(a[0]).tolist() for name, a in values.items()
    }
    return Check(
        "modes",
        False,
        share,
        f"The chains missed a mode, which holds about {share:.0%} of the posterior and "
        f"{given[number]:.0%} of the draws.",
        "Use backend='smc' or 'nested', which add such modes. To sample this one alone, fit with "
        f"backend=SGHMC(num_annealing=0), start={start}.",
    )


def _passed(finding: str) -> Check:
    return Check("modes", True, 0.0, finding, "")
