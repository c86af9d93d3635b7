"""Whether chains' predictions have settled, which they may do long before the chains have mixed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bnnz._diagnostics.report import PREDICTIONS, Check

# Between two halves, in predictive sds. The whole run then errs by half of this, which costs a
# normal prediction 0.03 nats a row. docs/reference/benchmarks.md has runs on both sides of it.
_MOST_GAP = 0.5
_LEAST_DRAWS = 4  # of each chain


class Effort(NamedTuple):
    """A run's chains, and the name and value of the setting that their length follows."""

    num_chains: int
    setting: str
    length: int

    def longer(self, factor: float) -> str:
        """How to make the chains at least this many times as long, and what that costs."""
        times = _round_factor(factor)
        return (
            f"Set {self.setting}={times * self.length}, which takes up to {times} times as long, "
            f"or keep these draws with bnnz.extend(result, {times})."
        )


class Differences(NamedTuple):
    """How far two halves of the draws disagree: halves of the chains, and of each chain."""

    between_chains: float
    along_chains: float

    @classmethod
    def among(cls, diagnostics: dict[str, Any]) -> "Differences | None":
        """Those in a run's diagnostics, if it has any."""
        found = [diagnostics.get(f"gap_{name}") for name in cls._fields]
        return None if None in found else cls(*found)  # type: ignore[arg-type]


def differences(means: np.ndarray, variances: np.ndarray, is_discrete: bool) -> Differences | None:
    """From each draw's moments of y, of shape (chain, draw, entry). None if they are not finite.

    A gap is the rms over entries of the difference in mean, in predictive sds, and for a real y of
    sqrt(2) times the difference in log sd. Its square is twice the divergence of two close normals.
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
    """Whether another run would predict alike, near the training rows."""
    between, along = found
    if math.isnan(between):
        finding = "The draws are too few to judge the predictions."
        return Check(PREDICTIONS, False, math.nan, finding, effort.longer(100 / effort.length))
    finding = f"The run's two halves predict {along:.2f} predictive sd apart"
    finding += f", and two halves of its chains {between:.2f}." if effort.num_chains > 1 else "."
    times = _round_factor((max(found) / _MOST_GAP) ** 2)
    if along > between:
        remedy = (
            "The chains are still on their way. Go on from their ends, with start=result and "
            f"{effort.setting}={times * effort.length}, which takes up to {times} times as long."
        )
    else:
        remedy = (
            f"Each chain keeps to its own fit. Average more of them, with num_chains="
            f"{times * effort.num_chains}, which takes {times} times the CPU time."
        )
    return Check(PREDICTIONS, max(found) <= _MOST_GAP, max(found), finding, remedy)


def check_mixture(members: Sequence[Differences], weights: np.ndarray) -> Check:
    """Likewise for an ensemble. Its members' chains err independently, but may drift together."""
    between, along = np.transpose(members) * weights
    found = Differences(float(np.linalg.norm(between)), float(along.sum()))
    finding = (
        f"The runs' two halves predict about {found.along_chains:.2f} predictive sd apart, and two "
        f"halves of their chains {found.between_chains:.2f}."
    )
    remedy = "Give the members more chains, or longer ones, as their own verdicts say."
    return Check(PREDICTIONS, max(found) <= _MOST_GAP, max(found), finding, remedy)


def _round_factor(factor: float) -> int:
    """A whole number with a margin, since a run that only just passes would fail half the time."""
    return int(np.clip(np.ceil(1.5 * np.nan_to_num(factor, nan=2.0, posinf=100.0)), 2, 100))
