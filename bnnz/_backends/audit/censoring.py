"""Check that no censored row's probability was too small to compute."""

import jax.numpy as jnp
import numpy as np

from bnnz._backends.base import Outcome
from bnnz._compile.blocks import take
from bnnz._diagnostics.report import Check
from bnnz._model import censoring, observed
from bnnz._target.target import Target, Values, map_points

_NUM_POINTS = 1000


def check(outcome: Outcome, target: Target) -> list[Check]:
    """Return the check `censoring`, if the model has a censored site.

    Clipping a probability can only raise the likelihood. If it mattered anywhere, the run would
    have gone there, so it is enough to look at the draws.
    """
    if not target.program.censored:
        return []
    rows = np.unique(outcome.some_rows(_NUM_POINTS, np.random.default_rng(0)))
    counts = map_points(_num_clipped, target, take(outcome.points, rows))
    name, count = max(((n, int(c.max())) for n, c in counts.items()), key=lambda pair: pair[1])
    finding = (
        f"At some draws, {count} censored values of site {name!r} lie too far in its tail for "
        "their probability to be computed, so the likelihood is too high there."
        if count
        else "The probability of every censored value could be computed."
    )
    remedy = (
        "Use float64, with jax.config.update('jax_enable_x64', True), or use a distribution "
        "whose tail probability has a closed form, such as Normal, LogNormal, Logistic, "
        "Exponential or Weibull. Values so far in the tail also suggest that the model fits "
        "those rows badly."
    )
    return [Check("censoring", not count, count, finding, remedy)]


def _num_clipped(target: Target, values: Values) -> Values:
    sites, counts = target.sites_at(values), {}
    for name in target.program.censored:
        fn, value = sites[name]["fn"], sites[name]["value"]
        base = observed.base_of(fn)
        counted = observed.mask_of(fn, jnp.shape(value)).any(tuple(range(-base.event_dim, 0)))
        counts[name] = jnp.sum(censoring.is_clipped(base, value) & counted)
    return counts
