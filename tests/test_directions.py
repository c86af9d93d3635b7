"""SMC's reverse annealing and its bounds, its diagonal metric, and the effort that it chooses."""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bnnz
from bnnz._adaptation.diagonal import Diagonal
from bnnz._backends.evidence import annealing, pilot, plan
from bnnz._backends.evidence.smc import budget, tempering
from bnnz._backends.evidence.smc.outcome import smc_outcome
from bnnz._diagnostics import directions, mixing
from bnnz._diagnostics.directions import Estimate
from bnnz._kernels import population
from bnnz._kernels.isokinetic import Tuning
from bnnz._running.driver import drive
from bnnz._running.preparation import prepare
from tests.problems import Conjugate, LogValue, assert_evidence, failed, fit, without_search

PROBLEM = Conjugate(num_weights=6)


def test_the_bounds_hold_the_evidence_in_the_users_units_and_are_saved(tmp_path):
    train, _ = bnnz.datasets.boston(split=7)
    result = fit(bnnz.MLP(()), *train, backend="smc")
    scaled = fit(bnnz.MLP(()), train.x, 10 * train.y, backend="smc")
    lower, upper = result.log_evidence_bounds
    assert lower < result.log_evidence < upper < lower + 1
    assert f"between {lower:.2f} and {upper:.2f}" in repr(result)
    assert np.mean(scaled.log_evidence_bounds) + len(train.y) * np.log(10) == pytest.approx(
        result.log_evidence, abs=0.5
    )
    scaled.save(tmp_path / "saved")
    assert bnnz.load(tmp_path / "saved").log_evidence_bounds == scaled.log_evidence_bounds
    assert PROBLEM.fit(bnnz.Nested(num_live=100)).log_evidence_bounds is None


def test_reverse_annealing_is_unbiased_for_the_inverse_of_z():
    result = PROBLEM.fit(bnnz.SMC(num_particles=64 * 64, num_replicates=64))
    ratios = np.exp(PROBLEM.log_evidence() - result.diagnostics["reverse_log_evidence"])
    assert stats.sem(ratios) < 0.1
    assert ratios.mean() == pytest.approx(1, abs=3 * stats.sem(ratios))


def test_a_loss_that_all_forward_replicates_share_is_flagged(monkeypatch):
    advance, backend = annealing.Annealing.advance_group, bnnz.SMC(num_particles=1024)

    def leaking(self, states):
        loss = 1.5 * (self.path[0].beta == 0 and states[0].stage == 4)
        return [s._replace(log_evidence=s.log_evidence - loss) for s in advance(self, states)]

    monkeypatch.setattr(annealing.Annealing, "advance_group", leaking)
    without_search(monkeypatch)  # which would correct it
    with pytest.warns(bnnz.SamplingWarning, match="Reverse annealing"):
        result = PROBLEM.fit(backend)
    assert failed(result).keys() == {"directions"}
    assert result.log_evidence_bounds[1] > PROBLEM.log_evidence()
    assert result.log_evidence_error > 1


@given(st.floats(-1e4, 1e4), st.floats(-9, 9), st.floats(0, 3), st.floats(0, 3))
def test_the_bounds_enclose_the_estimate(value, gap, error, other):
    forward, reverse = Estimate(value, error), Estimate(value + gap, other)
    lower, upper = directions.bounds(forward, reverse)
    assert lower <= value <= upper >= reverse.value
    assert directions.widened_error(forward, reverse) >= error


def lognormal_runs(variance, foreseen):
    """The misses and errors of runs of six replicates, with three that go back."""
    rng = np.random.default_rng(0)
    forward = rng.normal(-variance / 2, variance**0.5, (2000, 6))
    reverse = rng.normal(variance / 2, variance**0.5, (2000, 3))
    pairs = zip(forward, reverse, strict=True)
    least = np.array([directions.lag_error(*pair, (foreseen, foreseen)) for pair in pairs])
    own = np.maximum(stats.sem(forward, axis=1), (foreseen / 6) ** 0.5)
    return abs(special.logsumexp(forward, axis=1) - np.log(6)), own, np.maximum(own, least)


@pytest.mark.parametrize("sd", [0.3, 1.0, 1.5, 2.0])
def test_the_error_of_a_log_mean_covers_its_miss(sd):
    logs = np.random.default_rng(0).normal(-(sd**2) / 2, sd, (4000, 8))  # each Z has the mean 1
    miss = np.sqrt(np.mean([directions.log_mean(row) ** 2 for row in logs]))
    assert 0.95 * miss < directions.log_mean_error(sd**2, 8) < 1.3 * miss


