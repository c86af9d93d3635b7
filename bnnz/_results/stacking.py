"""Stacking: the weights with which a mixture of models best predicts held-out rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import optimize
from scipy.special import logsumexp, softmax

from bnnz._core.errors import SamplingWarning, warn
from bnnz._results.blockwise import make_mixture
from bnnz._results.mixture import require_response
from bnnz._results.parts import Parts
from bnnz._results.sites import find_site

_FEWEST_DRAWS = 100  # with fewer, there is no tail to fit
_MOST_K = 0.7


def _best_mixture(log_densities: np.ndarray, row_weights: np.ndarray | None) -> np.ndarray:
    """Optimise the weights, given each model's log density of each row (Yao et al. 2018)."""
    densities, count = softmax(log_densities, axis=0), len(log_densities)

    def loss(weights: np.ndarray) -> tuple[Any, np.ndarray]:
        mixed = np.maximum(weights @ densities, 1e-30)
        return -np.average(np.log(mixed), 0, row_weights), -np.average(
            densities / mixed, 1, row_weights
        )

    found = optimize.minimize(
        loss,
        np.full(count, 1 / count),
        method="SLSQP",
        jac=True,
        bounds=[(0, 1)] * count,
        constraints=optimize.LinearConstraint(np.ones(count), 1, 1),
        tol=1e-14,
    ).x.clip(0)
    return found / found.sum()


def by_leave_one_out(fits: Mapping[Any, tuple[Parts, dict[str, np.ndarray]]]) -> np.ndarray:
    """The stacking weights of fits, each with its draws. Warns if a Pareto k is too high."""
    log_densities, causes = [], []
    for name, (parts, draws) in fits.items():
        own, is_unreliable = _leave_one_out(name, parts, draws)
        log_densities.append(own)
        causes += [f"{is_unreliable.sum()} in member {name!r}"] * bool(is_unreliable.any())
    if causes:
        warn(
            "The stacking weights may favour the most flexible model, because Pareto k is too "
            f"high for a reliable leave-one-out estimate in some of the {len(own)} rows: "
            f"{', '.join(causes)}. Use weights='equal'.",
            SamplingWarning,
        )
    return _best_mixture(np.array(log_densities), parts.target.row_weights)


def _leave_one_out(
    name: Any, parts: Parts, draws: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each training row's log density given the others, by PSIS (Vehtari et al. 2024)."""
    parts.require_data("Stacking")
    site, count = find_site(parts.target, parts.encoding, None), len(next(iter(draws.values())))
    target, predicting = site.target, site.target.program.predicting
    is_tied = site.is_autoregressive or require_response(target.program).joins_rows
    if is_tied or predicting.row_latents or site.reads_y or not target.program.is_pure:
        raise ValueError(
            f"Stacking needs independent rows and a deterministic likelihood, but {name!r} has a "
            "series, a latent for each row, or dropout. Choose the weights on held-out rows, and "
            "pass them as weights."
        )
    if count < _FEWEST_DRAWS:
        raise ValueError(
            f"Stacking needs {_FEWEST_DRAWS} draws of each member, and {name!r} has {count}."
        )
    x, y = np.asarray(target.x), np.asarray(target.y)
    seen = ~np.isnan(y) if np.isnan(y).any() else None
    terms = make_mixture(site.padded, draws, np.full(count, 1 / count), x).pointwise(y, seen)
    terms = terms.astype(float).T
    powers = np.ones(len(y)) if target.row_weights is None else np.asarray(target.row_weights)
    removed = terms * powers[:, None] / target.temperature.likelihood
    log_weights, shapes = map(np.array, zip(*map(_smoothed, removed), strict=True))
    log_weights -= logsumexp(log_weights, axis=1, keepdims=True)
    counted = site.encoding.y.is_continuous(y) * (1.0 if seen is None else seen)
    found = logsumexp(log_weights + terms, axis=1) + site.encoding.y.log_jacobians(counted)
    return found, ~(shapes <= min(_MOST_K, 1 - 1 / math.log10(count)))


def _smoothed(log_likelihoods: np.ndarray) -> tuple[np.ndarray, float]:
    """The Pareto-smoothed log weights for leaving out one row, and their tail shape k."""
    from arviz_stats.base import array_stats  # slow to import

    try:
        return array_stats.psislw(log_likelihoods)
    except ValueError:  # the largest weights are all equal, so there is no tail to smooth
        return -log_likelihoods, 0.0
