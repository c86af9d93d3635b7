"""What the plots have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from bnnz._core.errors import require_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Markers and lines, so that series differ without their colours.
STYLES = (("o", "-"), ("s", "--"), ("^", "-."), ("D", (0, (3, 1, 1, 1, 1, 1))), ("v", (0, (5, 1))))
_LABELS = {
    "mse": "Test mean squared error",
    "cross_entropy": "Test cross-entropy",
    "log_density": "Test log density per row",
    "accuracy": "Test accuracy",
    "log_evidence": "Log evidence",
    "dimension": "Dimension",
}


def given_or_new(ax: Axes | None) -> Axes:
    """The user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only now, so that importing bnnz starts no graphics

    return pyplot.subplots(layout="constrained")[1]


def choose_score(table: pd.DataFrame, score: str | None) -> str:
    """The column asked for, or by default the test loss."""
    if score is None and not {"mse", "cross_entropy"} & set(table):
        raise ValueError("The table has no test loss. Make it with test=(x, y), or name a score.")
    score = score or ("mse" if "mse" in table else "cross_entropy")
    require_choice("score", score, table.select_dtypes("number").columns)
    return score


def label_of(column: str) -> str:
    """An axis label."""
    return _LABELS.get(column, column)
