"""The course of a nested run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bnnz._results.result import Result, parts_of
from bnnz.plot._shared import given_or_new, require_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def progress(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot a nested sampling run's log-likelihood and posterior mass against its depth.

    The depth is -log X, where X is the remaining prior mass. In a sound run the replicates lie on
    one curve, and the posterior mass falls to zero before the end. The first tenth of the depth,
    where the likelihood is far lower, may lie below the plotted range.
    """
    require_result(result)
    parts = parts_of(result)
    run = parts.contours().tempered(1.0, parts.log_jacobian)
    depth, weights = -run.log_volume, run.integrate()[1]
    ax = given_or_new(ax)
    mass, edges = np.histogram(depth, 100, weights=weights)
    upright = ax.get_xaxis_transform()
    heights = 0.4 * mass / mass.max()
    ax.stairs(heights, edges, fill=True, color="0.8", transform=upright, label="posterior mass")
    for number, part in enumerate(run.replicates()):
        label = "_" if number else "replicates"
        ax.plot(-part.log_volume, part.death, "--", color="C0", linewidth=0.8, label=label)
    ax.plot(depth, run.death, "k", label="whole run")
    shown = run.death[np.isfinite(run.death) & (depth >= depth[-1] / 10)]
    margin = 0.05 * np.ptp(shown) or 1.0
    ax.set_ylim(shown[0] - margin, shown[-1] + margin)
    ax.set(xlabel="Depth: minus the log of the prior mass left", ylabel="Log-likelihood")
    ax.legend(loc="center right")
    return ax
