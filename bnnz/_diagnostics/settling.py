"""Whether chains' predictions have settled, which they may do long before the chains have mixed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bnnz._diagnostics.report import PREDICTIONS, Check

# The largest difference between two halves of the draws, in predictive sds. The error of the whole
# run is then half of this, which costs a normal prediction 0.03 nats per row.
# docs/reference/benchmarks.md has runs on both sides of this limit.
_MOST_GAP = 0.5
_LEAST_DRAWS = 4  # of each chain


class Effort(NamedTuple):
    """A run's number of chains, and the name and value of the setting for their length."""

    num_chains: int
    setting: str
    length: int

    def longer(self, factor: float) -> str:
        """How to make the chains at least this many times as long, and what that costs."""
        times = _round_factor(factor)
        return (
            f"Set {self.setting}={times * self.length}, which takes up to {times} times as long, "
            f"or keep these draws and lengthen the chains with bnnz.extend(result, {times})."
        )


class Differences(NamedTuple):
    """Differences in prediction between two halves of the chains, and two halves of each chain."""

    between_chains: float
    along_chains: float

    @classmethod
    def among(cls, diagnostics: dict[str, Any]) -> "Differences | None":
        """Read the differences from a run's diagnostics, or return None if it has none."""
        found = [diagnostics.get(f"gap_{name}") for name in cls._fields]
        return None if None in found else cls(*found)  # type: ignore[arg-type]


def differences(means: np.ndarray, variances: np.ndarray, is_discrete: bool) -> Differences | None:
    """Compute the differences from each draw's moments of y, of shape (chain, draw, entry).

    Each is a root mean square over the entries. It combines the difference in mean, in predictive
    sds, and for a continuous y also sqrt(2) times the difference in log sd. Its square is twice the
    KL divergence between two similar normals. The result is None if any moment is not finite.
    """
    if not (np.isfinite(means).all() and np.isfinite(variances).all()):
        return None
    num_chains, num_draws, _ = means.shape
    if num_draws < _LEAST_DRAWS:
        return Differences(math.nan, math.nan)
    offsets = means - means.mean(axis=(0, 1))
    squares = offsets**2 + variances
    total = np.maximum(squares.mean(axis=(0, 1)), np.finfo(float).tiny)
    parts = np.stack([offsets / np.sqrt(total), squares / total / 2**0.5][: 2 - is_discrete])
    first, second = (half.mean(axis=(1, 2)) for half in np.array_split(parts, 2, axis=2))
    # The mean square over every way of dividing the chains in two.
    between = 4 * parts.mean(axis=2).var(axis=1, ddof=num_chains > 1) / num_chains
    return Differences(
        *(float(np.sqrt(g.sum(axis=0).mean())) for g in (between, (first - second) ** 2))
    )


def check(found: Differences, effort: Effort) -> Check:
    """Check that another run would make similar predictions near the training rows."""
    between, along = found
    if math.isnan(between):
        finding = "There are too few draws to check the predictions."
        return Check(PREDICTIONS, False, math.nan, finding, effort.longer(100 / effort.length))
    finding = (
        f"The predictions of the first and second halves of the run differ by {along:.2f} "
        "predictive standard deviations"
    )
    finding += (
        f", and those of two halves of the set of chains differ by {between:.2f}."
        if effort.num_chains > 1
        else "."
    )
    times = _round_factor((max(found) / _MOST_GAP) ** 2)
    if along > between:
        remedy = (
            "The chains are still drifting. Lengthen the backend's warm-up, or continue from their "
            "last draws by calling bnnz.fit with "
            f"start=result and {effort.setting}={times * effort.length}, which takes up to "
            f"{times} times as long."
        )
    else:
        remedy = (
            "The chains settle on different fits of the data. Average over more chains by setting "
            f"num_chains={times * effort.num_chains}, which takes {times} times the CPU time."
        )
    return Check(PREDICTIONS, max(found) <= _MOST_GAP, max(found), finding, remedy)


def check_mixture(members: Sequence[Differences], weights: np.ndarray) -> Check:
    """Check an ensemble's predictions. Members' errors are independent, but drifts may add up."""
    between, along = np.transpose(members) * weights
    found = Differences(float(np.linalg.norm(between)), float(along.sum()))
    finding = (
        "The predictions of the first and second halves of the runs differ by about "
        f"{found.along_chains:.2f} predictive standard deviations, and those of two halves of the "
        f"set of chains differ by {found.between_chains:.2f}."
    )
    remedy = (
        "Fit the members with more chains or longer ones. Each member's diagnose() says which it "
        "needs."
    )
    return Check(PREDICTIONS, max(found) <= _MOST_GAP, max(found), finding, remedy)


def _round_factor(factor: float) -> int:
    """A whole number with a margin, since a run that only just passes would fail half the time."""
    return int(np.clip(np.ceil(1.5 * np.nan_to_num(factor, nan=2.0, posinf=100.0)), 2, 100))
