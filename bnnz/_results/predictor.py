"""From a posterior's points and a user's inputs to a prediction."""

from functools import partial
from typing import Any

import numpy as np

from bnnz._results import new_rows, unknown_inputs
from bnnz._results.blockwise import make_mixture
from bnnz._results.mixture import PRIOR_TEMPERATURE
from bnnz._results.prediction import Prediction, Rows
from bnnz._results.sites import Site
from bnnz._tables import scale_checks


def predict_site(
    site: Site, points: dict[str, np.ndarray], weights: np.ndarray | None, x: Any, fresh: Any
) -> Prediction:
    """What `Result.predict` describes. With no weights, the points weigh alike."""
    target, encoding = site.target, site.encoding
    if weights is None:
        count = len(next(iter(points.values())))
        weights = np.full(count, 1 / count)
    table = encoding.x.read(x)
    inputs = encoding.x.encode(table)
    dropped = new_rows.fresh_sites(target, inputs, fresh)
    new_rows.require_rows(target, inputs, bool(dropped))
    scale_checks.warn_if_far(encoding.x, inputs, target.x)
    scale_checks.warn_if_constants_vary(encoding.x, table.numbers)
    points = {name: values for name, values in points.items() if name not in dropped}
    if dropped and target.temperature.prior != 1:
        points[PRIOR_TEMPERATURE] = np.full(len(weights), target.temperature.prior)
    rows = Rows(table.row_index, (partial(_seen, site, inputs, not dropped),), site.own_targets)
    if encoding.x.unknown_in(inputs) is None:
        return Prediction(make_mixture(target, points, weights, inputs), encoding.y, rows)
    blend = unknown_inputs.averaged(target, points, weights, inputs, encoding.y)
    return Prediction(blend, encoding.y, rows)


def _seen(site: Site, x: np.ndarray, keeps_latents: bool, y: Any) -> np.ndarray | None:
    targets = site.encoding.y.encode(site.own_targets(y))
    if keeps_latents:
        new_rows.warn_of_other_targets(site.target, x, targets)
    if site.masked_by_others:
        return site.seen_in_whole(x, y)
    return new_rows.seen_entries(site.target, x, targets)
