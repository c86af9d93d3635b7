"""The checks of an evidence run, the precision target and the bracket."""

import dataclasses
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bnnz
from bnnz._adaptation import step_size
from bnnz._backends.evidence import drift, pilot
from bnnz._backends.evidence.annealing import Annealing
from bnnz._diagnostics import evidence, mixing, work
from bnnz._running import checkpoint, driver
from bnnz._running.preparation import prepare
from bnnz._target.target import positions_of
from tests.problems import (
    Conjugate,
    assert_evidence,
    failed,
    fit,
    fit_function,
    paper_network,
    reference,
)

PROBLEM = Conjugate(num_weights=6)
TRAIN, _ = bnnz.datasets.boston(split=7)
NETWORK, REFERENCE = paper_network("2", "layer"), reference("network_evidence").iloc[1]
each_kind = pytest.mark.parametrize("kind", [bnnz.Nested, bnnz.SMC])


def bracket(result, x, y, **options):
    return bnnz.bracket_evidence(result, x, y, progress=False, **options)


@pytest.mark.parametrize(
    ("low_effort", "checks"),
    [
        (bnnz.Nested(num_moves=1, num_steps=1), {"replicates", "drift", "travel", "insertion"}),
        (bnnz.SMC(target_ess=0.3, num_leapfrog=1), {"replicates", "travel"}),
        (bnnz.SMC(target_ess=0.05), {"weights"}),
    ],
)
def test_a_run_with_too_little_effort_is_flagged(low_effort, checks):
    with pytest.warns(bnnz.SamplingWarning, match="Raise"):
        result = fit(NETWORK, *TRAIN, backend=low_effort)
    assert checks <= failed(result).keys()
    assert "Failed check" in repr(result)
    assert result.log_evidence_error >= evidence.scatter(
        result.diagnostics["replicate_log_evidence"]
    )


@each_kind
@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_moves_that_are_seldom_accepted_are_flagged(kind, monkeypatch):
    """The tuning is broken, so that the step grows until nearly every move is rejected."""
    backend = kind(num_live=100) if kind is bnnz.Nested else kind(num_particles=64, num_leapfrog=2)
    assert "acceptance" not in failed(PROBLEM.fit(backend))
    if kind is bnnz.Nested:
        monkeypatch.setattr(
            step_size,
            "for_reflective",
            lambda step, acceptance, _: step * (1 + (acceptance > 0.05)),
        )
    else:
        stuck = itertools.cycle([True] * 10 + [False] * 10)
        monkeypatch.setattr(pilot, "for_isokinetic", lambda *_: 30.0 if next(stuck) else 0.5)
    result = PROBLEM.fit(backend)
    assert "acceptance" in failed(result)
    assert result.diagnostics["acceptance"] < 0.1


def test_a_huge_quoted_error_does_not_pass_for_agreement():
    with pytest.raises(AssertionError):
        assert_evidence(SimpleNamespace(log_evidence=-10.0, log_evidence_error=5.0), -12.0)


