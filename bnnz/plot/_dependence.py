"""The plot of partial dependence."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any

import pandas as pd

from bnnz._results.ensemble import Ensemble
from bnnz._results.result import Result
from bnnz.plot._shared import (
    STYLES,
    add_legend,
    given_or_new,
    label_axes,
    require_result,
    series_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SPACING = 0.4  # of the distance between two levels, over which their outputs are spread


def partial_dependence(
    result: Result | Ensemble,
    column: Any,
    *,
    x: Any = None,
    grid: Any = None,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw the partial dependence on one input, with its credible band, or bars for a category.

    The arguments are those of `Result.partial_dependence`.
    """
    require_result(result, Ensemble)
    table, ax = result.partial_dependence(column, x=x, grid=grid, prob=prob), given_or_new(ax)
    has_several = table.index.nlevels > 1
    curves = list(table.groupby(level=0, sort=False)) if has_several else [(None, table)]
    for number, ((name, rows), (marker, line)) in enumerate(zip(curves, cycle(STYLES))):
        values, label = rows.index.get_level_values(-1), series_label(name) if has_several else None
        if isinstance(values, pd.CategoricalIndex):
            places = values.codes + _SPACING * ((number + 0.5) / len(curves) - 0.5)
            (drawn,) = ax.plot(places, rows["mean"], marker, label=label)
            ax.vlines(places, rows["lower"], rows["upper"], color=drawn.get_color())
            ax.set_xticks(values.codes, map(str, values), parse_math=False)
            ax.tick_params("x", labelrotation=90 * (len(values) > 6))
        else:
            rows = rows.set_axis(values).sort_index()
            (drawn,) = ax.plot(rows.index, rows["mean"], linestyle=line, label=label)
            band = rows["lower"], rows["upper"]
            ax.fill_between(rows.index, *band, color=drawn.get_color(), alpha=0.25, linewidth=0)
    if has_several:
        add_legend(ax)
    quantity = "probability" if table.index.names[0] == "class" and has_several else "prediction"
    label_axes(ax, str(column), f"Mean {quantity}, with its {prob:.0%} interval")
    return ax
