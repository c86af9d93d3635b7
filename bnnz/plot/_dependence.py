"""The plot of partial dependence."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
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

_MOST_LETTERS = 40  # that fit side by side under the axes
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
    """Plot the partial dependence on one input, with a credible band.

    A categorical input gets error bars instead. The arguments are those of
    `Result.partial_dependence`.
    """
    require_result(result, Ensemble)
    table, ax = result.partial_dependence(column, x=x, grid=grid, prob=prob), given_or_new(ax)
    has_several = table.index.nlevels > 1
    curves = list(table.groupby(level=0, sort=False)) if has_several else [(None, table)]
    for number, ((name, rows), (marker, line)) in enumerate(zip(curves, cycle(STYLES))):
        values, label = rows.index.get_level_values(-1), series_label(name) if has_several else None
        if isinstance(values, pd.CategoricalIndex) or len(values) <= 2:
            ticks, names = np.arange(len(values)), list(map(str, values))
            places = ticks + _SPACING * ((number + 0.5) / len(curves) - 0.5)
            (drawn,) = ax.plot(places, rows["mean"], marker, label=label)
            ax.vlines(places, rows["lower"], rows["upper"], color=drawn.get_color())
            ax.set_xticks(ticks, names, parse_math=False)
            ax.set_xlim(-0.5, len(values) - 0.5)
            ax.tick_params("x", labelrotation=90 * (len("".join(names)) > _MOST_LETTERS))
        else:
            rows = rows.set_axis(values).sort_index()
            (drawn,) = ax.plot(rows.index, rows["mean"], linestyle=line, label=label)
            band = rows["lower"], rows["upper"]
            ax.fill_between(rows.index, *band, color=drawn.get_color(), alpha=0.25, linewidth=0)
    if isinstance(values, pd.DatetimeIndex) and len(values) > 2:
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    if has_several:
        add_legend(ax)
    quantity = "probability" if table.index.names[0] == "class" and has_several else "prediction"
    label_axes(ax, str(column), f"Mean {quantity}, with its {prob:.0%} interval")
    return ax
