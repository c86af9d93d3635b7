"""Check a result's evidence with lower and upper bounds from bidirectional Monte Carlo."""

import dataclasses
from typing import Any

import numpy as np

from bnnz._backends import requirements
from bnnz._backends.evidence.bidirectional import Work, annealed_both_ways
from bnnz._backends.evidence.pilot import for_tempering
from bnnz._compile.blocks import take
from bnnz._core import records
from bnnz._core.errors import (
    SamplingError,
    SamplingWarning,
    require_count,
    require_flag,
    require_fraction,
    require_seed,
    warn,
)
from bnnz._core.memory import require_memory
from bnnz._diagnostics import evidence, mixing, work
from bnnz._diagnostics.report import Check, Report
from bnnz._kernels import population
from bnnz._results.result import Result, parts_of
from bnnz._running.driver import drive
from bnnz._target.padding import padded
from bnnz._target.target import positions_of

_MIN_CHAINS = 16
_MIN_OVERLAP = 16


@dataclasses.dataclass(frozen=True, repr=False)
class Bracket:
    """Bounds on the log evidence and an estimate of it, as returned by `bracket_evidence`.

    `lower` and `upper` are the bounds, `estimate` is the estimate, and `error` is its standard
    error. All are on the same scale as the result's `log_evidence`.
    """

    lower: float
    upper: float
    estimate: float
    error: float
    _checks: tuple[Check, ...]

    def diagnose(self) -> Report:
        """Return the checks of the bounds, and of their agreement with the result's evidence."""
        return Report(self._checks)

    def __repr__(self) -> str:
        figures = (
            f"log evidence {self.estimate:.2f} ± {self.error:.2f}, "
            f"between {self.lower:.2f} and {self.upper:.2f}"
        )
        return f"{figures}\n{self.diagnose().failures}".strip()


def bracket_evidence(
    result: Result,
    x: Any,
    y: Any,
    *,
    seed: int = 0,
    num_chains: int = 256,
    target_ess: float = 0.99,
    progress: bool = True,
) -> Bracket:
    """Bound a result's log evidence by forward and reverse annealed importance sampling.

    Forward chains anneal from the prior to the posterior, and give a lower bound that assumes
    nothing about the result. Reverse chains anneal from the result's draws to the prior. The upper
    bound and the estimate use them, and so assume that the draws cover the posterior. Further MCMC
    moves correct the draws within a mode, but cannot reveal a mode that all the draws missed. In
    that case log Z may exceed `upper`.

    Args:
        result: A fit by `Nested`, `SMC` or `PolyChord`, of a model that JAX can differentiate.
        x, y: The data that the result was fitted to.
        seed: The random seed. The same seed gives the same bounds.
        num_chains: The number of chains in each direction. The error is inversely proportional to
            its square root.
        target_ess: As for `SMC`. A value closer to 1 anneals more slowly and narrows the bounds.
        progress: Show a progress bar.

    Returns:
        An object with `lower`, `upper`, `estimate`, `error` and `diagnose()`.

    Warns:
        SamplingWarning: If the two directions hardly overlap, or contradict the result.

    Examples:
        >>> import bnnz
        >>> train, _ = bnnz.datasets.boston(split=7)
        >>> result = bnnz.fit(bnnz.MLP(()), *train, backend="smc", progress=False)
        >>> bracket = bnnz.bracket_evidence(result, *train, progress=False)
        >>> round(bracket.estimate)
        -201

    Reference:
        Grosse, Ghahramani and Adams (2015), Sandwiching the marginal likelihood using
        bidirectional Monte Carlo.
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be what fit returns, not {type(result).__name__}.")
    if result.weighted is None or result.log_evidence is None:
        raise ValueError(
            f"{records.name_of(result.backend)} does not estimate the mass of each mode, so its "
            "draws give no upper bound. Fit with backend='smc' or 'nested'."
        )
    require_seed(seed)
    require_count("num_chains", num_chains, _MIN_CHAINS)
    require_fraction("target_ess", target_ess)
    require_flag("progress", progress)
    target = for_tempering(padded(parts_of(result).target_on(x, y)))
    if not requirements.is_differentiable(target):
        raise ValueError(
            "bracket_evidence needs gradients, and JAX cannot differentiate this model."
        )

    require_memory({"num_chains": num_chains * (6 * target.point_bytes + 256)})

    rng = np.random.default_rng(seed)
    rows = rng.permutation(population.resample(result.weighted.weights, num_chains, rng))
    starts = positions_of(target, take(result.weighted.points, rows))
    # Use a different random stream from the fit's, which probably had the same seed.
    rounds = annealed_both_ways(target, starts, target_ess)
    found = drive(rounds, target, int(rng.integers(2**32)), "Bracket", progress)
    bracket = _judge(result, found)
    if failures := bracket.diagnose().failures:
        warn(failures, SamplingWarning)
    return bracket


def _judge(result: Result, found: Work) -> Bracket:
    forward, reverse = np.array([found.forward, found.reverse]) + parts_of(result).log_jacobian
    usable = np.isfinite(reverse)  # a draw can round onto the edge of its support
    reverse = reverse[usable]
    if (count := min(np.isfinite(forward).sum(), len(reverse))) < 4:
        raise SamplingError(
            f"Only {count} of {len(forward)} chains start where the likelihood is above zero. "
            "Raise num_chains."
        )
    lower, upper = work.bounds(forward, reverse)
    estimate, error, overlap = work.acceptance_ratio(forward, reverse)
    burn_in = found.burn_in[:, usable]
    late = mixing.measure_drift(
        burn_in[len(burn_in) // 2 :], np.full(len(reverse), 1 / len(reverse))
    )
    slower = "Raise target_ess toward 1, or raise num_chains."
    checks = (
        Check(
            "overlap",
            overlap >= min(_MIN_OVERLAP, len(reverse) / 2),
            overlap,
            f"The forward and reverse annealing runs overlap in about {overlap:.0f} chains.",
            f"That is too few for a reliable estimate, although the bounds still hold. {slower}",
        ),
        Check(
            "order",
            lower <= upper + 1e-4,
            upper - lower,
            f"The upper bound minus the lower bound is {upper - lower:.2f}.",
            "The result's draws miss much of the posterior. Trust the lower bound only.",
        ),
        mixing.check_drift(late, "The result's draws are far from the posterior. Fit again."),
        evidence.check_nans(found.num_nans),
        _check_agreement(result, estimate, error),
    )
    return Bracket(lower, upper, estimate, error, checks)


def _check_agreement(result: Result, estimate: float, error: float) -> Check:
    assert result.log_evidence is not None and result.log_evidence_error is not None
    gap, combined = result.log_evidence - estimate, np.hypot(result.log_evidence_error, error)
    return Check(
        "agreement",
        abs(gap) <= 3.5 * combined + 1e-3,
        gap,
        f"The result's log evidence differs from the bidirectional estimate by {gap:+.2f} ± "
        f"{combined:.2f}.",
        "Do not trust the result's error. Fit again with more live points or particles, or set "
        "target_error in Nested or SMC.",
    )
