"""Check whether all the chains missed a mode, with the search that the evidence backends use."""

import dataclasses

import numpy as np
from scipy.special import logsumexp

from bnnz._backends.base import Outcome, Rounds
from bnnz._backends.evidence.modes.survey import explored
from bnnz._core.errors import SamplingError
from bnnz._diagnostics.report import Check
from bnnz._model.coordinates import HALF_CENTRED
from bnnz._target.target import Target, map_points, positions_of

# The limits on the dimension, and on the dimension times the number of rows, above which the search
# would cost more than the chains.
_MOST_DIMENSIONS, _MOST_WORK = 30, 100_000
# A mode counts as missed if its mass is this many times its share of the draws. The margin allows
# for slow mixing between modes.
_LEAST_RATIO = 2


def check(run: Outcome, target: Target) -> Rounds[Check]:
    """Return the check `modes`, which compares each mode's pilot mass with its share of draws."""
    if target.dimension > min(_MOST_DIMENSIONS, _MOST_WORK / len(target.x)):
        return _passed(
            "No search for missed modes was made. For a problem of this size, only a backend "
            "that estimates the evidence makes one."
        )
    target = dataclasses.replace(target, start=None, centring=HALF_CENTRED)
    position = positions_of(target, run.points)
    if not (target.program.has_proper_prior and np.isfinite(position).all()):
        return _passed(
            "No search for missed modes was made, because it needs a proper prior and finite draws."
        )
    try:
        survey = yield from explored(target, run, position)
    except (SamplingError, NotImplementedError):
        return _passed(
            "No search for missed modes was made, because it needs draws from the prior."
        )
    given, masses = survey.shares, survey.masses
    if not np.isfinite(masses[given > 0]).any():
        return _passed(
            "The search for missed modes could not estimate the mass of the mode that the chains "
            "sampled."
        )
    main = np.argmax(np.where(np.isfinite(masses), given, 0))
    log_total = masses[main] - np.log(given[main])
    is_missed = survey.lacking(_LEAST_RATIO * given, log_total)
    if not is_missed.any():
        return _passed(
            f"A search for modes found {len(masses)}, and the chains missed none of importance."
        )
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
        f"The chains missed a mode that holds about {share:.0%} of the posterior mass but only "
        f"{given[number]:.0%} of the draws.",
        "Use backend='smc' or 'nested', which search for such modes and include them. To sample "
        f"only the missed mode, fit with backend=SGHMC(num_annealing=0), start={start}.",
    )


def _passed(finding: str) -> Check:
    return Check("modes", True, 0.0, finding, "")
