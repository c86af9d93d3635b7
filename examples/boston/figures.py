"""The study's pictures, with ours beside the paper's."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import bnnz
from boston.tables import read


def draw_networks(table: pd.DataFrame, folder: Path) -> None:
    """Evidence against test loss, and both against dimension, without the linear models."""
    sources = {"bnnz": _for_plots(table), "Javid et al.": _for_plots(read("paper_table1"))}
    figure = Figure(figsize=(10, 11), layout="constrained")
    axes = figure.subplots(3, 2, sharex="row", sharey="row")
    for (title, rows), column in zip(sources.items(), axes.T, strict=True):
        hierarchical = rows[rows["prior"] != "fixed"]
        bnnz.plot.evidence(rows, by="family", ax=column[0]).set_title(f"{title}: 45 networks")
        bnnz.plot.dimension(hierarchical, by="family", ax=column[1])
        bnnz.plot.dimension(hierarchical, score="mse", by="family", ax=column[2])
        column[1].set_title(f"{title}: the 27 hierarchical networks")
    figure.savefig(folder / "boston_networks.png", dpi=85)


def draw_posterior(result: bnnz.Result, folder: Path) -> None:
    """The scales and the last layer of a small network."""
    figure = Figure(figsize=(7.5, 7.5), layout="constrained")
    names = ["noise_precision", "precision", "weight_2", "bias_2"]
    bnnz.plot.corner(result, names, axes=figure.subplots(5, 5))
    figure.savefig(folder / "boston_corner.png", dpi=85)


def _for_plots(table: pd.DataFrame) -> pd.DataFrame:
    """The hierarchical families go first, and so keep their markers in every panel."""
    table = table.dropna(subset="hidden").rename(columns=lambda name: name.removeprefix("test_"))
    table = table.assign(family=table["activation"] + ", " + table["prior"])
    return table.sort_values("prior", key=lambda prior: prior == "fixed", kind="stable")
