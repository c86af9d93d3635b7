"""Plots of many models' evidences and scores."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any

import pandas as pd

from bnnz._core.errors import require_choice
from bnnz._studies.compare import Comparison
from bnnz.plot._shared import (
    STYLES,
    TEST_LOSSES,
    add_legend,
    choose_score,
    given_or_new,
    label_axes,
    label_of,
    series_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Bbox

_MOST_NAMES = 12


def evidence(
    table: pd.DataFrame | Comparison,
    *,
    score: str | None = None,
    by: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each model's log evidence against its test loss, with error bars.

    The points are labelled if there are at most twelve models. A hollow marker shows a run that
    failed a check.

    Args:
        table: What `bnnz.compare` returned, its table, or one with the same columns.
        score: The column for the horizontal axis. By default it is `mse` or `cross_entropy`, or
            the dimension if the comparison had no test rows.
        by: A column to group by. Each of its values gets its own marker and legend entry.
    """
    table = _as_table(table, "log_evidence")
    if score is None and not TEST_LOSSES & set(table):
        return dimension(table, by=by, ax=ax)
    return _scatter(table, choose_score(table, score), "log_evidence", by, ax)


def dimension(
    table: pd.DataFrame | Comparison,
    *,
    score: str = "log_evidence",
    by: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each model's log evidence, or a score such as "mse", against its dimension.

    The arguments and markers are those of `evidence`.
    """
    table = _as_table(table, "dimension")
    ax = _scatter(table, "dimension", choose_score(table, score), by, ax)
    ax.locator_params("x", integer=True)
    return ax


def widths(
    table: pd.DataFrame | Comparison, *, score: str = "log_evidence", ax: Axes | None = None
) -> Axes:
    """Plot the log evidence, or a score such as "mse", against the network's width.

    The band extends two standard errors to either side. A hollow marker shows a width whose run
    failed a check.

    Args:
        table: What `bnnz.compare_widths` returned, or its table.
        score: The column for the vertical axis.
    """
    table = _as_table(table, "log_evidence")
    if table.index.name != "width":
        raise TypeError("Pass what bnnz.compare_widths returned, or a table indexed by width.")
    table, score, ax = table.sort_index(), choose_score(table, score), given_or_new(ax)
    (line,) = ax.plot(table.index, table[score], "o-", markersize=4)
    failed, colour = table[~table["ok"]], line.get_color()
    if len(failed):
        ax.plot(failed.index, failed[score], "o", color=colour, mfc="white", label="failed a check")
        add_legend(ax)
    if (errors := table.get(f"{score}_error")) is not None:
        band = table[score] - 2 * errors, table[score] + 2 * errors
        ax.fill_between(table.index, *band, color=colour, alpha=0.2, linewidth=0)
    ax.locator_params("x", integer=True)
    label_axes(ax, "Hidden units", label_of(score))
    return ax


def _as_table(table: Any, column: str) -> pd.DataFrame:
    table = table.table if isinstance(table, Comparison) else table
    if not isinstance(table, pd.DataFrame) or column not in table:
        raise TypeError(f"Pass what bnnz.compare returned, or a table with the column {column!r}.")
    if "temperature" in table and table["temperature"].nunique() > 1:
        raise ValueError("Evidences at different temperatures are not comparable. Use plot.sweep.")
    return table


def _scatter(table: pd.DataFrame, x: str, y: str, by: str | None, ax: Axes | None) -> Axes:
    if by is not None:
        require_choice("by", by, table.columns)
    ax, missing = given_or_new(ax), table[[x, y]].isna().any(axis=1)
    if missing.any():
        ax.set_title(f"Not shown: {missing.sum()} with no result", loc="right", fontsize="small")
    table = table[~missing]
    table = table if "ok" in table else table.assign(ok=True)
    groups = table.groupby(by, sort=False, dropna=False) if by else [(None, table)]
    for (label, rows), (marker, _) in zip(groups, cycle(STYLES)):
        passed, failed = rows[rows["ok"]], rows[~rows["ok"]]
        (drawn,) = ax.plot(passed[x], passed[y], marker, label=series_label(label) if by else None)
        colour = drawn.get_color()
        ax.plot(failed[x], failed[y], marker, color=colour, markerfacecolor="white")
        errors = rows.get(f"{y}_error"), rows.get(f"{x}_error")
        ax.errorbar(rows[x], rows[y], *errors, fmt="none", color=colour, linewidth=0.7, zorder=1)
    if not table["ok"].all():
        ax.plot([], [], "o", color="0.3", markerfacecolor="white", label="failed a check")
    if len(table) <= _MOST_NAMES and not isinstance(table.index, pd.RangeIndex):
        _name_points(ax, table[x], table[y])
    if by or not table["ok"].all():
        add_legend(ax)
    label_axes(ax, label_of(x), label_of(y))
    return ax


def _name_points(ax: Axes, x: pd.Series, y: pd.Series) -> None:
    """Label the points from the top down, moving each label below any that it would cover."""
    ax.margins(0.1)
    ax.autoscale_view()
    taken: list[Bbox] = []
    for up, across, name in sorted(zip(y, x, map(str, x.index), strict=True), reverse=True):
        inward, side = (5, "left") if across <= (x.min() + x.max()) / 2 else (-5, "right")
        text = ax.annotate(
            name, (across, up), (inward, 5), textcoords="offset points", ha=side, parse_math=False
        )
        for height in range(5, -15 * _MOST_NAMES, -3):
            text.xyann = inward, height
            if not text.get_window_extent().count_overlaps(taken):
                break
        taken.append(text.get_window_extent())
