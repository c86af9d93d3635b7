"""The networks, and the effort, with which a table is fitted when the user chooses nothing.

docs/tables.md says on which tables these figures were tuned, and reports on others.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from bnnz._backends.chains.mclmc import MCLMC
from bnnz._backends.chains.sghmc.settings import SGHMC
from bnnz._core.errors import SamplingWarning, require_flag, require_positive, warn
from bnnz._networks.likelihoods import Classification, Likelihood, Regression
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import HierarchicalPrior
from bnnz._results.ensemble import Ensemble, calibrated
from bnnz._results.left_out import leave_out
from bnnz._results.result import Result
from bnnz._results.stacking import stacking_weights
from bnnz._running.fit import run
from bnnz._running.job import make_job
from bnnz._studies import calibration
from bnnz._tables.reading import read_columns

# Heavy tails cost little on clean rows, and one surprise costs normal noise many nats.
NOISE = Regression(heteroscedastic=True, df=5, noise_rate=1e-4)
# Less slows the chains on clean tables. At 0.03, those on few rows drift off into a wide noise.
_ENERGY_VARIANCE = 0.002
_HIDDEN = (16, 16, 16)  # a third layer gains about 0.1 nats a row on concrete
_LARGE = 2000  # rows, beyond which there are half as many chains, to leave each some length
# The multiply-adds in the forward passes of one network's chains. They grow with the rows, from so
# many on, up to this factor.
_WORK, _GROWS_FROM, _MOST_GROWTH = 4.5e10, 1200, 6
_STEPS, _STEPS_PER_ROW = (2000, 16_000), 60  # of one chain. A few rows are soon fitted
# Beyond so many rows, steps on all of them would take many minutes, and minibatches take over.
_MOST_WHOLE, _BATCH_SIZE = 30_000, 512
_LEAST_STEPS, _LEAST_EPOCHS, _NUM_BURN_IN, _NUM_CYCLES = 40_000, 100, 20, 32  # of one such chain
_NUM_DRAWS = 400  # of one network
# If one value makes up this share of y, as of a rating, noise that depends on x would shrink to
# nothing on it, and say little of the mean. Such a y gets constant, normal noise.
_MANY_TIES, _PLAIN_NOISE = 0.25, Regression(noise_rate=1e-4)


def networks(likelihood: Likelihood) -> dict[str, MLP]:
    """One that saturates and treats its inputs alike, and one that extrapolates and picks them."""
    pooled = HierarchicalPrior("pooled")
    found = {
        "tanh": MLP(_HIDDEN, likelihood=likelihood),
        "smooth_relu": MLP(_HIDDEN, activation="smooth_relu", prior=pooled, likelihood=likelihood),
    }
    if isinstance(likelihood, Classification):
        found["linear"] = MLP((), likelihood=likelihood)
    return found


def backend(network: MLP, num_rows: int, num_inputs: int, effort: float) -> MCLMC | SGHMC:
    """More effort goes in equal parts to more chains, and to longer ones."""
    num_chains = 4 if num_rows > _LARGE else 8
    more_chains = 2 * max(1, round(num_chains * effort**0.5 / 2))
    longer = effort * num_chains / more_chains
    if network.hidden and num_rows > _MOST_WHOLE:
        length = max(_LEAST_STEPS, _LEAST_EPOCHS * num_rows / _BATCH_SIZE) * longer
        return SGHMC(
            num_chains=more_chains,
            batch_size=_BATCH_SIZE,
            cycle_length=math.ceil(length / (_NUM_BURN_IN + _NUM_CYCLES)),
            num_annealing=0,
            num_burn_in=_NUM_BURN_IN,
            num_cycles=_NUM_CYCLES,
        )
    work = _WORK * np.clip(num_rows / _GROWS_FROM, 1, _MOST_GROWTH)
    size = sum(a * b for a, b in pairwise((num_inputs, *network.hidden, 2)))
    steps = min(work / (num_chains * size * num_rows), _STEPS_PER_ROW * num_rows)
    steps = np.clip(steps, *_STEPS) if network.hidden else _STEPS[0]
    num_draws = math.ceil(_NUM_DRAWS / num_chains)
    thinning = math.ceil(steps * longer / 2 / num_draws)
    return MCLMC(
        num_chains=more_chains,
        num_draws=num_draws,
        thinning=thinning,
        energy_variance=_ENERGY_VARIANCE,
    )


def fit_table(
    x: Any, y: Any, likelihood: Likelihood, effort: float, seed: int, progress: bool
) -> Ensemble:
    """Fit the networks, and combine them."""
    require_positive("effort", effort)
    require_flag("progress", progress)
    members, inputs = _members(likelihood, y), read_columns(x, automatic=True)
    num_rows, num_inputs = inputs.numbers.shape
    jobs = {
        name: make_job(
            network, inputs, y, backend=backend(network, num_rows, num_inputs, effort), seed=seed
        )
        for name, network in members.items()
    }
    results = {name: run(job, progress) for name, job in jobs.items()}
    ensemble = combine(results, next(iter(members.values())).likelihood)
    if not (report := ensemble.diagnose()).predictions_settled:
        failed = [check for check in report._checks if not (check.ok or check.spares_predictions)]
        findings = " ".join(check.finding for check in failed)
        warn(
            f"The predictions have not settled. {findings} Set effort={4 * effort:g}, which takes "
            "4 times as long.",
            SamplingWarning,
        )
    return ensemble


def combine(results: dict[str, Result], likelihood: Likelihood) -> Ensemble:
    """Stack chains' fits to one table under this likelihood, and correct the mixture's doubt."""
    left_out = [leave_out(result) for result in results.values()]
    weights = stacking_weights(left_out)
    ensemble = Ensemble(results, weights=weights)
    if isinstance(likelihood, Classification):
        return calibrated(ensemble, calibration.sharpness(left_out, weights))
    if isinstance(likelihood, Regression) and likelihood.df:
        return calibrated(ensemble, calibration.spread(left_out, weights, likelihood.df))
    return ensemble  # under normal noise, importance sampling cannot reach a row's absence


def _members(likelihood: Likelihood, y: Any) -> dict[str, MLP]:
    if isinstance(likelihood, Classification):
        return networks(likelihood)
    ties = pd.DataFrame(y).apply(lambda column: column.value_counts(normalize=True).max()).max()
    if ties == 1:
        return {"linear": MLP((), likelihood=_PLAIN_NOISE)}
    return networks(_PLAIN_NOISE if ties > _MANY_TIES else likelihood)
