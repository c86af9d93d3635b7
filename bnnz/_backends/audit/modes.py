"""Look for a mode that every replicate or chain missed.

Points climb from the prior and from the run's own draws. Where they reach a peak, importance
sampling measures its mass, with no help from the run. A network has tall, thin peaks that hold
nothing, so a run is refuted only by a mass far above the one that it gave that region.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import stats
from scipy.special import logsumexp

from bnnz._backends import requirements
from bnnz._backends.audit import peaks
from bnnz._backends.base import Outcome
from bnnz._backends.kernels import population
from bnnz._compile.blocks import in_blocks, join, take
from bnnz._compile.cache import jit_small
from bnnz._core.errors import SamplingError
from bnnz._diagnostics.report import Check
from bnnz._target.target import Target, positions_of

_MOST_DIMENSIONS = 30  # beyond these, a normal approximation holds next to none of a mode's mass
# Draws from the prior: as many as this many intermediate values allow, which is a few per cent of a
# default run's work. The most would find a basin that holds a 3,000th of the prior.
_WORK, _STARTS = 2**23, (128, 16384)
_NUM_FINALISTS, _NUM_OWN = 48, 16  # climbers from the prior, and from the run
_HEAT_STEPS, _FINAL_STEPS = 3, 40  # before the lower three quarters drop out, and at the end
_MOST_PEAKS = 3
_SAME_HEIGHT = 0.1  # nats, within which two peaks count as mirror images
_NUM_DRAWS, _NUM_WEIGHED = 2048, 512  # of the run's, and for the mass of a peak
_LEAST_SHARE = 0.03  # of the posterior: a smaller mode changes no answer by much
# A peak must outweigh the run's figure by this factor, and by this many standard errors besides.
_LEAST_RATIO, _ERRORS = 2, 4


def check(outcome: Outcome, target: Target, rng: np.random.Generator) -> list[Check]:
    """`modes`, if the model has few dimensions and a gradient."""
    if target.dimension > _MOST_DIMENSIONS or not requirements.is_differentiable(target):
        return []
    draws = positions_of(target, take(outcome.points, outcome.some_rows(_NUM_DRAWS, rng)))
    evaluate, draws = (
        partial(_evaluate, target),
        draws[np.isfinite(draws).all(axis=1)].astype(float),
    )
    with np.errstate(all="ignore"):
        found = _find_peaks(target, evaluate, draws, rng)
        log_total = outcome.log_evidence
        if log_total is None:
            log_total = _log_total(evaluate, draws)
        judged = [_judge(outcome, evaluate, peak, draws, log_total, rng) for peak in found]
    failed = [check for check in judged if not check.ok]
    finding = (
        f"A search for peaks found {len(found)}, none with far more mass than the run gave it."
    )
    return [
        max(failed, key=lambda c: c.value) if failed else Check("modes", True, 0.0, finding, "")
    ]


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
            others = peaks.climb(evaluate, others, scale, _HEAT_STEPS)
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
        if peak := peaks.shape(evaluate, centre, widths):
            found.append(peak)
            left &= ~peak.holds(climbers.position)
    return found


def _prior_draws(target: Target, rng: np.random.Generator) -> np.ndarray | None:
    if not all(latent.proper for latent in target.program.latents):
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
    fitted, used = draws[_NUM_WEIGHED:], draws[:_NUM_WEIGHED]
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


def _judge(
    outcome: Outcome,
    evaluate: peaks.Evaluate,
    peak: peaks.Peak,
    draws: np.ndarray,
    log_total: float,
    rng: np.random.Generator,
) -> Check:
    log_mass, error = peaks.log_mass(evaluate, peak, _NUM_WEIGHED, rng)
    given = float(peak.holds(draws).mean())
    log_mended = np.logaddexp(log_mass, log_total + np.log1p(-given))
    share = float(np.exp(log_mass - log_mended))
    independent = min(outcome.diagnostics.get("effective_sample_size", math.inf), len(draws)) / 2
    noise = math.hypot(
        outcome.log_evidence_error or 0.0, error, np.float64(share * independent) ** -0.5
    )
    excess = log_mass - log_total - np.log(given)
    refutes = share > _LEAST_SHARE and excess > math.log(_LEAST_RATIO) + _ERRORS * noise
    if outcome.log_evidence is None:
        doubt, remedy = "", "Raise num_chains, or use backend='nested' with many live points."
    else:
        doubt = f" With it, log Z is about {log_mended - log_total:.1f} higher."
        remedy = (
            "Tempering steps over a narrow peak on a broad one, a phase transition, which "
            "backend='nested' resolves. For a separate mode, raise num_live or "
            "num_particles tenfold."
        )
    finding = (
        f"The run missed a mode or a narrow peak, which holds about {share:.0%} of the posterior "
        f"and {given:.0%} of the draws.{doubt}"
    )
    return Check("modes", not refutes, share, finding, remedy)


def _evaluate(target: Target, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = position.astype(jax.dtypes.canonicalize_dtype(float))
    found = in_blocks(partial(_with_gradients, target), rows, population.block_size(target))
    height, log_likelihood, gradient = (part.astype(float) for part in found)
    usable = np.isfinite(height)
    return np.where(usable, height, -np.inf), np.where(usable, log_likelihood, -np.inf), gradient


@jit_small()
def _with_gradients(target: Target, position: jax.Array) -> Any:
    def height(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_prior, log_likelihood = target.densities(row)
        return log_prior + log_likelihood, log_likelihood

    values, gradient = population.for_each(jax.value_and_grad(height, has_aux=True), position)
    return *values, gradient
