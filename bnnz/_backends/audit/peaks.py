"""Find a posterior's peaks by climbing, and measure the mass around each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp

# Of positions: the log posterior density, the log-likelihood, and the gradient of the first.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]

_FIRST_STEP = 0.05  # of the scale: short, so that it measures the curvature of the basin at hand
_MOST_GROWTH, _RETREAT = 10, 4  # of the step, after a gain and after a loss
_NUM_REFINEMENTS = 5  # of a peak's shape. Each can change a width by the factor below
_MOST_RESCALING = 8
_MOST_ROUNDING = 0.1  # of a position, in the peak's own widths
_DF = 6  # of the Student-t proposal, whose tails must outlast the peak's
_COVERAGE = 0.9999  # of a normal peak's mass, in the region that counts as the peak


class Climbers(NamedTuple):
    """Points, what `Evaluate` gave for them, and each one's next multiple of its gradient."""

    position: np.ndarray
    height: np.ndarray
    log_likelihood: np.ndarray
    gradient: np.ndarray
    rate: np.ndarray


class Peak(NamedTuple):
    """A normal approximation: `centre + z @ root` for a standard normal z."""

    centre: np.ndarray
    root: np.ndarray

    def is_resolved(self, dtype: np.dtype) -> bool:
        """Whether floats tell its points apart. Else a mixture's singularity would gain mass."""
        spacing = np.spacing(np.abs(self.centre).astype(dtype))
        return bool(np.linalg.norm(spacing[:, None] * np.linalg.inv(self.root)) < _MOST_ROUNDING)

    def holds(self, position: np.ndarray) -> np.ndarray:
        """Which positions lie in its region."""
        scores = np.linalg.solve(self.root.T, (position - self.centre).T)
        return np.sum(scores**2, axis=0) < stats.chi2.ppf(_COVERAGE, len(self.centre))


def set_out(evaluate: Evaluate, position: np.ndarray, scale: np.ndarray) -> Climbers:
    """Climbers at these positions. `scale` has a typical length for each coordinate."""
    height, log_likelihood, gradient = evaluate(position)
    rate = _FIRST_STEP / np.linalg.norm(gradient * scale, axis=1)
    return Climbers(position, height, log_likelihood, gradient, rate)


def climb(evaluate: Evaluate, old: Climbers, scale: np.ndarray, num_steps: int) -> Climbers:
    """Gradient ascent with the step of Barzilai and Borwein (1988), which never accepts a loss."""
    for _ in range(num_steps):
        step = old.rate[:, None] * old.gradient * scale**2
        new = Climbers(old.position + step, *evaluate(old.position + step), old.rate)
        bend = np.sum(step * (old.gradient - new.gradient), axis=1)
        secant = np.where(bend > 0, np.sum((step / scale) ** 2, axis=1) / bend, np.inf)
        gains = (new.height > old.height) & np.isfinite(new.gradient).all(axis=1)
        rate = np.minimum(secant, old.rate * np.where(gains, _MOST_GROWTH, 1 / _RETREAT))
        old = Climbers(*(np.where(gains, a.T, b.T).T for a, b in zip(new, old, strict=True)))
        old = old._replace(rate=rate)
    return old


def shape(evaluate: Evaluate, centre: np.ndarray, widths: np.ndarray) -> Peak | None:
    """The peak near `centre`, from the gradients one width to either side of it along each axis."""
    root, dimension = np.diag(widths), len(centre)
    for _ in range(_NUM_REFINEMENTS):
        gradients = evaluate(centre + np.concatenate([root, -root]))[2] @ root.T
        if not np.isfinite(gradients).all():
            root = root / _MOST_RESCALING
            continue
        hessian = (gradients[dimension:] - gradients[:dimension]) / 2
        curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        curvature = np.clip(np.abs(curvature), _MOST_RESCALING**-2.0, None)
        root = (axes / np.sqrt(curvature)).T @ root
        # Newton's step, or a part of it.
        step = (gradients.mean(axis=0) @ axes / np.sqrt(curvature)) @ root
        tries = centre + np.array([0, 0.25, 1])[:, None] * step
        centre = tries[np.argmax(evaluate(tries)[0])]
    return Peak(centre, root) if np.isfinite(np.linalg.slogdet(root)[1]) else None


def log_mass(
    evaluate: Evaluate, peak: Peak, count: int, rng: np.random.Generator
) -> tuple[float, float]:
    """The log unnormalised mass in a peak's region, by importance sampling, and its error."""
    proposal = stats.multivariate_t(np.zeros(len(peak.centre)), df=_DF, seed=rng)
    scores = proposal.rvs(count).reshape(count, -1)
    position = peak.centre + scores @ peak.root
    log_weights = evaluate(position)[0] - proposal.logpdf(scores) + np.linalg.slogdet(peak.root)[1]
    log_weights = np.where(peak.holds(position), log_weights, -np.inf)
    total = float(logsumexp(log_weights))
    return total - math.log(count), math.sqrt(np.sum(np.exp(2 * (log_weights - total))))
