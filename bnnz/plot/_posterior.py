"""Plots of a posterior's parameters."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from bnnz._networks.priors import HierarchicalPrior
from bnnz._results.result import Result, parts_of
from bnnz.plot._shared import given_or_new, label_axes, label_rows, require_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BY_DEFAULT, _AT_MOST = 6, 16
_BINS = 30


def corner(result: Result, names: Iterable[str] | None = None, *, axes: Any = None) -> np.ndarray:
    """Draw a corner plot: histograms on the diagonal, and pairwise scatter plots below it.

    The parameters are in the model's units. A positive parameter that spans several orders of
    magnitude gets a logarithmic axis.

    Args:
        result: What `bnnz.fit` returned.
        names: Sites, such as "bias_1", or their entries, such as "weight_1[0, 5]", covering up to
            16 scalar parameters. By default six are shown, starting with the smallest sites.
        axes: A square array of axes, with one row for each scalar parameter.
    """
    require_result(result)
    if len(parts_of(result).outcome.log_likelihood) == 1:
        raise ValueError("This result is a single point, with no spread to draw.")
    columns = _columns(result, names)
    size = len(columns)
    if axes is None:
        from matplotlib import pyplot

        side = 1.5 * size + 1
        axes = pyplot.subplots(size, size, figsize=(side, side), layout="constrained")[1]
    if np.size(axes) != size**2:
        raise ValueError(f"{size} parameters need {size} by {size} axes, not {np.shape(axes)}.")
    axes, labels, values = np.reshape(axes, (size, size)), list(columns), list(columns.values())
    scales, edges = zip(*map(_bins, values), strict=True)
    for row, column in product(range(size), repeat=2):
        ax = axes[row, column]
        if column > row:
            ax.set_visible(False)
            continue
        if column == row:
            ax.hist(values[row], edges[row], color="C0")
            ax.set_yticks([])
        else:
            ax.plot(values[column], values[row], ".", color="C0", markersize=2, alpha=0.3)
            ax.set(yscale=scales[row], ylim=edges[row][[0, -1]])
        ax.set(xscale=scales[column], xlim=edges[column][[0, -1]])
        side_label = "" if column else labels[row] if row else "Draws"
        label_axes(ax, labels[column] if row == size - 1 else "", side_label)
        ax.tick_params(labelbottom=row == size - 1, labelleft=not column, labelsize="small")
        ax.tick_params(which="minor", labelbottom=False, labelleft=False)
    if not result.diagnose().ok:
        axes[0, 0].set_title("Failed a check", fontsize="medium")
    return axes


def relevance(result: Result, *, ax: Axes | None = None) -> Axes:
    """Rank the inputs of an `MLP` by the learned prior standard deviation of their weights.

    This needs a `HierarchicalPrior` with the granularity "input", "pooled" or "column". Dots are
    posterior medians, and bars are 50% and 90% credible intervals. An input that the network needs
    gets a large standard deviation. That of an ignored input falls only as far as the hyperprior
    allows, so a small `rate`, such as 0.01, gives a sharper contrast. Only the first layer is
    shown, so for a network with a skip connection use `Result.importance` instead.
    """
    require_result(result)
    prior = getattr(parts_of(result).target.program.source, "prior", None)
    if not isinstance(prior, HierarchicalPrior) or prior.granularity in ("single", "layer"):
        raise ValueError(
            'Relevance needs an MLP with prior=HierarchicalPrior("input"), "pooled" or "column". '
            "Result.importance gives a table under any prior."
        )
    scales = result.draws["weight_precision_1"].astype(float) ** -0.5
    encoding = parts_of(result).encoding.x
    names = encoding.input_names
    if prior.groups is not None:
        groups, names = encoding.groups()
        if tuple(groups) != prior.groups:
            names = [f"group {number}" for number in range(scales.shape[1])]
    order, places = np.argsort(-np.median(scales, axis=0)), np.arange(len(names))
    quantiles = np.quantile(scales[:, order], [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    ax = given_or_new(ax, rows=len(names))
    ax.hlines(places, *quantiles[[0, 4]], color="C0", linewidth=1, label="90%")
    ax.hlines(places, *quantiles[[1, 3]], color="C0", linewidth=4, label="50%")
    ax.plot(quantiles[2], places, "ko", markerfacecolor="white", label="median")
    label_rows(ax, [str(names[i]) for i in order])
    ax.set(xscale="log", xlabel="Prior sd of the input's weights", ylabel="Input")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:.0e}"[0] in "25" else "")
    ax.legend(loc="lower right")
    return ax


def _columns(result: Result, names: Iterable[str] | None) -> dict[str, np.ndarray]:
    draws = result.draws
    if names is None:
        chosen = sorted(parts_of(result).outcome.points, key=lambda site: draws[site].size)
    else:
        chosen = [names] if isinstance(names, str) else list(names)
    columns: dict[str, np.ndarray] = {}
    for name in chosen:
        site = name if name in draws else str(name).rpartition("[")[0]
        if site not in draws:
            raise ValueError(
                f"{name!r} is neither a site nor an entry of one. The sites are {list(draws)}."
            )
        shape = draws[site].shape[1:]
        entries = {f"{site}{list(i) if i else ''}": draws[site][:, *i] for i in np.ndindex(shape)}
        if site != name:
            entries = {
                k: v for k, v in entries.items() if k.replace(" ", "") == name.replace(" ", "")
            }
            if not entries:
                raise ValueError(f"There is no {name}: site {site!r} has the shape {shape}.")
        columns |= entries
        if names is None and len(columns) >= _BY_DEFAULT:
            return dict(list(columns.items())[:_BY_DEFAULT])
    if not 0 < len(columns) <= _AT_MOST:
        raise ValueError(
            f"names must cover 1 to {_AT_MOST} numbers, not {len(columns)}. Name single entries, "
            "such as 'weight_1[0, 5]'."
        )
    return columns


def _bins(values: np.ndarray) -> tuple[str, np.ndarray]:
    """The axis's scale, and the histogram's edges on it."""
    values = values.astype(float)
    if values.max() > 100 * values.min() > 0 and values.max() > 5 * np.median(values):
        return "log", np.geomspace(values.min(), values.max(), _BINS + 1)
    return "linear", np.histogram_bin_edges(values, _BINS)
