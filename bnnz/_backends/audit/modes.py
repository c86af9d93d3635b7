"""Look for a mode that every replicate or chain missed.

Points climb from the prior and from the run's own draws. Where they reach a peak, importance
sampling measures its mass, with no help from the run. A network has tall, thin peaks that hold
nothing, so a run is refuted only by a mass far above the one that it gave that region.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import logsumexp

from bnnz._backends import requirements
from bnnz._backends.audit import peaks, rounding
from bnnz._backends.base import Outcome
from bnnz._compile.blocks import in_blocks, join, take
from bnnz._compile.cache import jit_small
from bnnz._core.errors import SamplingError
from bnnz._diagnostics import directions
from bnnz._diagnostics.directions import Estimate
from bnnz._diagnostics.mixing import MOST_SEARCHED_DIMENSIONS
from bnnz._diagnostics.report import Check
from bnnz._kernels import population
from bnnz._target.target import Target, map_points, positions_of

# Draws from the prior: as many as this many intermediate values allow, which is a few per cent of a
# default run's work. The most would find a basin that holds a 15,000th of the prior.
_WORK, _STARTS = 2**23, (128, 65536)
_BLOCK_WORK, _BLOCK_SIZES = 2**18, (16, 512)  # so that a call's work outweighs its cost
_NUM_FINALISTS, _NUM_OWN = 48, 16  # climbers from the prior, and from the run
_ROUND_STEPS, _FINAL_STEPS = 3, 40  # before the lower three quarters drop out, and at the end
_MOST_PEAKS = 3
_SAME_HEIGHT = 0.1  # nats, within which two peaks count as mirror images
_NUM_DRAWS, _NUM_USED = 2048, 512  # of the run's; and of those, for the mass that chains saw
_NUM_WEIGHED = (512, 8192)  # points for a peak's mass, and again if it seems too large
_LEAST_SHARE = 0.03  # of the posterior: a smaller mode changes no answer by much
# A peak must outweigh the run's figure by this factor, and by this many standard errors besides.
_LEAST_RATIO, _ERRORS = 2, 4
# A peak with this share of the draws is the whole posterior. Its mass, if known to so many nats,
# stands in for a log Z that lies so many standard errors below it.
_ALONE, _PRECISE, _MEND_BEYOND = 0.9, 0.05, 2


class _Weighed(NamedTuple):
    """The log of a peak's mass over the run's total, its error, and its share of the draws."""

    log_ratio: float
    error: float
    given: float
    centre: np.ndarray

    @property
    def log_gain(self) -> float:
        """What log Z gains if the run is right everywhere else."""
        return float(np.logaddexp(self.log_ratio, np.log1p(-self.given)))

    @property
    def share(self) -> float:
        return float(np.exp(self.log_ratio - self.log_gain))

    @property
    def excess(self) -> float:
        """The log of its mass over that which the run gave it."""
        return self.log_ratio - float(np.log(self.given))


def checked(outcome: Outcome, target: Target, rng: np.random.Generator) -> Outcome:
    """The outcome with the check `modes`, if the model has few dimensions and a gradient."""
    if target.dimension > MOST_SEARCHED_DIMENSIONS or not requirements.is_differentiable(target):
        return outcome
    draws = positions_of(target, take(outcome.points, outcome.some_rows(_NUM_DRAWS, rng)))
    evaluate, draws = partial(_evaluate, target), draws[np.isfinite(draws).all(axis=1)]
    if len(draws) < _NUM_DRAWS / 2:  # they round onto the edge of their support
        return outcome
    draws, log_evidence = draws.astype(float), outcome.log_evidence

    def weigh(peak: peaks.Peak) -> _Weighed:
        for count in _NUM_WEIGHED:
            log_mass, error = peaks.log_mass(evaluate, peak, count, rng)
            weighed = _Weighed(
                log_mass - log_total, error, float(peak.holds(draws).mean()), peak.centre
            )
            if not weighed.excess > _noise(outcome, weighed):
                return weighed
        shift = 0.0 if log_evidence is None else rounding.prior_shift(target, draws)
        return weighed._replace(log_ratio=weighed.log_ratio - shift)

    with np.errstate(all="ignore"):
        log_total = _log_total(evaluate, draws) if log_evidence is None else log_evidence
        return _judged(
            outcome, target, [weigh(peak) for peak in _find_peaks(target, evaluate, draws, rng)]
        )


def _find_peaks(
    target: Target, evaluate: peaks.Evaluate, draws: np.ndarray, rng: np.random.Generator
) -> list[peaks.Peak]:
    """Those of the highest likelihood. Of mirror images, one that the run has seen is taken."""
    starts = _prior_draws(target, rng)
    scale = stats.iqr(draws if starts is None else starts, axis=0)
    scale = np.where(scale > 0, scale, 1.0)
    climbers = peaks.set_out(evaluate, draws[:_NUM_OWN], scale)
    if starts is not None:
        others = peaks.set_out(evaluate, starts, scale)
        while len(others.rate) > _NUM_FINALISTS:
            others = peaks.climb(evaluate, others, scale, _ROUND_STEPS)
            count = max(_NUM_FINALISTS, len(others.rate) // 4)
            others = take(others, np.argsort(-others.log_likelihood)[:count])
        climbers = join([climbers, others])
    climbers = peaks.climb(evaluate, climbers, scale, _FINAL_STEPS)
    found: list[peaks.Peak] = []
    left = np.isfinite(climbers.height)
    for _ in range(_MOST_PEAKS):
        if not left.any():
            break
        top = climbers.height[np.argmax(np.where(left, climbers.log_likelihood, -np.inf))]
        alike = left & (np.abs(climbers.height - top) < _SAME_HEIGHT)
        centre, left = climbers.position[alike.argmax()], left & ~alike
        widths = np.minimum(scale, stats.iqr(draws, axis=0) + 1e-3 * scale) / 8
        if (peak := peaks.shape(evaluate, centre, widths)) and peak.is_resolved(
            jnp.result_type(float)
        ):
            found.append(peak)
            left &= ~peak.holds(climbers.position)
    return found


def _prior_draws(target: Target, rng: np.random.Generator) -> np.ndarray | None:
    if not target.program.has_proper_prior:
        return None
    count = int(np.clip(_WORK / (len(target.x) * target.program.footprint), *_STARTS))
    try:
        return population.draw_prior(target, rng, count)[0].position.astype(float)
    except (SamplingError, NotImplementedError):  # a chain needs no draws from the prior
        return None


def _log_total(evaluate: peaks.Evaluate, draws: np.ndarray) -> float:
    """The log mass of what the chains saw, by Gelfand and Dey (1994), on the draws' inner half.

    Where they are far from normal it errs high, and so hides peaks rather than invents them.
    """
    fitted, used = draws[_NUM_USED:], draws[:_NUM_USED]
    scale = fitted.std(axis=0)
    if not scale.all():
        return math.inf
    normal = stats.multivariate_normal(
        fitted.mean(axis=0) / scale, np.cov((fitted / scale).T), allow_singular=True
    )
    log_normal = normal.logpdf(used / scale)
    edge = normal.logpdf(normal.mean) - stats.chi2.median(len(scale)) / 2
    terms = (log_normal - np.log(scale).sum() + math.log(2) - evaluate(used)[0])[log_normal > edge]
    return math.log(len(used)) - float(logsumexp(terms))


def _noise(outcome: Outcome, peak: _Weighed) -> float:
    """The standard error of a peak's `excess`."""
    independent = min(outcome.diagnostics.get("effective_sample_size", math.inf), _NUM_DRAWS) / 2
    counting = np.sqrt(np.float64(1 - peak.share) / (peak.share * independent))
    return math.hypot(outcome.own_error, peak.error, counting)


