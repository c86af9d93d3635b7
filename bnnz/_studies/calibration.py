"""Recalibrate a mixture's predictions, from training rows that importance sampling leaves out.

A posterior's uncertainty is right only if its model is. So intervals that cover too few rows are
widened, and class probabilities are raised to a power.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax

from bnnz._results.calibrated import LEAST_PROBABILITY, Sharpness, Spread
from bnnz._results.left_out import LeftOut

_LOG_POWER_SD, _MOST_POWER = 0.7, 7.0  # the prior, about a power of 1
_COVERAGE = 0.9  # the central interval that is made to hold its share
_PRIOR_ROWS, _MOST_STRETCH = 50, 4.0  # those rows count as needing none
_ROWS_PER_PARAMETER = 2  # up to which one row sways a chain in full
_LEAST_DRAWS = 50  # effective ones, without a typical row. Fewer miss the ends of its interval
_VOUCHED = 0.99  # the quantile of the training rows' predictive variances


def sharpness(members: Sequence[LeftOut], weights: np.ndarray) -> Sharpness:
    """The most probable power. Its prior narrows as the rows come to outnumber the parameters."""
    shares = np.concatenate(
        [w * np.exp(m.log_weights) for m, w in zip(members, weights, strict=True)]
    )
    draws = np.maximum(np.concatenate([member.means for member in members]), LEAST_PROBABILITY)
    mean, labels = np.einsum("dr,drc->rc", shares, draws), members[0].y.ravel().astype(int)
    rows, sd = np.arange(len(labels)), _LOG_POWER_SD * max(map(_sway, members))
    right = shares * draws[:, rows, labels]

    def loss(log_power: float) -> float:
        odds = mean ** np.expm1(log_power)
        fits = odds[rows, labels] * np.sum(right / np.einsum("drc,rc->dr", draws, odds), axis=0)
        return (log_power / sd) ** 2 / 2 - np.log(fits).sum()

    most = np.log(_MOST_POWER)
    best = minimize_scalar(loss, bounds=(-most, most), options={"xatol": 0.01})
    return Sharpness(float(np.exp(best.x)))


def spread(members: Sequence[LeftOut], weights: np.ndarray, df: float) -> Spread:
    """The least stretch under which the central intervals cover their share of the rows.

    It never narrows them. A flexible network fits a row so closely that importance sampling cannot
    leave it out, so the residuals here can show that an interval is too narrow, but not that it is
    too wide.

    Args:
        df: That of the members' Student-t noise.
    """
    shares = np.concatenate([w * _draw_weights(m) for m, w in zip(members, weights, strict=True)])
    plain = np.concatenate(
        [np.full(len(m.fits), w / len(m.fits)) for m, w in zip(members, weights, strict=True)]
    )
    y, rng = members[0].y, np.random.default_rng(0)
    is_resolved = np.median(1 / np.sum(shares**2, axis=0)) >= _LEAST_DRAWS
    factor, reach = np.ones(y.shape[1:]), np.ones(y.shape[1:])
    for output in np.ndindex(factor.shape):
        means = np.concatenate([m.means[:, :, *output] for m in members]).astype(float)
        variances = np.concatenate([m.variances[:, :, *output] for m in members])
        reach[output] = np.quantile(plain @ ((means - plain @ means) ** 2 + variances), _VOUCHED)
        noise = rng.standard_t(df, means.shape) * np.sqrt(variances * (1 - 2 / df))
        if is_resolved and not np.isnan(y[:, *output]).all():
            factor[output] = _stretch(y[:, *output], means, noise, shares)
    return Spread(factor, reach)


def _sway(member: LeftOut) -> float:
    """How far one row decides which fit a chain finds: little, without parameters to spare."""
    return min(1.0, _ROWS_PER_PARAMETER * member.parameters_per_row)


def _draw_weights(member: LeftOut) -> np.ndarray:
    """Those of the draws without each row. Chains that it does not sway keep equal weights."""
    log_weights = member.log_weights.reshape(member.num_chains, -1, len(member.y))
    log_weights -= (1 - _sway(member)) * logsumexp(log_weights, axis=1, keepdims=True)
    return softmax(log_weights.reshape(member.fits.shape), axis=0)


def _stretch(y: np.ndarray, means: np.ndarray, noise: np.ndarray, shares: np.ndarray) -> float:
    centre, tails = np.sum(shares * means, axis=0), [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2]
    ends = np.quantile(means + noise, tails, axis=0, weights=shares, method="inverted_cdf")
    needed = np.max((y - centre) / (ends - centre), axis=0)[~np.isnan(y)]
    found = np.clip(np.quantile(needed, _COVERAGE), 1, _MOST_STRETCH)
    return found ** (len(needed) / (len(needed) + _PRIOR_ROWS))
