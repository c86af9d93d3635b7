"""A figure for each experiment's table."""

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import bnnz
from cold.experiments import PRIORS
from cold.presets import Preset, Problem
from cold.runs import Study, sampled

_SCORES = {"cross_entropy": "Test cross-entropy", "accuracy": "Test accuracy"}


def draw(name: str, table: pd.DataFrame, study: Study, preset: Preset) -> Figure:
    """The figure of the experiment of this name."""
    if name in ("cifar10", "imdb"):
        return _main_sweep(table, study, getattr(preset, name))
    if name == "priors":
        return _priors(table, study, preset.hypotheses)
    figure = pyplot.figure(figsize=(11, 3.8), layout="constrained")
    if name == "bias":
        for (depth, rows), ax in zip(table.groupby("layers"), figure.subplots(1, 3), strict=True):
            bayes = rows.query("backend == 'HMC' and temperature == 1").set_index("seed")
            excess = rows["cross_entropy"] - rows["seed"].map(bayes["cross_entropy"])
            bnnz.plot.sweep(rows.assign(cross_entropy=excess), score="cross_entropy", ax=ax)
            ax.set(title=f"Hidden layers: {depth}", ylabel="Cross-entropy above HMC's at T = 1")
    elif name == "draws":
        for score, ax in zip(_SCORES, figure.subplots(1, 2), strict=True):
            _by_draws(table, score, ax)
    elif name in ("simulation", "starts"):
        columns = _SCORES
        if name == "simulation":
            columns = {
                "cross_entropy": _SCORES["cross_entropy"],
                "kinetic_temperature": "Kinetic temperature",
                "fraction_in_interval": "Share of readings in their 99% interval",
            }
        for column, ax in zip(columns, figure.subplots(1, len(columns), sharey=True), strict=True):
            ax.plot(table[column], table["backend"], "o", alpha=0.7)
            ax.set(xlabel=columns[column], ymargin=0.3)
    else:
        for score, ax in zip(_SCORES, figure.subplots(1, 2), strict=True):
            _sweep(table, score, ax)
    return figure


def _sweep(table: pd.DataFrame, score: str, ax: Axes) -> None:
    """If every run failed a check, a title says so in place of a cross on each."""
    if not table.dropna(subset="temperature")["ok"].any():
        table = table.assign(ok=table["ok"] | table["temperature"].notna())
        ax.set_title("Every sampled run failed a check", fontsize="small", loc="right")
    bnnz.plot.sweep(table, score=score, ax=ax)


def _main_sweep(table: pd.DataFrame, study: Study, problem: Problem) -> Figure:
    warm = study.result(sampled(problem)[0])
    height = max(8, warm.diagnostics["thermometers"]["tensor"].nunique() / 7)
    figure = pyplot.figure(figsize=(12, height), layout="constrained")
    left, right = figure.subfigures(1, 2)
    *for_scores, for_means = left.subplots(3)
    for score, ax in zip(_SCORES, for_scores, strict=True):
        _sweep(table, score, ax)
    means = table.groupby("temperature")[["kinetic_temperature", "configurational_temperature"]]
    ratios = means.mean().apply(lambda readings: readings / readings.index)
    ratios.plot(ax=for_means, style=["o-", "s--"], logx=True)
    for_means.axhline(1, color="0.3", linewidth=0.8)
    if ratios.abs().max(axis=None) > 20:
        for_means.set_yscale("symlog", linthresh=2)
    for_means.set(xlabel="Temperature", ylabel="Mean reading / T")
    bnnz.plot.thermometers(warm, ax=right.subplots())
    return figure


def _priors(table: pd.DataFrame, study: Study, problem: Problem) -> Figure:
    figure, (top, bottom) = pyplot.subplots(2, 2, figsize=(11, 7.5), layout="constrained")
    _sweep(table.query("tempering == 'full'"), "cross_entropy", top[0])
    parts = table[(table["tempering"] != "full") | (table["backend"] == next(iter(PRIORS)))]
    parts = parts.assign(
        tempering="full", backend=parts["backend"].replace(next(iter(PRIORS)), "Both")
    )
    _sweep(parts, "cross_entropy", top[1])
    x, y = study.data(problem)[0]
    for (label, prior), ax in zip(PRIORS.items(), bottom, strict=False):
        network = problem.with_network(prior=prior).network
        prediction = bnnz.prior_predictive(network, x[:512], y[:512], num_draws=30)
        bnnz.plot.prior_predictive(prediction, ax=ax).set_ylabel(f"Draw from the prior: {label}")
    return figure


def _by_draws(table: pd.DataFrame, score: str, ax: Axes) -> None:
    for (level, rows), style in zip(table.groupby("temperature"), ("s--", "o-"), strict=True):
        curve = rows.groupby("draws")[score].agg(["mean", "min", "max"])
        ax.plot(curve["mean"], style, label=f"T = {level:g}")
        ax.fill_between(curve.index, curve["min"], curve["max"], alpha=0.2)
    counts = np.unique(table["draws"])
    ax.set(xscale="log", xlabel="Draws in the ensemble", ylabel=_SCORES[score])
    ax.set_xticks(counts, counts)
    ax.minorticks_off()
    ax.legend()