@pytest.mark.parametrize("temperature", [1.0, 1.1])
def test_further_moves_bring_draws_to_the_true_mean_in_many_dimensions(temperature):
    """A metric that is learned from the points that it moves would overshoot by 4."""
    problem = Conjugate(num_weights=156, num_rows=253, prior_sd=1.0)
    rng = np.random.default_rng(1)  # the problem's own data come from seed 0
    mean, covariance = problem.posterior()
    exact = stats.norm.logpdf(problem.y, problem.x @ mean, problem.noise_sd).sum()
    exact -= np.trace(problem.x @ covariance @ problem.x.T) / (2 * problem.noise_sd**2)
    target = prepare(problem.model, problem.x, problem.y, None)[0]
    draws = {"w": rng.multivariate_normal(mean, temperature * covariance, 2000)}
    walk = drift._Walk(target, positions_of(target, draws), np.ones(2000))
    replicates = []
    for replicate in range(2):
        state = walk.start(replicate, jax.random.key(replicate))
        while walk.progress(state) < 1:
            state = walk.advance(state)
        replicates.append(state.log_likelihood)
    traces = np.concatenate(replicates, axis=1, dtype=float)
    later = traces[len(traces) // 2 :].mean(axis=0)
    assert later.mean() == pytest.approx(exact, abs=3 * stats.sem(later))
    found = mixing.measure_drift(traces, np.full(len(later), 1 / len(later)))
    assert mixing.check_drift(found, "").ok == (temperature == 1)


def test_drift_is_calibrated_at_rest_and_sees_a_shift():
    rng, weights = np.random.default_rng(0), np.full(100, 0.01)
    drifts = [mixing.measure_drift(rng.normal(size=(9, 100)), weights) for _ in range(400)]
    assert np.std([shift / error for shift, error in drifts]) == pytest.approx(1, abs=3 / 800**0.5)
    rising = rng.normal(size=(9, 100)) + np.minimum(np.arange(9), 1)[:, None]
    assert not mixing.check_drift(mixing.measure_drift(rising, weights), "").ok


@each_kind
def test_a_target_error_is_reached(kind):
    plain = PROBLEM.fit(kind())
    goal = plain.log_evidence_error / 2
    result = PROBLEM.fit(kind(target_error=goal))
    assert result.log_evidence_error <= goal == result.backend.target_error
    assert result.backend.num_replicates >= 3 * plain.backend.num_replicates
    assert_evidence(result, PROBLEM.log_evidence())
    assert PROBLEM.fit(kind(target_error=10)).log_evidence == plain.log_evidence


@pytest.mark.parametrize(
    ("low_effort", "setting"),
    [
        (bnnz.Nested(num_moves=1, num_steps=2), "num_moves"),
        (bnnz.SMC(target_ess=1e-4), "target_ess"),
    ],
)
def test_a_target_error_repairs_a_run_with_too_little_effort(low_effort, setting):
    with pytest.warns(bnnz.SamplingWarning):
        PROBLEM.fit(low_effort)
    result = PROBLEM.fit(dataclasses.replace(low_effort, target_error=10))
    assert getattr(result.backend, setting) > getattr(low_effort, setting)
    assert_evidence(result, PROBLEM.log_evidence())


@each_kind
def test_the_first_run_outlasts_any_time_limit(kind):
    with pytest.warns(bnnz.SamplingWarning, match="Raise time_limit"):
        result = PROBLEM.fit(kind(target_error=1e-4, time_limit=1e-3))
    assert failed(result).keys() == {"target_error"}
    assert result.log_evidence == PROBLEM.fit(kind()).log_evidence


def test_replicates_that_beat_the_time_limit_count(monkeypatch):
    """On this clock, a forward replicate takes one second."""
    started, start = [], Annealing.start

    def timed_start(annealing, *rest):
        started.extend([1] * int(annealing.path[0].beta == 0))
        return start(annealing, *rest)

    monkeypatch.setattr(Annealing, "start", timed_start)
    for module in (checkpoint, driver):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: len(started)))
    with pytest.warns(bnnz.SamplingWarning, match="Raise time_limit"):
        result = PROBLEM.fit(bnnz.SMC(target_error=1e-4, time_limit=30))
    assert 20 <= result.backend.num_replicates <= len(started) < 100
    assert_evidence(result, PROBLEM.log_evidence())