def test_the_lag_shows_a_spread_that_the_weights_and_a_few_replicates_hide():
    misses, own, errors = lognormal_runs(variance=4.0, foreseen=0.4)
    assert np.mean(misses > 2 * own) > 0.2
    assert np.mean(misses > 2 * errors) < 0.1
    assert np.mean(misses > 4 * errors) < 0.01


@pytest.mark.parametrize("variance", [0.0, 0.01, 0.4])
def test_the_lag_leaves_the_errors_of_sound_runs_alone(variance):
    _, own, errors = lognormal_runs(variance, foreseen=variance)
    assert errors.mean() <= 1.02 * own.mean()


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_the_lag_ignores_replicates_that_began_on_a_floor(monkeypatch):
    """Rounding leaves them no gain after the first stage, which would read as a huge lag."""

    def floored(target, plan, forward, reverse):
        sunk = [s._replace(log_evidence=-1e30, first_log_evidence=-1e30) for s in forward[2:]]
        lifted = [s._replace(log_evidence=s.log_evidence + 300) for s in forward[:2]]
        reverse = [s._replace(log_evidence=s.log_evidence - 300) for s in reverse]
        return smc_outcome(target, plan, lifted + sunk, reverse)

    monkeypatch.setattr(tempering, "smc_outcome", floored)
    without_search(monkeypatch)
    result = PROBLEM.fit(bnnz.SMC(num_particles=1024))
    assert result.log_evidence_error == pytest.approx(result.diagnostics["forward_error"])


def test_a_run_is_given_the_error_that_its_lag_implies(monkeypatch):
    """Each direction is 2 nats off, but one low reverse replicate hides that from their mean."""

    def lagging(target, plan, forward, reverse):
        def lowered(state, nats=2.0):
            return state._replace(log_evidence=state.log_evidence - nats)

        reverse = [lowered(reverse[0], -3.0), *map(lowered, reverse[1:])]
        return smc_outcome(target, plan, [*map(lowered, forward)], reverse)

    monkeypatch.setattr(tempering, "smc_outcome", lagging)
    without_search(monkeypatch)  # which would correct it
    result = PROBLEM.fit(bnnz.SMC(num_particles=1024))
    miss = PROBLEM.log_evidence() - result.log_evidence
    assert 4 * result.diagnostics["forward_error"] < miss < 4 * result.log_evidence_error


def knots_at(betas, time=1.0, num_steps=10):
    return tuple(plan.Knot(b, Tuning(np.eye(2), 0.1, num_steps), time) for b in betas)


@given(st.sets(st.floats(1e-30, 0.99), max_size=9), st.floats(1e-6, 0.999))
def test_the_reverse_path_has_the_same_ends_and_no_steep_stage(betas, target_ess):
    knots = knots_at([*sorted(betas), 1.0])
    there, back = (plan.Plan(knots, target_ess, back=back) for back in (False, True))
    assert set(there.betas) <= set(back.betas)
    assert (back.betas[1], back.betas[-1]) == (there.betas[1], 1)
    assert np.all(back.betas[2:] < 1.51 * back.betas[1:-1])


@given(st.integers(1, 2000), st.floats(1, 50), st.integers(1, 300))
def test_a_harder_target_gets_fewer_particles_and_finer_stages(count, time, num_steps):
    target, betas = prepare(PROBLEM.model, PROBLEM.x, PROBLEM.y, None)[0], np.linspace(0, 1, count)
    easy, hard = (
        budget.budget(target, partial(population.draw_prior, target), knots_at(betas, t, num_steps))
        for t in (1.0, time)
    )
    assert 8 <= hard.num_particles <= easy.num_particles <= 128
    assert 0.98 <= easy.target_ess <= hard.target_ess < 1


def test_a_likelihood_that_is_mostly_zero_keeps_its_particles():
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("y", LogValue(jnp.where(w > 2, 0.0, -jnp.inf)), obs=y)

    slow = knots_at(np.linspace(0, 1, 300), time=30)
    for own, count in ((PROBLEM.model, 16), (model, 128)):
        target = prepare(own, PROBLEM.x, PROBLEM.y, None)[0]
        assert (
            budget.budget(target, partial(population.draw_prior, target), slow).num_particles
            == count
        )


