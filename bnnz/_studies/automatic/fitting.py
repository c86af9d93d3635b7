"""Try the members on held-out rows, go on with all the rows, and judge the predictions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.base import warm_started
from bnnz._compile.blocks import count_rows, join, take
from bnnz._core.errors import SamplingWarning, require_flag, require_positive, warn
from bnnz._diagnostics.report import Check
from bnnz._networks.likelihoods import Classification, Likelihood
from bnnz._results.ensemble import Ensemble, with_verdict
from bnnz._results.mixture import Summary
from bnnz._results.result import parts_of
from bnnz._running.fit import run
from bnnz._running.job import describe, make_job
from bnnz._running.preparation import with_start
from bnnz._studies.automatic import ridge, settings, targets, verdict
from bnnz._studies.automatic.pilot import Pilot, Points, run_pilots
from bnnz._studies.automatic.rows import read_rows
from bnnz._studies.automatic.stacking import stacking_weights
from bnnz._studies.folds import dealt

_NAME = "network"  # in the ensemble
_EQUAL_SHARE = 0.25  # of the final chains, which the members get whatever their weights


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
    """Fit a table. The chains go on from those of an `earlier` fit, if that was to the same one."""
    require_positive("effort", effort)
    require_flag("progress", progress)
    table = read_rows(x, y, sample_weight, has_classes)
    num_rows, rng = len(table.y), np.random.default_rng(0)
    rows = np.sort(rng.permutation(num_rows)[: settings.num_pilot_rows(num_rows)])
    inputs = ridge.design(table.x, rows, settings.num_ramps(table.x))
    likelihood: Likelihood = Classification()
    if not has_classes:
        values, likelihood = targets.prepared(table.y, inputs, rows)
        table = table._replace(y=values)
    network = settings.network(table.x, likelihood)
    job = make_job(network, table.x, table.targets, seed=seed, sample_weight=table.weights)
    runs, description = settings.effort_for(num_rows, job.target.dimension, effort), describe(job)
    data = tuple(description[name] for name in ("x", "y", "sample_weight", "jax_enable_x64"))
    earlier = earlier if earlier and earlier.data == data else None

    encoded, row_weights = np.asarray(job.target.y)[rows], table.weights[rows]
    folds = dealt(np.arange(len(rows)), settings.NUM_FOLDS, encoded if has_classes else None)
    if earlier:
        starts, pilot = earlier.pilot_ends, warm_started(runs.pilot)
    else:
        by_member = settings.starts(len(job.encoding.x.groups()[1])).values()
        starts, pilot = (
            [with_start(job.target, own, 1).start or {} for own in by_member],
            runs.pilot,
        )
    pilots = run_pilots(job._replace(backend=pilot), starts, rows, folds, progress)
    weights = stacking_weights(np.array([own.held_out.log_prob for own in pilots]), row_weights)

    if earlier:
        target = with_start(job.target, earlier.ensemble.results[_NAME], settings.NUM_CHAINS)
    else:
        target = dataclasses.replace(job.target, start=_shared_out(pilots, weights))
    result = run(
        job._replace(target=target, backend=warm_started(runs.final) if earlier else runs.final),
        progress,
    )

    summaries = (own.held_out for own in pilots)
    held_out = jax.tree.map(lambda *parts: np.average(parts, 0, weights), *summaries)
    remedy = f"Set warm_start=True and effort={max(1, 4 * effort):g}, and fit again."
    log_likelihoods = parts_of(result).outcome.log_likelihood.reshape(settings.NUM_CHAINS, -1)
    num_targets = encoded[0].size
    checks = (
        verdict.settled(log_likelihoods / np.sum(table.weights) / num_targets, remedy),
        *_held_out_checks(held_out, encoded, row_weights, inputs, has_classes, remedy),
    )
    if findings := [check.finding for check in checks if not check.ok]:
        warn(" ".join(["The predictions failed a check.", *findings, remedy]), SamplingWarning)
    ensemble = with_verdict(Ensemble({_NAME: result}, weights="equal"), checks)
    return Fitted(ensemble, data, [own.ends for own in pilots])


def _shared_out(pilots: list[Pilot], weights: np.ndarray) -> Points:
    """The final chains' starts: each member's last draws, for its share of the chains.

    The pilot is short, and a member that is behind there can end ahead, so each gets some.
    """
    weights = (1 - _EQUAL_SHARE) * weights + _EQUAL_SHARE / len(weights)
    counts = np.diff(np.round(settings.NUM_CHAINS * np.cumsum(weights)), prepend=0).astype(int)
    parts = [
        take(own.ends, np.arange(count) % count_rows(own.ends))
        for own, count in zip(pilots, counts, strict=True)
    ]
    return jax.device_put(join(parts))


def _held_out_checks(
    held_out: Summary,
    y: np.ndarray,
    weights: np.ndarray,
    inputs: np.ndarray,
    has_classes: bool,
    remedy: str,
) -> tuple[Check, Check]:
    """Squared errors are those of the encoded y, or of the classes' indicators."""
    mean = held_out.mean.reshape(len(y), -1)
    truth = np.eye(mean.shape[1])[y] if has_classes else y.reshape(mean.shape).astype(float)
    seen = ~np.isnan(truth)
    truth = np.where(seen, truth, mean)
    errors, reference = (
        np.sum(seen * squares, axis=1)
        for squares in ((truth - mean) ** 2, ridge.squared_residuals(inputs, truth))
    )
    calibration = verdict.confidence if has_classes else verdict.coverage
    return (
        calibration(held_out, y, weights, remedy),
        verdict.accuracy(errors, reference, weights, remedy),
    )
