"""How much each input matters to the predictions, whatever the model and its prior."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bnnz._results.parts import Parts
from bnnz._results.prediction import Prediction, count_points, some_means
from bnnz._results.unknown_inputs import completions
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Table

_NUM_DRAWS = 100
# A small table is shuffled repeatedly, until it gives at least _LEAST_PAIRS pairs of rows.
_MOST_ROWS, _LEAST_PAIRS = 2000, 1000


def importance(predict: Callable[[Any], Prediction], parts: Parts, x: Any) -> pd.DataFrame:
    """The table that `Result.importance` describes."""
    encoding, rng, rows = (
        parts.encoding.x,
        np.random.default_rng(0),
        background(parts, x, _MOST_ROWS),
    )
    if len(rows) < 2:
        raise ValueError("importance needs two rows or more, because it shuffles the rows.")
    table, unit = rows.reshape(len(rows), -1), _unit(parts)

    places, names = pd.factorize(pd.Index(list(encoding.sources), tupleize_cols=False))

    def means(table: np.ndarray) -> np.ndarray:
        prediction = predict(Table(table.reshape(rows.shape)))
        found = some_means(prediction, min(_NUM_DRAWS, count_points(prediction)))
        return found.reshape(*found.shape[:2], -1).astype(float) / unit

    plain, num_shuffles = means(table), -(-_LEAST_PAIRS // len(rows))
    effects = np.zeros((len(names), len(plain)))
    for _ in range(num_shuffles):
        order = rng.permutation(len(rows))
        for place, effect in enumerate(effects):
            shuffled, own = table.copy(), places == place  # an input's features move together
            shuffled[np.ix_(order, own)] = table[np.roll(order, 1)][:, own]  # no row keeps its own
            effect += np.mean((means(shuffled) - plain) ** 2, axis=1).sum(axis=1) / 2
    sds = np.sqrt(effects / num_shuffles)
    lower, upper = np.quantile(sds, [0.05, 0.95], axis=1)
    return pd.DataFrame(
        {
            "importance": sds.mean(axis=1),
            "lower": lower,
            "upper": upper,
            "share": effects.sum(axis=1) / max(effects.sum(), np.finfo(float).tiny),
        },
        pd.Index(list(names), name="input", tupleize_cols=False),
    ).sort_values("importance", ascending=False, kind="stable")


def background(parts: Parts, x: Any, most: int) -> np.ndarray:
    """Complete rows to average over, as numbers in the user's units: from x, or the training x."""
    encoding, training = parts.encoding.x, np.asarray(parts.target.x)
    if len(encoding.row_shape) > 1:
        raise ValueError(f"This needs a table, but a row of x has shape {encoding.row_shape}.")
    if x is None:
        parts.require_data("Unless you pass rows as x, this")
    rows = training if x is None else encoding.encode(x)
    if len(rows) > most:
        rows = rows[np.random.default_rng(1).choice(len(rows), most, replace=False)]
    rows = rows if encoding.unknown_in(rows) is None else completions(training, rows)[0]
    return encoding.decode(rows)


def _unit(parts: Parts) -> Any:
    """The divisor of each output that lets their squared effects be summed into one figure."""
    if isinstance(encoding := parts.encoding.y, Labels):
        return 2**0.5  # what one class gains, another loses
    sds = (
        np.nanstd(parts.target.y, axis=0)
        if parts.encoding.has_data
        else np.ones(encoding.row_shape)
    )
    sds = np.ravel(encoding.decode_spread(sds))
    return 1.0 if len(sds) == 1 else np.where(sds > 0, sds, 1.0) * len(sds) ** 0.5