def _judged(outcome: Outcome, target: Target, found: list[_Weighed]) -> Outcome:
    def outweighs(peak: _Weighed) -> bool:
        margin = (
            0.0
            if peak.given > _ALONE and outcome.log_evidence is not None
            else math.log(_LEAST_RATIO)
        )
        return peak.share > _LEAST_SHARE and peak.excess > margin + _ERRORS * _noise(outcome, peak)

    if missed := [peak for peak in found if outweighs(peak) and peak.given <= _ALONE]:
        return outcome.adding(
            [_check_missed(outcome, target, max(missed, key=lambda peak: peak.share))]
        )
    lone = min((peak for peak in found if peak.given > _ALONE), key=lambda p: p.error, default=None)
    if lone is not None and outcome.log_evidence is not None:
        finding = (
            f"Importance sampling at the posterior's one peak puts log Z {lone.excess:.2f} ± "
            f"{lone.error:.2f} above the run's own figure."
        )
        # A nested run's figure must stay that of its contours.
        can_mend = outcome.contours is None and lone.error < _PRECISE
        if can_mend and lone.excess > _MEND_BEYOND * _noise(outcome, lone):
            return _mended(outcome, lone, f"{finding} It is the one reported.")
        if outweighs(lone):
            return outcome.adding(
                [
                    Check(
                        "modes",
                        False,
                        lone.excess,
                        finding,
                        "Try the other of backend='nested' and 'smc', or set a target_error.",
                    )
                ]
            )
    finding = (
        f"A search for peaks found {len(found)}, none with far more mass than the run gave it."
    )
    return outcome.adding([Check("modes", True, 0.0, finding, "")])


