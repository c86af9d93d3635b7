"""Plots of the cold-posterior study."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bnnz._diagnostics.convergence import standard_error
from bnnz._results.result import Result
from bnnz._studies.choice import TemperatureChoice
from bnnz.plot._shared import (
    STYLES,
    add_legend,
    choose_score,
    given_or_new,
    label_axes,
    label_of,
    label_rows,
    series_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TEMPERATURES = {
    "full": "Temperature",
    "likelihood": "Likelihood temperature",
    "prior": "Prior temperature",
}


def sweep(
    table: pd.DataFrame | TemperatureChoice, *, score: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a score against the temperature, with one line for each backend.

    A line is the mean over the seeds, and its band is their range. `MAP` is a horizontal line. A
    cross marks each run that failed a check.

    Args:
        table: What `bnnz.sweep` returned, or some of its rows. It may also be what
            `choose_temperature` returned. The chosen temperature is then marked, and the bars
            extend two standard errors of each gain over T = 1 to either side.
        score: The column to plot. By default it is `log_density`, which also reflects the quality
            of the predictive uncertainty.
    """
    chosen = table.temperature if isinstance(table, TemperatureChoice) else None
    table = table.table if isinstance(table, TemperatureChoice) else table
    if not isinstance(table, pd.DataFrame) or not {"backend", "tempering", "ok"} <= set(table):
        raise TypeError("plot.sweep takes the table that bnnz.sweep returns.")
    if table["tempering"].nunique() != 1:
        raise ValueError("The table must hold rows of exactly one kind of tempering.")
    score = choose_score(table, score or ("log_density" if "log_density" in table else None))
    ax = given_or_new(ax)
    groups = table.dropna(subset=score).groupby("backend", sort=False)
    for (name, runs), (marker, line) in zip(groups, cycle(STYLES)):
        label = series_label(name)
        if runs["temperature"].isna().all():
            label = "MAP" if label == "map" else label
            label = label if runs["ok"].all() else f"{label} (failed a check)"
            ax.axhline(runs[score].mean(), color="0.25", linestyle=":", label=label)
            ax.axhspan(runs[score].min(), runs[score].max(), color="0.5", alpha=0.15, linewidth=0)
            continue
        curve = runs.groupby("temperature")[score].agg(["mean", "min", "max"])
        (drawn,) = ax.plot(curve.index, curve["mean"], marker=marker, linestyle=line, label=label)
        ax.fill_between(
            curve.index, curve["min"], curve["max"], color=drawn.get_color(), alpha=0.2, linewidth=0
        )
        if "gain_error" in runs and score in ("log_density", "gain"):
            errors = 2 * runs["gain_error"]
            ax.errorbar(
                runs["temperature"], runs[score], errors, fmt="none", color=drawn.get_color()
            )
    if chosen is not None:
        ax.axvline(chosen, color="0.25", linestyle=":", label=f"chosen: T = {chosen:g}")
    failed = table[~table["ok"]].dropna(subset=["temperature", score])
    if len(failed):
        ax.plot(failed["temperature"], failed[score], "kx", markersize=10, label="failed a check")
    ax.set_xscale("log")
    if score != "log_density" and table[score].max() > 20 * table[score].min() > 0:
        ax.set_yscale("log")  # or a wild run would flatten the others
    label = label_of(score).replace("Test", "Held-out")
    label_axes(ax, _TEMPERATURES[table["tempering"].iloc[0]], label)
    add_legend(ax)
    return ax


def thermometers(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot each tensor's kinetic and configurational temperatures, divided by the target.

    This needs an `SGHMC` or `HMC` result. Dots are the kinetic temperatures of the draws, 99% of
    which should lie in the grey bars. Squares are the mean configurational temperatures, with bars
    of two standard errors, and should lie at 1.
    """
    if not isinstance(result, Result) or "thermometers" not in result.diagnostics:
        raise ValueError("Only a result of backend='sghmc' or 'hmc' has thermometers.")
    table = result.diagnostics["thermometers"].query("sampling")
    target = table["target"].iloc[0]
    names = table["tensor"].unique()
    ax = given_or_new(ax, rows=len(names))
    for place, (_, readings) in enumerate(table.groupby("tensor", sort=False)):
        hidden = "_" if place else ""  # one legend entry of each kind
        if readings["kinetic"].notna().any():
            lower, upper = readings[["lower", "upper"]].iloc[0] / target
            ax.barh(
                place, upper - lower, 0.8, left=lower, color="0.88", label=f"{hidden}99% interval"
            )
            heights = place + np.linspace(-0.35, 0.05, len(readings))
            ax.plot(
                readings["kinetic"] / target,
                heights,
                ".",
                color="C0",
                markersize=3,
                label=f"{hidden}kinetic",
            )
        ratios = (
            readings["configurational"].to_numpy().reshape(table["chain"].nunique(), -1) / target
        )
        ax.errorbar(
            ratios.mean(),
            place + 0.25,
            xerr=2 * standard_error(ratios),
            fmt="ks",
            markersize=4,
            capsize=2,
            label=f"{hidden}configurational",
        )
    if np.ptp(ax.get_xlim()) > 20:  # a wild reading would hide the intervals
        ax.set_xscale("symlog", linthresh=2)
    ax.axvline(1.0, color="0.3", linewidth=0.8)
    label_rows(ax, names)
    ax.set(xlabel=f"Reading / T, at T = {target:g}", ylabel="Tensor")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, columnspacing=1)
    return ax