@each_kind
@pytest.mark.parametrize(
    "settings", [{"target_error": 0}, {"target_error": 1, "time_limit": -1}, {"time_limit": 5}]
)
def test_bad_precision_settings(kind, settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        kind(**settings)


def gaussian_work(rng, spread, count=256):
    """For log Z = 0, Crooks's relation puts normal work at minus and plus half its variance."""
    return (rng.normal(sign * spread**2 / 2, spread, count) for sign in (-1, 1))


@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_bounds_and_bennetts_error_are_calibrated(spread):
    rng, scores, inside = np.random.default_rng(0), [], []
    for _ in range(200):
        forward, reverse = gaussian_work(rng, spread, 128)
        estimate, error, _ = work.acceptance_ratio(forward, reverse)
        lower, upper = work.bounds(forward, reverse)
        scores.append(estimate / error)
        inside.append(lower <= 0 <= upper)
    assert abs(np.mean(scores)) < 3 / 200**0.5
    assert np.std(scores) == pytest.approx(1, abs=3 / 400**0.5)
    assert np.mean(inside) >= 0.95 - 3 * (0.95 * 0.05 / 200) ** 0.5


@given(st.integers(0, 2**32 - 1), st.floats(-1e6, 1e6), st.floats(0, 30))
def test_a_shift_of_the_work_shifts_the_bracket(seed, shift, spread):
    forward, reverse = gaussian_work(np.random.default_rng(seed), spread, 32)
    forward[0] = -np.inf
    before, after = (np.array(work.bounds(forward + s, reverse + s)) for s in (0, shift))
    np.testing.assert_allclose(after - before, shift, atol=1e-3)
    assert np.isfinite(work.acceptance_ratio(forward + shift, reverse + shift)).all()


def assert_brackets(found, exact, error=0.0):
    """The bounds hold at two errors, so a third is allowed for."""
    combined = np.hypot(found.error, error)
    assert found.lower - combined <= exact <= found.upper + combined
    assert found.estimate == pytest.approx(exact, abs=3 * combined + 1e-5)


@pytest.mark.parametrize("backend", ["nested", "smc"])
def test_bracket_of_a_tempered_regression(backend):
    result = PROBLEM.fit(backend, temperature=bnnz.Temperature(likelihood=0.5, prior=2))
    found = bracket(result, PROBLEM.x, PROBLEM.y)
    assert_brackets(found, PROBLEM.log_evidence(0.5, 2))
    assert found.upper - found.lower < 1.5
    assert (
        found
        == bracket(result, PROBLEM.x, PROBLEM.y)
        != bracket(result, PROBLEM.x, PROBLEM.y, seed=1)
    )
    assert f"{found.estimate:.2f}" in repr(found)


def test_bracket_of_a_network_in_the_users_units():
    data = TRAIN.x, 10 * TRAIN.y + 3
    found = bracket(fit(NETWORK, *data, backend="smc"), *data)
    assert_brackets(found, REFERENCE.log_evidence - len(TRAIN.y) * np.log(10), REFERENCE.error)


def test_bracket_where_half_the_prior_is_excluded():
    result = fit_function(lambda t, _: jnp.where(t[0] > 0, -4 * t[1] ** 2, -jnp.inf), "smc")
    assert_brackets(bracket(result, [[0.0]], [0.0]), -np.log(6))


def test_bracket_contradicts_a_biased_run_and_doubts_its_own_haste():
    with pytest.warns(bnnz.SamplingWarning):
        result = fit(NETWORK, *TRAIN, backend=bnnz.Nested(num_moves=1, num_steps=1))
    with pytest.warns(bnnz.SamplingWarning, match="Failed check agreement"):
        found = bracket(result, *TRAIN)
    assert "Do not trust the result's error" in failed(found)["agreement"]
    assert result.log_evidence < found.lower < REFERENCE.log_evidence
    with pytest.warns(bnnz.SamplingWarning, match="overlap"):
        bracket(result, *TRAIN, target_ess=1e-30)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize(
    ("check", "log_likelihood", "shift"),
    [
        (
            "order",
            lambda t, _: jnp.logaddexp(-50 * (t[0] - 1) ** 2, -50 * (t[0] + 2) ** 2 - 20),
            -3,
        ),
        ("drift", lambda t, _: -50 * (t[0] - 1) ** 2, 2),  # farther than the burn-in travels
    ],
    ids=["in a minor mode", "far out"],
)
def test_bracket_notices_draws_that_are(check, log_likelihood, shift):
    result = fit_function(log_likelihood, "smc")
    assert check not in failed(bracket(result, [[0.0]], [0.0]))
    for values in result.weighted.points.values():
        values[:, 0] += shift
    assert check in failed(bracket(result, [[0.0]], [0.0]))


def test_bracket_refuses_other_data_and_other_results():
    result = PROBLEM.fit("smc")
    for data in ((PROBLEM.x, PROBLEM.y + 0.01), (PROBLEM.x[1:], PROBLEM.y[1:])):
        with pytest.raises(ValueError, match="that this result was fitted to"):
            bracket(result, *data)
    with pytest.raises(ValueError, match="num_chains"):
        bracket(result, PROBLEM.x, PROBLEM.y, num_chains=2)
    with pytest.raises(TypeError, match="what fit returns"):
        bracket(PROBLEM.model, PROBLEM.x, PROBLEM.y)
    with pytest.raises(ValueError, match="backend='smc'"):
        bracket(PROBLEM.fit("map"), PROBLEM.x, PROBLEM.y)
