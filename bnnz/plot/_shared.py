"""What the plots have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from bnnz._core.errors import require_choice
from bnnz._results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Markers and lines, so that series differ without their colours.
STYLES = (("o", "-"), ("s", "--"), ("^", "-."), ("D", (0, (3, 1, 1, 1, 1, 1))), ("v", (0, (5, 1))))
TEST_LOSSES = {"mse", "cross_entropy"}
_SHOWN = "\N{ZERO WIDTH SPACE}"
_LABELS = {
    "mse": "Test mean squared error",
    "cross_entropy": "Test cross-entropy",
    "log_density": "Test log density per row",
    "gain": "Gain in log density per row, over T = 1",
    "accuracy": "Test accuracy",
    "log_evidence": "Log evidence",
    "dimension": "Dimension",
}


def given_or_new(ax: Axes | None, rows: int = 0) -> Axes:
    """The user's axes, or those of a new figure, tall enough for that many labelled rows."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only now, so that importing bnnz starts no graphics

    width, height = pyplot.rcParams["figure.figsize"]
    return pyplot.subplots(figsize=(width, max(height, 1 + rows / 7)), layout="constrained")[1]


def label_rows(ax: Axes, names: Any) -> None:
    """Name the heights 0, 1, 2 and so on, from the top down."""
    ax.set_yticks(
        range(len(names)),
        names,
        parse_math=False,
        fontsize="medium" if len(names) < 20 else "x-small",
    )
    ax.set_ylim(len(names) - 0.5, -0.5)


def series_label(name: Any) -> str:
    """A user's name as a label for `add_legend`. Matplotlib hides one with a leading underscore."""
    return f"{_SHOWN}{name}" if str(name).startswith("_") else str(name)


def add_legend(ax: Axes) -> None:
    """A legend whose labels are text, whatever dollar signs they hold."""
    for text in ax.legend().get_texts():
        text.set(text=text.get_text().removeprefix(_SHOWN), parse_math=False)


def label_axes(ax: Axes, x: str, y: str) -> None:
    """Label the axes with plain text, whatever dollar signs it holds."""
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def require_result(result: Any, *others: type) -> None:
    """Raise unless it is what `fit` returns, or of one of the other classes."""
    if not isinstance(result, (Result, *others)):
        also = "".join(f", or an {kind.__name__}" for kind in others)
        raise TypeError(
            f"result must be what bnnz.fit returns{also}, not {type(result).__name__}. For an "
            "estimator, pass its result_. For an ensemble, pass one of its results."
        )


def choose_score(table: pd.DataFrame, score: str | None) -> str:
    """The column asked for, or by default the test loss."""
    if score is None and not TEST_LOSSES & set(table):
        raise ValueError("The table has no test loss. Make it with test=(x, y), or name a score.")
    score = score or ("mse" if "mse" in table else "cross_entropy")
    require_choice("score", score, table.select_dtypes("number").columns)
    return score


def label_of(column: str) -> str:
    """An axis label."""
    return _LABELS.get(column, column)