def test_only_a_default_run_is_repeated_more_slowly(monkeypatch):
    plain = PROBLEM.fit("smc")
    monkeypatch.setattr("bnnz._backends.evidence.effort.has_failed", lambda *_: True)
    again = PROBLEM.fit("smc")
    assert again.diagnostics["num_stages"] > 2.9 * plain.diagnostics["num_stages"]
    assert_evidence(again, PROBLEM.log_evidence())
    assert PROBLEM.fit(bnnz.SMC(num_replicates=8)).log_evidence == plain.log_evidence


def test_the_diagonal_metric_whitens_and_slows_a_site_that_pulls_together():
    rng, sizes = np.random.default_rng(0), np.array([1, 125, 125])
    scales = np.exp(rng.normal(size=sizes.sum()) / 2)
    position = 100 * rng.normal(size=(32, sizes.sum()))
    metric = Diagonal.first(position / 100, sizes)
    for _ in range(200):
        force = rng.normal(size=position.shape)
        force[:, 126:] = rng.normal(size=(32, 1)) * rng.choice([-1, 1], (32, 125))
        metric = metric.updated(force * scales).within_spread(position)
    assert np.std(np.log(metric.widths * scales)) < 0.1
    scalar, loose, together = np.split(metric.whitener * scales, [1, 126])
    assert loose.mean() == pytest.approx(scalar[0], rel=0.25)
    assert together.mean() == pytest.approx(loose.mean() / 5, rel=0.25)
    assert metric.shared < 1.5 < metric.roughness


@pytest.mark.parametrize(("num_rows", "ndim"), [(8, 1), (400, 2)])
def test_a_dense_metric_is_chosen_only_where_it_pays(num_rows, ndim):
    """The inputs share a factor, whose correlations matter more as the rows pin the weights."""
    problem = Conjugate(num_weights=201, num_rows=num_rows, prior_sd=1.0)
    target = prepare(problem.model, problem.x, problem.y, None)[0]
    knots = drive(
        pilot.piloted(target, partial(population.draw_prior, target), None, 128),
        target,
        0,
        "",
        False,
    )
    assert {knot.tuning.whitener.ndim for knot in knots} == {ndim}
    assert knots[-1].beta == 1


def test_a_hierarchical_regression_beyond_2000_dimensions():
    """Given its one precision it is Gaussian, so quadrature gives the evidence."""
    rng, size = np.random.default_rng(0), 2100
    x = rng.normal(size=(4, size)) / size**0.5
    y, precisions = rng.normal(size=4), np.geomspace(1e-4, 30, 400)
    kernel = x @ x.T + 1
    terms = [stats.multivariate_normal.logpdf(y, cov=kernel / p + np.eye(4)) for p in precisions]
    step = np.log(precisions[1] / precisions[0])
    exact = special.logsumexp(terms - precisions + np.log(precisions * step))
    network = bnnz.MLP(
        (), prior=bnnz.HierarchicalPrior("single"), likelihood=bnnz.Regression(noise_scale=1.0)
    )
    result = fit(network, x, y, backend=bnnz.SMC(num_particles=128), standardize=False)
    assert_evidence(result, exact, most=0.2)


@pytest.mark.parametrize("share", [0.0, 0.4, 0.9])
def test_the_frozen_share_is_the_variance_that_stays_with_a_particle(share):
    rng = np.random.default_rng(0)
    traces = share**0.5 * rng.normal(size=2000) + (1 - share) ** 0.5 * rng.normal(size=(9, 2000))
    traces[:, 0] = -1e9  # one that is stuck far down counts for no more than any other
    found = mixing.frozen_share(traces, np.full(2000, 1 / 2000))
    assert found == pytest.approx(6 / np.pi * np.arcsin(share / 2), abs=4 / 2000**0.5)
    assert mixing.frozen_share(np.ones((9, 7)), np.full(7, 1 / 7)) == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_walled", [False, True])
def test_particles_that_are_held_at_different_fits_are_flagged(is_walled, seed, monkeypatch):
    without_search(monkeypatch)

    def model(x, y=None):
        a = numpyro.sample("a", dist.Normal().expand([40]))
        # Ridges of different heights, with or without deep troughs between them. The slope is
        # gentle enough that the prior's draws reach several ridges that matter.
        troughs = 1e4 * is_walled * jnp.sin(4 * a[0]) ** 2
        numpyro.sample("y", LogValue(-2 * a[0] - troughs), obs=y)

    backend = bnnz.SMC(num_particles=256, target_ess=0.98)
    with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
        result = fit(model, [0.0], [0.0], backend=backend, seed=seed)
    assert ("frozen" in failed(result)) == is_walled
