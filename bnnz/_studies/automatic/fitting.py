"""Run pilot chains with held-out rows, continue on all the rows, and check the predictions."""

import dataclasses
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Backend, warm_started
from bnnz._backends.chains.excursions import without_excursions
from bnnz._compile.blocks import count_rows, join, take
from bnnz._core.errors import require_flag, require_positive
from bnnz._networks.likelihoods import Classification, Likelihood
from bnnz._results.ensemble import Ensemble
from bnnz._results.result import Result, parts_of
from bnnz._running.fit import run
from bnnz._running.job import describe, make_job
from bnnz._running.preparation import with_start
from bnnz._studies.automatic import ridge, settings, targets, verdict
from bnnz._studies.automatic.held_out import HeldOut
from bnnz._studies.automatic.pilot import Pilot, Points, run_pilots
from bnnz._studies.automatic.rows import read_rows
from bnnz._studies.automatic.stacking import member_weights
from bnnz._studies.folds import dealt

_NAME = "network"  # in the ensemble


class Fitted(NamedTuple):
    """An ensemble, and what a later fit needs to continue its chains.

    Attributes:
        data: Digests of the table that was fitted.
        pilot_ends: For each member, the last draw of each fold's chain.
    """

    ensemble: Ensemble
    data: tuple[Any, ...]
    pilot_ends: list[Points]


def fit_table(
    x: Any,
    y: Any,
    sample_weight: Any,
    has_classes: bool,
    *,
    effort: float,
    seed: int,
    progress: bool,
    earlier: Fitted | None,
) -> Fitted:
    """Fit a table. The chains continue those of an `earlier` fit, if it had the same data."""
    require_positive("effort", effort)
    require_flag("progress", progress)
    table = read_rows(x, y, sample_weight, has_classes)
    num_rows, rng = len(table.y), np.random.default_rng(0)
    rows = np.sort(rng.permutation(num_rows)[: settings.num_pilot_rows(num_rows)])
    inputs = ridge.design(table.x, rows, settings.most_ramps(table.x))
    likelihood: Likelihood = Classification()
    if not has_classes:
        values, likelihood = targets.prepared(table.y, inputs, rows)
        table = table._replace(y=values)
    network = settings.network(table.x, likelihood)
    job = make_job(network, table.x, table.targets, seed=seed, sample_weight=table.weights)
    description, dimension = describe(job), job.target.dimension
    data = tuple(description[name] for name in ("x", "y", "sample_weight", "jax_enable_x64"))
    earlier = earlier if earlier and earlier.data == data else None

    encoded, row_weights = np.asarray(job.target.y)[rows], table.weights[rows]
    folds = dealt(np.arange(len(rows)), settings.NUM_FOLDS, encoded if has_classes else None)
    backend: Backend = settings.pilot_run(num_rows, dimension, effort)
    if earlier:
        starts, backend = earlier.pilot_ends, warm_started(backend)
    else:
        by_member = settings.starts(len(job.encoding.x.groups()[1])).values()
        starts = [with_start(job.target, own, 1).start or {} for own in by_member]
    pilots = run_pilots(job._replace(backend=backend), starts, rows, folds, progress)
    weights = member_weights([HeldOut(own.held_out, encoded, row_weights) for own in pilots])
    summaries = compress((own.held_out for own in pilots), weights)
    summary = jax.tree.map(lambda *parts: np.average(parts, 0, weights[weights > 0]), *summaries)
    held_out = HeldOut(summary, encoded, row_weights)

    information = table.weights.sum() * held_out.information()
    backend = settings.final_run(num_rows, dimension, effort, information)
    if earlier:
        target = with_start(job.target, earlier.ensemble.results[_NAME], settings.NUM_CHAINS)
        backend = warm_started(backend)
    else:
        target = dataclasses.replace(job.target, start=_shared_out(pilots, weights))
    parts = parts_of(run(job._replace(target=target, backend=backend), progress))

    outcome = without_excursions(parts.outcome, settings.NUM_CHAINS)
    totals = parts.outcome.log_likelihood.reshape(settings.NUM_CHAINS, -1)
    by_value = totals / table.weights.sum() / encoded[0].size
    checks = verdict.checks(by_value, held_out, inputs, effort)
    verdict.warn_if_failed(checks)
    result = Result(*parts._replace(outcome=verdict.judged_by(checks, outcome)))
    return Fitted(Ensemble({_NAME: result}, weights="equal"), data, [own.ends for own in pilots])


def _shared_out(pilots: list[Pilot], weights: np.ndarray) -> Points:
    """The final chains' starts: each member's last draws, for its share of the chains."""
    counts = np.diff(np.round(settings.NUM_CHAINS * np.cumsum(weights)), prepend=0).astype(int)
    parts = [
        take(own.ends, np.arange(count) % count_rows(own.ends))
        for own, count in zip(pilots, counts, strict=True)
    ]
    return jax.device_put(join(parts))
