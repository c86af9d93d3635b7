"""All those checks together."""

import numpy as np

from bnnz._backends import rounding
from bnnz._backends.audit import censoring, modes
from bnnz._backends.base import Outcome, Rounds, Traits
from bnnz._target.target import Target


def audited(outcome: Outcome, target: Target, traits: Traits, seed: int) -> Rounds[Outcome]:
    """The outcome with those checks. They need a likelihood that is cheap to take on all rows."""
    program = target.program
    outcome = outcome.adding(censoring.check(outcome, target))
    if traits.is_point_estimate or not program.is_pure or program.is_heavy(len(target.x)):
        return outcome
    outcome = outcome.adding(rounding.check(outcome, target, np.random.default_rng([seed, 1])))
    # An evidence backend has searched already, and other chains must first agree with each other.
    if traits.gives_evidence or traits.is_biased or not all(check.ok for check in outcome.checks):
        return outcome
    return outcome.adding([(yield from modes.check(outcome, target))])
