"""Kinetic and configurational temperatures (Wenzel et al. 2020, arXiv:2002.02405).

Take a tensor theta of size d, with momentum m, mass M and potential U. Its kinetic temperature is
m.m / (M d), and its configurational temperature is (theta - c).grad U / d for any fixed point c.
Both have the mean T. The kinetic temperature times d / T is chi-square with d degrees of freedom.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bnnz._diagnostics.convergence import standard_error
from bnnz._diagnostics.report import Check

OVERALL = "overall"
_LEVEL = 0.99
_TOLERANCE = 0.1  # of the target; smaller errors pass even when they are significant
_MIN_INSIDE = 0.9


def tabulate(
    sizes: dict[str, int],
    target: np.ndarray,
    sampling: np.ndarray,
    kinetic: np.ndarray,
    configurational: np.ndarray,
) -> pd.DataFrame:
    """One row for each chain, reading and tensor, and one more for all tensors together.

    Args:
        sizes: The tensors' sizes, by name.
        target: The temperature that each reading should show.
        sampling: Whether each reading belongs to a kept draw.
        kinetic, configurational: Shape (chain, reading, tensor). NaN where there is no reading.
    """
    counts = np.array(list(sizes.values()))
    shares, counts = counts / counts.sum(), np.append(counts, counts.sum())
    kinetic, configurational = (np.dstack([a, a @ shares]) for a in (kinetic, configurational))
    chain, reading, tensor = np.indices(kinetic.shape).reshape(3, -1)
    lower, upper = (end / counts for end in stats.chi2.interval(_LEVEL, counts))
    return pd.DataFrame(
        {
            "chain": chain,
            "reading": reading,
            "sampling": sampling[reading],
            "tensor": np.array([*sizes, OVERALL], dtype=object)[tensor],
            "size": counts[tensor],
            "target": target[reading],
            "kinetic": kinetic.ravel(),
            "lower": target[reading] * lower[tensor],
            "upper": target[reading] * upper[tensor],
            "configurational": configurational.ravel(),
        }
    )


def summarise(table: pd.DataFrame, if_hot: str, if_cold: str) -> tuple[dict[str, Any], list[Check]]:
    """Return the diagnostics and checks of the temperatures at the kept draws."""
    kept = table[table["sampling"]]
    overall, tensors = kept[kept["tensor"] == OVERALL], kept[kept["tensor"] != OVERALL]
    target = float(kept["target"].iloc[0])
    figures: dict[str, Any] = {"thermometers": table}
    checks = []
    has_momentum = kept["kinetic"].notna().any()
    for kind in ("kinetic", "configurational")[0 if has_momentum else 1 :]:
        readings = overall[kind].to_numpy().reshape(kept["chain"].nunique(), -1)
        # The sd of the kinetic temperature is known. Using it keeps a burst of excess temperature
        # from inflating its own standard error.
        sd = target * (2 / overall["size"].iloc[0]) ** 0.5 if kind == "kinetic" else None
        mean, error = float(readings.mean()), standard_error(readings, sd)
        ok = abs(mean - target) <= max(_TOLERANCE * target, 4 * error)
        finding = f"The {kind} temperature is {mean:.3g} ± {error:.2g}, and should be {target:.3g}."
        figures[f"{kind}_temperature"] = mean
        remedy = if_cold if mean < target else if_hot
        checks.append(Check(f"{kind}_temperature", ok, mean, finding, remedy, True))
    if has_momentum:
        inside = tensors["kinetic"].between(tensors["lower"], tensors["upper"])
        figures["fraction_in_interval"] = fraction = float(inside.mean())
        by_chance = stats.binom.cdf(inside.sum(), len(inside), _LEVEL) > 1e-3
        finding = (
            f"{fraction:.0%} of the tensors' kinetic temperatures lie in their expected "
            f"{_LEVEL:.0%} interval."
        )
        ok = fraction >= _MIN_INSIDE or by_chance
        is_cold = (tensors["kinetic"] < tensors["lower"]).sum() > (~inside).sum() / 2
        remedy = if_cold if is_cold else if_hot
        checks.append(Check("fraction_in_interval", ok, fraction, finding, remedy, True))
    return figures, checks
