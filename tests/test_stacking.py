"""An ensemble's weights by leave-one-out stacking."""

import numpy as np
import pytest
from scipy import optimize, stats

import bnnz
from tests.problems import Conjugate


def exact_log_densities(problem):
    """Of each row given the others."""
    precision = np.linalg.inv(
        problem.prior_sd**2 * problem.x @ problem.x.T + problem.noise_sd**2 * np.eye(len(problem.y))
    )
    variances = 1 / np.diag(precision)
    return stats.norm.logpdf(precision @ problem.y * variances, 0, variances**0.5)


def test_the_weights_are_those_of_exact_leave_one_out():
    narrow, wide = Conjugate(num_rows=120), Conjugate(num_rows=120)
    narrow.noise_sd, wide.noise_sd = 0.4, 0.7
    densities = np.exp([exact_log_densities(problem) for problem in (narrow, wide)])
    best = optimize.minimize_scalar(lambda w: -np.log([w, 1 - w] @ densities).sum(), bounds=(0, 1))
    assert 0.2 < best.x < 0.8
    ensemble = bnnz.Ensemble([narrow.fit("smc"), wide.fit("smc")], weights="stacking")
    assert ensemble.weights[0] == pytest.approx(best.x, abs=0.03)


def test_a_high_pareto_k_is_flagged():
    """With as many weights as rows, each row decides its own fit."""
    problem = Conjugate(num_weights=12, num_rows=12, noise_sd=0.05)
    with pytest.warns(bnnz.SamplingWarning, match="Pareto k is too high"):
        bnnz.Ensemble([problem.fit("smc")], weights="stacking")


def test_a_point_estimate_cannot_be_stacked():
    problem = Conjugate()
    with pytest.raises(ValueError, match="100 draws"):
        bnnz.Ensemble([problem.fit("map")], weights="stacking")
