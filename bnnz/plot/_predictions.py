"""Plots of predictive distributions."""

from __future__ import annotations

import math
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats

from bnnz._core.errors import each_warning_once, require_count
from bnnz._results import scores
from bnnz._results.ensemble import Ensemble
from bnnz._results.prediction import Prediction, count_points, output_names, some_means
from bnnz._results.result import Result, parts_of
from bnnz._tables import arrays, dates, frames, kinds, pairing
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

_GRID, _CURVES = 200, 2000
_LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95])


def bands(
    result: Result | Ensemble,
    x: Any,
    y: Any = None,
    *,
    along: Any = None,
    limits: tuple[float, float] | None = None,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Plot the prediction along one input, with the others fixed at the most typical row of x.

    In regression, the light band is the predictive interval for y, and the dark band is the
    credible interval for its mean, which excludes the noise. In classification, each band is the
    credible interval for a class probability.

    Args:
        result: A `Result` or an `Ensemble`.
        x: Some inputs, usually those of the fit.
        y: The targets of x, to draw as points. With several inputs, these points generally have
            other values of the fixed inputs than the curve does.
        along: The column name or number of the input to vary. It is optional if there is only one.
        limits: The range of that input. By default it is the range in x, extended by a quarter on
            each side.
        prob: The probability of each band.
    """
    require_result(result, Ensemble)
    with each_warning_once():
        name, values, grid, inputs = _slice(result, x, along, limits)
        prediction = result.predict(inputs)
    classes, outer = prediction.classes, prediction.interval(prob)
    means = some_means(prediction, _CURVES)
    inner = np.quantile(means, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    mean, lower, upper, least, most = (
        np.reshape(part, (_GRID, -1)).T for part in (prediction.mean, *outer, *inner)
    )
    targets = None if y is None or classes is not None else scores.targets(prediction, y)
    if targets is not None:
        pairing.require_same_order(x, y)
        pairing.require_equal_rows(len(values), len(targets))
    ax = given_or_new(ax)
    columns = output_names(prediction) or range(len(mean))
    labels = classes if classes is not None else columns if len(mean) > 1 else ["mean"]
    for i, (label, (marker, line)) in enumerate(zip(labels, cycle(STYLES))):
        (drawn,) = ax.plot(grid, mean[i], linestyle=line, label=series_label(label))
        fill = partial(ax.fill_between, grid, color=drawn.get_color(), linewidth=0)
        hidden = "_" if i < len(mean) - 1 else ""  # one legend entry of each kind
        what = "the probability" if classes is not None else "y"
        fill(lower[i], upper[i], alpha=0.15, label=f"{hidden}{prob:.0%} for {what}")
        if classes is None:
            fill(least[i], most[i], alpha=0.35, label=f"{hidden}{prob:.0%} for the mean")
        if targets is not None:
            points = targets.reshape(len(values), -1)[:, i]
            ax.plot(values, points, marker, color="k", markersize=3, label=f"{hidden}data")
    y_names = frames.column_names(y) or ()
    y_name = str(y_names[0]) if len(y_names) == 1 else "y"
    label_axes(ax, name, y_name if classes is None else "Probability")
    if grid.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    if np.size(inputs) > _GRID:
        ax.set_title(
            "The curve holds the other inputs at a typical row's values", fontsize="medium"
        )
    add_legend(ax)
    return ax


def calibration(result: Result | Ensemble, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Plot observed against nominal probabilities on held-out data.

    In regression the plot shows the coverage of the central intervals. In classification it shows
    the accuracy of the most probable label, in ten bins of its probability. Points below the
    diagonal mean that the model is overconfident. Each bar is a 95% confidence interval for the
    observed fraction. Intervals for counts cover more than their nominal probability.
    """
    require_result(result, Ensemble)
    pairing.require_same_order(x, y)
    prediction = scores.given(result.predict(x), y)
    targets, seen = scores.targets(prediction, y), scores.counted(prediction, y)
    if prediction.classes is None:
        claimed, counts = _LEVELS, np.full(len(_LEVELS), seen.sum())
        hits = scores.covered(prediction, targets, _LEVELS)[:, seen].sum(axis=1)
        ax_labels = "Probability of the central interval", "Share of y inside it"
    else:
        counts, confidence, hits = scores.by_confidence(prediction.mean[seen], targets[seen])
        claimed, ax_labels = confidence / counts, ("Probability of the top class", "Accuracy")
    trials = [stats.binomtest(round(k), int(n)) for k, n in zip(hits, counts, strict=True)]
    ends = np.transpose([trial.proportion_ci(method="wilson") for trial in trials])
    ax = given_or_new(ax)
    ax.plot([0, 1], [0, 1], ":", color="0.3", label="calibrated")
    ax.errorbar(claimed, hits / counts, abs(ends - hits / counts), fmt="o-", label="observed")
    ax.set(xlabel=ax_labels[0], ylabel=ax_labels[1])
    ax.legend(loc="upper left")
    return ax


def prior_predictive(
    prediction: Prediction, x: Any = None, *, num_draws: int = 30, ax: Axes | None = None
) -> Axes:
    """Plot the predictions of individual networks drawn from a prior or a posterior.

    In classification, each row of the image is one network, and shows the fraction of the data rows
    that it assigns to each class. In regression, each curve is one network's mean.

    Args:
        prediction: What `bnnz.prior_predictive` or `Result.predict` returned.
        x: In regression, each row's position on the horizontal axis. By default it is the row's
            number.
        num_draws: The maximum number of networks to show.
    """
    if not isinstance(prediction, Prediction):
        raise TypeError("Pass what bnnz.prior_predictive or Result.predict returns.")
    require_count("num_draws", num_draws)
    classes = prediction.classes
    means = some_means(prediction, min(num_draws, count_points(prediction)))
    if classes is None:
        num_rows = means.shape[1]
        places = np.arange(num_rows) if x is None else np.ravel(arrays.as_numbers("x", x))
        if len(places) != num_rows:
            raise ValueError(f"x must hold one number for each of the {num_rows} rows.")
        curves = np.moveaxis(means, 1, 0).reshape(num_rows, -1)
        ax = given_or_new(ax)
        ax.plot(np.sort(places), curves[np.argsort(places)], color="C0", linewidth=0.8, alpha=0.6)
        ax.set(xlabel="Row" if x is None else "x", ylabel="One network's mean")
        return ax
    shares = (means.argmax(axis=2)[..., None] == np.arange(len(classes))).mean(axis=1)
    ax = given_or_new(ax)
    image = ax.imshow(shares, cmap="Greys", vmin=0, vmax=1, aspect="auto", interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="Share of the rows")
    ax.set_xticks(range(len(classes)), map(str, classes), parse_math=False)
    ax.set(xlabel="Likeliest class", ylabel="Network")
    ax.set_title(f"On average, {shares.max(axis=1).mean():.0%} in one class", fontsize="medium")
    return ax


def _slice(result: Any, x: Any, along: Any, limits: Any) -> tuple[str, np.ndarray, np.ndarray, Any]:
    """The chosen input's name and values, a grid of it, and whole rows for that grid."""
    x = pd.DataFrame(x) if isinstance(x, dict) else frames.as_pandas(x)
    shape, names = frames.as_array("x", x).shape, list(frames.column_names(x) or ())
    if len(shape) > 2:
        raise ValueError(f"x must be a table, but has shape {shape}.")
    frame, numbers = pd.DataFrame(x), list(range(math.prod(shape[1:])))
    along = 0 if along is None and len(numbers) == 1 else along
    if along not in names + numbers:
        raise ValueError(f"along must be one of the inputs {names or numbers}, not {along!r}.")
    place = names.index(along) if along in names else along
    name = str(names[place]) if names else "x" if len(numbers) == 1 else f"x[{place}]"
    values, grid = _grid(name, frame.iloc[:, place], limits)
    rows = frame.iloc[[_typical_row(result, x)] * _GRID].reset_index(drop=True)
    rows.isetitem(place, grid)
    if isinstance(grid, pd.DatetimeIndex):  # the axis shows local time
        grid = grid.tz_localize(None).to_numpy()
    return name, values, grid, rows if names else rows.to_numpy().reshape(_GRID, *shape[1:])


def _grid(name: str, column: pd.Series, limits: Any) -> tuple[np.ndarray, Any]:
    if limits is not None and np.shape(limits) != (2,):
        raise ValueError(f"limits must be a pair of numbers, not {limits!r}.")
    where, cleaned = arrays.column_of("x", name), kinds.cleaned(column)
    kind, date_format = kinds.kind_of(where, column, cleaned)
    if kind == kinds.DATE:
        column = dates.as_dates(where, cleaned, date_format)
        margin = (column.max() - column.min()) / 4
        ends = (column.min() - margin, column.max() + margin) if limits is None else limits
        grid = pd.date_range(*ends, periods=_GRID)
        grid = grid.tz_localize(column.dt.tz) if grid.tz is None else grid.tz_convert(column.dt.tz)
        return column.dt.tz_localize(None).to_numpy(), grid
    if kind != kinds.NUMBER:
        raise ValueError(f"along must be an input of numbers or dates, and {name!r} is not.")
    values = kinds.as_floats(where, cleaned).to_numpy()
    least, most = np.nanmin(values), np.nanmax(values)
    margin = (most - least) / 4 or 1.0
    first, last = (least - margin, most + margin) if limits is None else limits
    return values, np.linspace(first, last, _GRID)


def _typical_row(result: Any, x: Any) -> int:
    """The index of the row nearest the medians, among those with the fewest unknown inputs."""
    first = next(iter(result.results.values())) if isinstance(result, Ensemble) else result
    rows = parts_of(first).encoding.x.encode(x).astype(float)
    table = pd.DataFrame(rows.reshape(len(rows), -1))
    distances = ((table - table.median()).abs() / table.std()).sum(axis=1)
    return int(np.lexsort((distances, table.isna().sum(axis=1)))[0])
