"""From a posterior's points and a user's inputs to a prediction."""

from functools import partial
from typing import Any

import numpy as np

from bnnz._compile.blocks import count_rows
from bnnz._core.errors import warn
from bnnz._results import contexts, new_rows, unknown_inputs
from bnnz._results.blockwise import make_mixture
from bnnz._results.mixture import require_response
from bnnz._results.prediction import Prediction, Rows
from bnnz._results.sites import Site
from bnnz._tables import pairing, scale_checks
from bnnz._target.padding import padded_rows


def predict_site(
    site: Site,
    points: dict[str, np.ndarray],
    weights: np.ndarray | None,
    x: Any,
    fresh: Any,
    y: Any = None,
) -> Prediction:
    """Implement `Result.predict`. If `weights` is None, the points have equal weights.

    `y` is given if the rows are about to be scored, since some models need it. If `fresh` is None,
    the rows are treated as new cases, even if they are the training rows.
    """
    target, encoding = site.target, site.encoding
    if weights is None:
        weights = np.full(count := count_rows(points), 1 / count)
    name, table = require_response(target.program).name, encoding.x.read(x)
    if fresh is None:
        predicting = target.program.predicting
        has_latents = predicting.row_latents and not predicting.is_process
        fresh = [name] if site.is_autoregressive or has_latents else []
    inputs, fresh = encoding.x.encode(table), new_rows.fresh_sites(target, fresh)
    dropped = fresh | new_rows.unfitted(target, inputs)
    checked = padded_rows(inputs) if site.padded.padding else inputs
    new_rows.require_rows(site.padded, checked, bool(dropped))
    scale_checks.warn_if_far(encoding.x, inputs, target.x)
    scale_checks.warn_if_constants_vary(encoding.x, table.numbers)

    def rows_at(first_row: int | None) -> Rows:
        keeps_latents = not dropped or (first_row is not None and not fresh)
        seen = partial(_seen, site, inputs, first_row or 0, keeps_latents)
        return Rows(table.row_index, (seen,), site.own_targets)

    if encoding.x.unknown_in(inputs) is not None:
        if not encoding.has_data:
            warn(
                "Some inputs are missing or unknown. This result was saved without its training "
                "data, so they are set to their means, and those rows' intervals are too narrow. "
                "Supply the values, or use a file that was saved with training_data=True."
            )
        kept = new_rows.without(target, points, dropped)
        blend = unknown_inputs.averaged(target, kept, weights, inputs, encoding.y)
        return Prediction(blend, encoding.y, rows_at(None))
    if site.columns is None and name in target.program.reads_y and not site.reads_y:
        new_rows.warn_of_unread_targets(target)

    def prediction(y: Any) -> Prediction:
        whole = site.encode_whole(y) if site.reads_y and y is not None else None
        pairing.require_equal_rows(len(inputs), len(inputs if whole is None else whole))
        mixture = contexts.conditioned(site, points, weights, inputs, whole, fresh)
        if mixture is None:
            if not fresh:
                new_rows.warn_if_unconditioned(target, inputs, site.is_autoregressive)
            kept = new_rows.without(target, points, dropped)
            mixture = make_mixture(site.padded, kept, weights, inputs)
        given = prediction if site.reads_y and y is None else None
        rows = rows_at(mixture.first_row)._replace(given=given)
        return Prediction(mixture, encoding.y, rows)

    return prediction(y)


def _seen(site: Site, x: np.ndarray, count: int, keeps_latents: bool, y: Any) -> np.ndarray | None:
    """The mask of y, as the model gives it after `count` training rows."""

    def after(training: Any, own: np.ndarray) -> np.ndarray:
        return np.concatenate([np.asarray(training)[:count], own]) if count else own

    targets, rows = site.encoding.y.encode(site.own_targets(y)), after(site.target.x, x)
    if keeps_latents:
        new_rows.warn_of_other_targets(site.target, targets, count)
    if site.masked_by_others:
        return site.seen_in_whole(rows, after(site.whole_target.y, site.encode_whole(y)))[count:]
    seen = new_rows.seen_entries(site.target, rows, after(site.target.y, targets))
    return None if seen is None else seen[count:]
