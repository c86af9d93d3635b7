"""Checks that any backend's finished run gets, for faults that all its replicates would share."""

import numpy as np

from bnnz._backends.audit import censoring, modes, rounding
from bnnz._backends.base import Outcome, Traits
from bnnz._target.target import Target


def audited(outcome: Outcome, target: Target, traits: Traits, seed: int) -> Outcome:
    """The outcome with those checks. They need a likelihood that is cheap to take on all rows."""
    program = target.program
    outcome = outcome.adding(censoring.check(outcome, target))
    if traits.is_point_estimate or not program.is_pure or program.is_heavy(len(target.x)):
        return outcome
    rng = np.random.default_rng([seed, 1])
    outcome = outcome.adding(rounding.check(outcome, target, rng))
    # Its weights would mean little. But the search can find the mass whose loss `directions` shows.
    if not all(check.ok or check.name == "directions" for check in outcome.checks):
        return outcome
    return modes.checked(outcome, target, rng)
