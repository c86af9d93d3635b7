"""A smaller copy of a result, to share: with fewer draws, or without its training data."""

import dataclasses
from typing import Any

import numpy as np

from bnnz._backends.base import traits_of
from bnnz._compile.blocks import take
from bnnz._core.errors import require_count, require_flag
from bnnz._results.parts import THINNED, Parts
from bnnz._results.sites import find_site
from bnnz._tables.columns import Columns
from bnnz._tables.encoding import Numbers


def reduced(parts: Parts, drawn: np.ndarray, num_draws: Any, training_data: Any) -> Parts:
    """What `Result.save` describes. `drawn` are the points that make up the draws."""
    require_count("num_draws", num_draws, optional=True)
    require_flag("training_data", training_data)
    parts = parts if num_draws is None else _thinned(parts, drawn, num_draws)
    return parts if training_data or not parts.encoding.has_data else _without_data(parts)


def _thinned(parts: Parts, drawn: np.ndarray, num_draws: int) -> Parts:
    """Each chain keeps as many draws as any other, evenly spaced up to its last."""
    outcome, chains = parts.outcome, drawn.reshape(traits_of(parts.backend).num_chains, -1)
    if num_draws < len(chains):
        raise ValueError(
            f"num_draws must be at least {len(chains)}, to keep one draw from each chain."
        )
    if (count := num_draws // len(chains)) >= chains.shape[1] and outcome.weights is None:
        return parts
    count = min(count, chains.shape[1])
    places = np.arange(1, count + 1) * chains.shape[1] // count - 1
    rows, figures = chains[:, places].ravel(), dict(outcome.diagnostics)
    if "sample_stats" in figures:
        figures["sample_stats"] = figures["sample_stats"].iloc[rows].reset_index(drop=True)
    outcome = dataclasses.replace(
        outcome,
        points=take(outcome.points, rows),
        log_likelihood=outcome.log_likelihood[rows],
        weights=None,
        contours=None,
        diagnostics={THINNED: len(drawn)} | figures,
    )
    return parts._replace(outcome=outcome)


def _without_data(parts: Parts) -> Parts:
    """Replace every row by the mean row, so that the data keep the shapes of the fit."""
    target, program = parts.target, parts.target.program
    predicting, response = program.predicting, program.response
    is_tied = bool(predicting.ties_rows or predicting.row_latents or parts.encoding.imputation)
    if response:
        is_tied = is_tied or response.joins_rows or find_site(target, parts.encoding, None).reads_y
    if is_tied or (program.reads_y and not response):
        raise ValueError(
            "This model needs its training data to predict, as does any series, Gaussian process "
            "or model with a latent for each row. Save it with training_data=True."
        )
    x, y = (_mean_rows(np.asarray(table)) for table in (target.x, target.y))
    return parts._replace(
        target=dataclasses.replace(target, x=x, y=y, row_weights=None),
        encoding=dataclasses.replace(
            parts.encoding, x=_without_rare_levels(parts.encoding.x), has_data=False
        ),
    )


def _without_rare_levels(encoding: Numbers) -> Numbers:
    """Drop the names of pooled rare levels, which often identify single rows.

    Predictions do not change, because an unknown level is treated as a rare one.
    """
    if not isinstance(reader := encoding.reader, Columns):
        return encoding
    columns = [dataclasses.replace(c, pooled=("(rare)",) * bool(c.pooled)) for c in reader.columns]
    return dataclasses.replace(encoding, reader=dataclasses.replace(reader, columns=tuple(columns)))


def _mean_rows(table: np.ndarray) -> Any:
    is_seen = ~np.isnan(table)
    mean = np.where(is_seen, table, 0).sum(axis=0, dtype=float) / np.maximum(is_seen.sum(axis=0), 1)
    mean = mean if table.dtype.kind == "f" else np.round(mean)
    return np.broadcast_to(mean.astype(table.dtype), table.shape)