def _mended(outcome: Outcome, peak: _Weighed, finding: str) -> Outcome:
    """Tempering can lose mass in a funnel on its way, and yet arrive at the right posterior."""
    assert outcome.log_evidence is not None
    found = Estimate(outcome.log_evidence + peak.excess, max(outcome.own_error, peak.error))
    lower, upper = directions.bounds(found, found)
    return dataclasses.replace(
        outcome, log_evidence=found.value, log_evidence_error=found.error
    ).adding(
        [
            Check("modes", True, peak.excess, finding, ""),
            Check("directions", True, 0.0, "The peak's own mass stands in for both.", ""),
        ],
        kl_divergence=outcome.diagnostics["kl_divergence"] - peak.excess,
        lower_log_evidence=lower,
        upper_log_evidence=max(upper, outcome.diagnostics["upper_log_evidence"]),
    )


def _check_missed(outcome: Outcome, target: Target, peak: _Weighed) -> Check:
    finding = (
        f"The run missed a mode or a narrow peak, which holds about {peak.share:.0%} of the "
        f"posterior and {peak.given:.0%} of the draws."
    )
    values = map_points(Target.values, target, peak.centre[None].astype(jnp.result_type(float)))
    start = {
        name: np.vectorize(lambda v: float(f"{v:.5g}"))(a[0]).tolist() for name, a in values.items()
    }
    remedy = (
        "More points seldom find a separate mode. To sample it, fit with "
        f"backend=SGHMC(num_annealing=0), start={start}, and mix the results by these shares."
    )
    if outcome.log_evidence is not None:
        finding += f" With it, log Z is about {peak.log_gain:.1f} higher."
        remedy = (
            "Tempering steps over a narrow peak on a broad one, a phase transition, which "
            f"backend='nested' resolves. {remedy}"
        )
    return Check("modes", False, peak.share, finding, remedy)


def _evaluate(target: Target, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = position.astype(jnp.result_type(float))
    size = int(np.clip(_BLOCK_WORK / (len(target.x) * target.program.footprint), *_BLOCK_SIZES))
    found = in_blocks(partial(_with_gradients, target), rows, size)
    height, log_likelihood, gradient = (part.astype(float) for part in found)
    usable = np.isfinite(height)
    return np.where(usable, height, -np.inf), np.where(usable, log_likelihood, -np.inf), gradient


@jit_small()
def _with_gradients(target: Target, position: jax.Array) -> Any:
    points, gradient = population.differentiate(target, position)
    return points.log_prior + points.log_likelihood, points.log_likelihood, gradient
