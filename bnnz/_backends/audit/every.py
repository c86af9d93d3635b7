"""Run all the checks of this package on a finished run."""

import numpy as np

from bnnz._backends import rounding
from bnnz._backends.audit import censoring, modes
from bnnz._backends.base import Outcome, Rounds, Traits
from bnnz._target.target import Target


def audited(outcome: Outcome, target: Target, traits: Traits, seed: int) -> Rounds[Outcome]:
    """Return the outcome with these checks added. Most need a cheap full-data likelihood."""
    program = target.program
    outcome = outcome.adding(censoring.check(outcome, target))
    if traits.is_point_estimate or not program.is_pure or program.is_heavy(len(target.x)):
        return outcome
    outcome = outcome.adding(rounding.check(outcome, target, np.random.default_rng([seed, 1])))
    # An evidence backend has already searched for modes. For chains, the search is worthwhile only
    # if they are exact and have passed their other checks.
    if traits.gives_evidence or traits.is_biased or not all(check.ok for check in outcome.checks):
        return outcome
    return outcome.adding([(yield from modes.check(outcome, target))])
