"""The annealing loop, on paths whose normalising constants are known."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bnnz._backends.evidence.annealing import Annealing, Stage, equal_log_weights, reweighted
from bnnz._backends.evidence.plan import Knot, Plan
from bnnz._kernels import isokinetic
from bnnz._kernels.isokinetic import Tuning
from bnnz._running.driver import drive
from bnnz._running.preparation import prepare
from tests.problems import Conjugate

PROBLEM = Conjugate()
TARGET = prepare(PROBLEM.model, PROBLEM.x, PROBLEM.y, None)[0].centred()
TUNING = Tuning(np.linalg.cholesky(PROBLEM.posterior()[1]).T.astype(np.float32), 0.5, 4)


def from_posterior(rng):
    position = rng.multivariate_normal(*PROBLEM.posterior(), 8).astype(np.float32)
    return isokinetic.stand(TARGET, position, TUNING.whitener)[0], 0


def run(annealing, num_threads=None):
    def rounds():
        return (yield annealing)

    return drive(rounds(), TARGET, 0, "", False, num_threads=num_threads)


def path_to(y, count):
    """Targets whose data go from the problem's own to y."""
    between = np.linspace(PROBLEM.y, y, count + 1, dtype=np.float32)[1:]
    later = [Stage(dataclasses.replace(TARGET, y=data), 1.0, TUNING) for data in between]
    return [Stage(TARGET, 1.0), *later]


@pytest.mark.parametrize("resamples", [True, False])
def test_a_path_through_other_targets_gives_their_ratio_of_evidences_without_bias(resamples):
    covariance = PROBLEM.prior_sd**2 * PROBLEM.x @ PROBLEM.x.T + PROBLEM.noise_sd**2 * np.eye(30)
    y = PROBLEM.y + 0.3 * PROBLEM.x[:, 0]
    exact = stats.multivariate_normal.logpdf(y, cov=covariance) - PROBLEM.log_evidence()
    starts = [from_posterior] * 200
    states = run(Annealing(path_to(y, 10), starts, span=1, group_size=8, resamples=resamples))
    assert any(state.seen_variance for state in states) == resamples
    ratios = np.exp([state.log_evidence - exact for state in states])
    assert stats.sem(ratios) < 0.05
    assert ratios.mean() == pytest.approx(1, abs=4 * stats.sem(ratios))


def test_a_density_that_has_rounded_to_infinity_costs_no_weight_where_it_does_not_change():
    """A tenth of the draws of a sparse Dirichlet prior have a log prior that is not finite."""
    points, _ = from_posterior(np.random.default_rng(0))
    rounded = points._replace(log_prior=np.r_[np.inf, np.nan, points.log_prior[2:]])
    path = [Stage(TARGET, 1.0), Stage(TARGET, 0.9)]
    (state,) = run(Annealing(path, [lambda _: (rounded, 0)], span=1))
    exact = special.logsumexp(-0.1 * points.log_likelihood.astype(float), b=1 / 8)
    assert state.log_evidence == pytest.approx(exact)


def test_the_number_of_threads_does_not_change_a_groups_result():
    annealing = Annealing(path_to(PROBLEM.y + 0.1, 3), [from_posterior] * 16, span=1, group_size=8)
    one, two = ([state.log_evidence for state in run(annealing, count)] for count in (1, 2))
    assert one == two
    assert len(set(one)) == 16


@given(st.sets(st.floats(1e-9, 0.99), max_size=6), st.integers(0, 3))
def test_the_reverse_path_makes_the_forward_moves_in_reverse(betas, num_burn_in):
    ends = [*sorted(betas), 1.0]
    plan = Plan(tuple(Knot(b, Tuning(None, b, 1), 1.0) for b in ends), 0.9)
    forward, reverse = plan.forward(None), plan.reverse(None, 0, num_burn_in)
    assert reverse[1 + num_burn_in :] == forward[::-1]
    assert {stage.beta for stage in reverse[: 2 + num_burn_in]} == {1}


@given(st.floats(-1e30, 1e30), st.integers(0, 1000))
def test_a_common_factor_in_the_ratios_leaves_the_weights_alone(shift, seed):
    log_weights = special.log_softmax(np.random.default_rng(seed).normal(size=5))
    found, gain = reweighted(log_weights, np.full(5, shift))
    np.testing.assert_allclose(found, log_weights, atol=1e-12)
    assert gain == pytest.approx(shift, abs=1e-12)
    assert reweighted(equal_log_weights(5), np.full(5, -np.inf))[1] == -np.inf
