"""The figures of the experiments' tables."""

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cold import published

_SCORES = {"cross_entropy": "Test cross-entropy", "accuracy": "Test accuracy"}
_READINGS = {"kinetic_temperature": "Kinetic", "configurational_temperature": "Configurational"}
_MARKERS, _LINES = "os^Dv", (":", "--", "-.", "-")


def sweep(table: pd.DataFrame) -> Figure:
    """The scores and the thermometers against temperature, with the baselines as lines."""
    figure, (*for_scores, for_readings) = _panels(3)
    chains, optima = (table[table["backend"] == name] for name in ("SGHMC", "MAP"))
    for (score, label), ax in zip(_SCORES.items(), for_scores, strict=True):
        ax.plot(chains.groupby("temperature")[score].mean(), color="C0")
        ax.plot(chains["temperature"], chains[score], "o", color="C0", label="SGHMC")
        for (epochs, rows), line in zip(optima.groupby("epochs"), _LINES, strict=False):
            name = f"SGD, {epochs:g} epochs"
            ax.axhline(rows[score].mean(), color="0.4", linestyle=line, linewidth=1, label=name)
        ax.set(xscale="log", xlabel="Temperature", ylabel=label)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper left", ncols=5, frameon=False)
    _readings_against_temperature(chains, for_readings)
    return figure


def beside_published(table: pd.DataFrame) -> Figure:
    """Each series' scores and configurational readings, beside the published scores."""
    figure, (*for_scores, for_readings) = _panels(3)
    series = list(zip(table.groupby("backend", sort=False), _MARKERS, strict=False))
    for (score, label), ax in zip(_SCORES.items(), for_scores, strict=True):
        for (name, rows), marker in series:
            ax.plot(rows["temperature"], rows[score], f"{marker}-", label=name)
        ax.plot(published.SWEEP[score], ".-", color="0.4", linewidth=1, label="Published SGHMC")
        ax.axhline(published.SGD[score], color="0.4", linestyle=":", label="Published SGD")
        ax.set(xscale="log", xlabel="Temperature", ylabel=label)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper left", ncols=4, frameon=False)
    for (_, rows), marker in series:
        ratios = rows["configurational_temperature"] / rows["temperature"]
        for_readings.plot(rows["temperature"], ratios, f"{marker}-")
    for_readings.axhline(1, color="0.3", linewidth=0.8)
    for_readings.set(xscale="log", xlabel="Temperature", ylabel="Configurational reading / T")
    return figure


def comparison(table: pd.DataFrame) -> Figure:
    """A row of dots for each run: its scores and its thermometers."""
    figure, (*for_scores, for_readings) = _panels(3, height=1.4 + 0.35 * len(table), sharey=True)
    suffixes = table["temperature"].map(lambda level: "" if np.isnan(level) else f", T = {level:g}")
    names = table["backend"] + suffixes
    for (score, label), ax in zip(_SCORES.items(), for_scores, strict=True):
        ax.plot(table[score], names, "o")
        ax.set(xlabel=label)
        ax.locator_params(axis="x", nbins=5)
    for (column, label), marker in zip(_READINGS.items(), _MARKERS, strict=False):
        for_readings.plot(table[column] / table["temperature"], names, marker, label=label)
    for_readings.axvline(1, color="0.3", linewidth=0.8)
    for_readings.set(xlabel="Thermometer's reading / T", ylim=(names.nunique() - 0.5, -0.5))
    for_readings.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    for ax in figure.axes:
        ax.grid(axis="y", color="0.9")
    return figure


def teachers(table: pd.DataFrame) -> Figure:
    """Each sampler's cross-entropy above that of HMC at T = 1, with its range over the teachers."""
    figure, (*for_depths, for_readings) = _panels(4)
    for (depth, rows), ax in zip(table.groupby("layers"), for_depths, strict=True):
        bayes = rows.query("backend == 'HMC' and temperature == 1").set_index("seed")
        rows = rows.assign(excess=rows["cross_entropy"] - rows["seed"].map(bayes["cross_entropy"]))
        for (name, runs), style in zip(rows.groupby("backend"), ("s--", "o-"), strict=True):
            curve = runs.groupby("temperature")["excess"].agg(["mean", "min", "max"])
            ax.plot(curve["mean"], style, label=name)
            ax.fill_between(curve.index, curve["min"], curve["max"], alpha=0.2)
        ax.axhline(0, color="0.3", linewidth=0.8)
        ax.set(xscale="log", xlabel="Temperature", title=f"Hidden layers: {depth}")
    for_depths[0].set(ylabel="Test cross-entropy above HMC's at T = 1")
    for_depths[0].legend()
    _readings_against_temperature(table[table["backend"] == "SGHMC"], for_readings)
    for_readings.set(title="SGHMC's thermometers")
    return figure


def by_draws(table: pd.DataFrame) -> Figure:
    """The scores against the number of draws, for each temperature."""
    figure, axes = _panels(2)
    for (score, label), ax in zip(_SCORES.items(), axes, strict=True):
        levels = table.groupby("temperature", sort=False)
        for (level, rows), marker in zip(levels, _MARKERS, strict=False):
            curve = rows.groupby("draws")[score].mean()
            ax.plot(curve, marker=marker, markersize=4, label=f"T = {level:g}")
        ax.set(xlabel="Number of draws", ylabel=label)
        ax.locator_params(axis="x", integer=True)
    axes[0].legend()
    return figure


def by_prior(table: pd.DataFrame) -> Figure:
    """Each prior's scores against temperature, with its ensemble of optima as a dotted line."""
    figure, axes = _panels(2)
    for (score, label), ax in zip(_SCORES.items(), axes, strict=True):
        for (name, rows), marker in zip(table.groupby("prior", sort=False), _MARKERS, strict=False):
            chains = rows[rows["backend"] == "SGHMC"]
            (line,) = ax.plot(chains["temperature"], chains[score], f"{marker}-", label=name)
            for level in rows.loc[rows["backend"] == "MAP ensemble", score]:
                ax.axhline(level, color=line.get_color(), linestyle=":")
        ax.set(xscale="log", xlabel="Temperature", ylabel=label)
    axes[0].legend()
    return figure


def _panels(count: int, height: float = 3.8, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = pyplot.figure(figsize=(11.5, height), layout="constrained")
    return figure, list(figure.subplots(1, count, sharey=sharey))


def _readings_against_temperature(chains: pd.DataFrame, ax: Axes) -> None:
    for (column, label), marker in zip(_READINGS.items(), _MARKERS, strict=False):
        ratios = chains[column] / chains["temperature"]
        ax.plot(chains["temperature"], ratios, marker, fillstyle="none", label=label)
    ax.axhline(1, color="0.3", linewidth=0.8)
    ax.set(xscale="log", xlabel="Temperature", ylabel="Thermometer's reading / T")
    ax.legend()
