"""Modes that a run misses: an evidence backend adds them, and chains are flagged."""

import ast
import dataclasses
import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import bnnz
from bnnz._backends.evidence.modes import survey
from bnnz._backends.evidence.modes.bridge import ModeSampler
from bnnz._backends.evidence.modes.exploration import evaluated
from bnnz._backends.evidence.modes.student import Student
from bnnz._backends.evidence.smc.outcome import smc_outcome
from bnnz._results.result import parts_of
from bnnz._target.target import positions_of
from tests.problems import (
    assert_evidence,
    assert_identical,
    failed,
    fit,
    fit_function,
    paper_network,
)

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
SEPARATE, CONCENTRIC = (0.8, 1, 0.05, -1, 0.3), (0.9, 0, 0.03, 0, 0.5)
EASY = (0.8, 0.5, 0.4, -0.5, 0.5)


def two_normals(theta, x):
    """x holds the first one's weight, and each one's centre and sd."""
    first, second = (dist.Normal(x[i], x[i + 1]).log_prob(theta).sum() for i in (1, 3))
    return jnp.logaddexp(jnp.log(x[0]) + first, jnp.log(1 - x[0]) + second)


def log_evidence(x):
    parts = [5 * stats.norm.logpdf(x[i], 0, np.hypot(1, x[i + 1])) for i in (1, 3)]
    return special.logsumexp(parts, b=[x[0], 1 - x[0]])


@pytest.mark.parametrize("backend", ["nested", "smc"])
@pytest.mark.parametrize(
    ("x", "exact"), [(SEPARATE, -7.10), (CONCENTRIC, -4.64)], ids=["separate", "concentric"]
)
def test_a_narrow_mode_is_in_the_evidence_and_the_draws(backend, x, exact):
    assert log_evidence(x) == pytest.approx(exact, abs=0.005)
    result = fit_function(two_normals, backend, 5, x=x)
    assert result.diagnose().ok
    assert_evidence(result, log_evidence(x), most=0.2)
    share = np.exp(np.log(x[0]) + 5 * stats.norm.logpdf(x[1], 0, np.hypot(1, x[2])) - exact)
    is_narrow = np.abs(result.draws["theta"] - x[1]).max(axis=1) < 5 * x[2]
    assert is_narrow.mean() == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("backend", ["nested", "smc"])
def test_a_run_that_lacks_nothing_keeps_its_own_figure(backend):
    result = fit_function(two_normals, backend, 5, x=EASY)
    assert "modes" in result.diagnose().table["check"].tolist()
    assert "annealed_log_evidence" not in result.diagnostics
    assert_evidence(result, log_evidence(EASY))


@pytest.mark.parametrize("backend", ["hmc", "sghmc"])
def test_chains_that_miss_a_mode_are_flagged(backend):
    result = fit_function(two_normals, backend, 5, x=SEPARATE)
    (row,) = result.diagnose().table.query("check == 'modes'").itertuples()
    assert not row.ok
    assert row.value == pytest.approx(0.8, abs=0.05)
    assert "modes" not in failed(fit_function(two_normals, backend, 5, x=EASY))


def test_the_remedy_samples_the_missed_mode():
    remedy = failed(fit_function(two_normals, "hmc", 5, x=SEPARATE))["modes"]
    start = ast.literal_eval(re.search("start=({.*})", remedy)[1])
    result = fit_function(two_normals, bnnz.SGHMC(num_annealing=0), 5, x=SEPARATE, start=start)
    assert result.draws["theta"].mean() == pytest.approx(1 / 1.0025, abs=4 * 0.05 / 1000**0.5)


def test_what_rests_on_the_contours_says_that_it_lacks_an_added_mode(tmp_path):
    result = fit_function(two_normals, "nested", 5, x=SEPARATE)
    own = result.diagnostics["annealed_log_evidence"]
    assert own < result.log_evidence - 1
    result.save(tmp_path / "run.bnnz")
    assert_identical(loaded := bnnz.load(tmp_path / "run.bnnz", model=model_of(result)), result)
    with pytest.warns(bnnz.SamplingWarning, match="reweighting leaves them out"):
        assert loaded.retemper(1.0).log_evidence == pytest.approx(own)
    with pytest.warns(bnnz.SamplingWarning, match="this export lacks them"):
        assert loaded.to_anesthetic().logZ() == pytest.approx(own, abs=0.05)


def model_of(result):
    return parts_of(result).target.program.source


def test_an_interrupted_search_is_resumed(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"x": SEPARATE, "checkpoint": tmp_path / "run"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModeSampler, "judge", interrupt)
        fit_function(two_normals, "smc", 5, **options)
    resumed = fit_function(two_normals, "smc", 5, **options)
    assert_identical(resumed, fit_function(two_normals, "smc", 5, x=SEPARATE))


def sinusoid(x, y=None):
    frequency = numpyro.sample("frequency", dist.Uniform(0, 4))
    a, b = numpyro.sample("amplitudes", dist.Normal().expand([2]).to_event(1))
    angle = 2 * np.pi * frequency * x
    numpyro.sample("y", dist.Normal(a * jnp.sin(angle) + b * jnp.cos(angle), 0.3), obs=y)


@pytest.mark.parametrize("backend", ["nested", bnnz.SMC(num_particles=128, target_ess=0.98)])
def test_the_aliases_of_a_frequency(backend):
    rng = np.random.default_rng(0)
    x = np.sort(rng.choice(400, 60, replace=False)) + rng.normal(0, 0.005, 60)
    y = np.sin(2 * np.pi * 1.3 * x) + rng.normal(0, 0.3, 60)
    # The amplitudes are integrated exactly, and the frequency on a grid around each alias.
    aliases = np.sort(np.r_[np.arange(4) + 0.3, np.arange(4) + 0.7])
    angles = 2 * np.pi * (aliases[:, None] + np.linspace(-1e-3, 1e-3, 401))[..., None] * x
    design = np.stack([np.sin(angles), np.cos(angles)], axis=-2) / 0.3
    precision, pull = np.eye(2) + design @ design.mT, design @ y[:, None] / 0.3
    gain = (pull.mT @ np.linalg.solve(precision, pull))[..., 0, 0] - np.linalg.slogdet(precision)[1]
    masses = special.logsumexp(gain / 2, axis=1, b=5e-6 / 4) + stats.norm.logpdf(y, 0, 0.3).sum()

    result = fit(sinusoid, x, y, backend=backend)
    assert result.diagnose().ok
    assert_evidence(result, special.logsumexp(masses), most=0.2)
    shares = np.mean(np.abs(result.draws["frequency"][:, None] - aliases) < 0.01, axis=0)
    assert shares == pytest.approx(special.softmax(masses), abs=0.05)


@pytest.mark.parametrize("dimension", [32, 256])
def test_a_spike_on_a_slab_in_many_dimensions(dimension):
    """Only 32 of the coordinates meet the likelihood."""

    def spike_and_slab(theta, x):
        spike, slab = (dist.Normal(0, sd).log_prob(theta[:32]).sum() for sd in x)
        return jnp.logaddexp(np.log(0.5) + spike, np.log(0.5) + slab)

    sds = np.array([0.05, 0.4])
    parts = 32 * stats.norm.logpdf(0, 0, np.hypot(1, sds)) + np.log(0.5)
    result = fit_function(spike_and_slab, "smc", dimension, x=tuple(sds))
    assert result.diagnose().ok
    assert result.diagnostics["annealed_log_evidence"] == pytest.approx(parts[1], abs=0.2)
    assert_evidence(result, special.logsumexp(parts), most=0.2)
    in_spike = np.mean(result.draws["theta"][:, :32].std(axis=1) < 0.15)
    assert in_spike == pytest.approx(special.softmax(parts)[0], abs=0.04)


def test_a_search_that_is_cut_short_is_flagged(monkeypatch):
    """Sixteen narrow modes, which differ in four signs, hold most of the mass."""
    monkeypatch.setattr(survey, "_MOST_BATCHES", 1)
    monkeypatch.setattr(survey, "_BATCH", 2)

    def spikes_and_slab(theta, x):
        left, right = (dist.Normal(centre, 0.05).log_prob(theta[:4]) for centre in (-0.26, 0.26))
        spikes = jnp.logaddexp(left, right).sum() + dist.Normal(0, 0.05).log_prob(theta[4:]).sum()
        return jnp.logaddexp(spikes, dist.Normal(0, 0.4).log_prob(theta).sum())

    assert "lower bound" in failed(fit_function(spikes_and_slab, "smc", 32))["modes"]


def test_the_best_mode_of_a_two_unit_network():
    (train, _), quick = bnnz.datasets.boston(split=4), bnnz.SMC(num_particles=64, target_ess=0.98)
    result = fit(bnnz.MLP((2,)), *train, backend=quick)
    assert result.diagnose().ok
    # By bridge sampling, from long HMC chains with the precisions integrated out.
    assert_evidence(result, -175.25, 0.05, most=0.3)
    assert result.log_evidence > result.diagnostics["annealed_log_evidence"] + 8
    lower, upper = result.log_evidence_bounds
    assert lower < result.log_evidence < upper < lower + 2
    # The broad mode fits with a log-likelihood near -130. The draws must be of the other.
    points, weights, log_likelihood = result.weighted
    assert weights @ log_likelihood > -100
    residuals = (result.predict(train.x).mean - train.y).ravel()
    assert residuals.std() == pytest.approx(weights @ points["noise_precision"] ** -0.5, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_a_mode_far_out_in_a_heavy_tail(seed):
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("t", dist.Cauchy()), 200.0), obs=y)

    def integrand(t):
        return 1e7 * stats.cauchy.pdf(t) * stats.norm.pdf(1000, t, 200)

    exact = np.log(integrate.quad(integrand, -1000, 3000, points=[0, 900])[0] / 1e7)
    assert exact == pytest.approx(-14.80, abs=0.005)
    assert_evidence(fit(model, [0.0], [1000.0], backend="smc", seed=seed), exact)


@pytest.mark.parametrize("seed", range(4))
def test_mass_that_tempering_loses_in_a_funnel_is_restored(seed):
    """On the way, the noise falls from 20 to 1, and the weights' spread with it."""

    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 10).expand([5]))
        numpyro.sample("y", dist.Normal(x @ w, numpyro.sample("sd", dist.HalfNormal(10))), obs=y)

    rng = np.random.default_rng(0)
    x = 100 * rng.normal(size=(100, 5))
    y, (axes, sizes, _) = x.sum(axis=1) + rng.normal(size=100), np.linalg.svd(x)
    sd = np.linspace(0.5, 2.5, 401)
    terms = stats.norm.logpdf(axes.T @ y, 0, np.hypot(sd[:, None], np.pad(10 * sizes, (0, 95))))
    exact = special.logsumexp(terms.sum(axis=1) + stats.halfnorm.logpdf(sd, 0, 10), b=0.005)
    result = fit(model, x, y, backend="smc", seed=seed)
    assert result.diagnose().ok
    assert_evidence(result, exact)


def schools(x, y=None):
    mean, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(x)):
        effects = mean + tau * numpyro.sample("z", dist.Normal())
        numpyro.sample("y", dist.Normal(effects, x), obs=y)


@pytest.mark.parametrize(
    "seed", [k if k in (1, 3, 5, 7) else pytest.param(k, marks=pytest.mark.slow) for k in range(20)]
)
def test_hmc_on_eight_schools(seed):
    """The data are Rubin's (1981). By quadrature tau has the mean 3.60 and the sd 3.2."""
    y, errors = [28.0, 8, -3, 7, -1, 1, 18, 12], [15.0, 10, 16, 11, 9, 11, 10, 18]
    result = fit(schools, errors, y, backend="hmc", seed=seed)
    assert result.diagnose().ok
    assert result.draws["tau"].mean() == pytest.approx(3.60, abs=4 * 3.2 / 1500**0.5)


def test_chains_that_miss_a_broad_mode_with_a_poorer_fit_are_flagged():
    def peak_and_hill(theta, x):
        return jnp.logaddexp(3 - 3 * jnp.log1p((theta[0] / 3e-4) ** 2), -50 * (theta[0] - 1.7) ** 2)

    result = fit_function(peak_and_hill, "hmc", 1, start={"theta": [0.0]})
    assert result.draws["theta"].max() < 1
    assert "modes" in failed(result)


def test_many_small_modes_that_together_matter_are_flagged():
    """Each of forty narrow modes has 1.5% of the broad one's mass."""
    centres = np.array(
        [(a, b) for a in np.linspace(0.2, 1.3, 5) for b in np.linspace(-1.2, 1.2, 8)]
    )
    broad, width = 2 * np.pi * 0.01 * np.exp(-0.5), 3e-5
    heights = np.log(0.015 * broad / (np.pi * width**2 / 2)) + np.sum(centres**2, axis=1) / 2

    def comb(theta, x):
        narrow = heights - 3 * jnp.log1p(jnp.sum(((theta - centres) / width) ** 2, axis=1))
        return jnp.logaddexp(narrow.max(), -50 * jnp.sum((theta - np.array([-1.0, 0.0])) ** 2))

    assert "lower bound" in failed(fit_function(comb, "smc"))["modes"]


def test_a_missed_mode_that_cannot_be_estimated_is_flagged(monkeypatch):
    def fail(*_):
        raise bnnz.SamplingError

    monkeypatch.setattr(ModeSampler, "judge", fail)
    assert "lower bound" in failed(fit_function(two_normals, "smc", 5, x=SEPARATE))["modes"]


def test_a_run_that_is_far_above_its_one_mode_is_flagged(monkeypatch):
    def raised(*arguments):
        outcome = smc_outcome(*arguments)
        return dataclasses.replace(outcome, log_evidence=outcome.log_evidence + 4)

    assert fit_function(two_normals, "smc", 5, x=EASY).diagnose().ok
    monkeypatch.setattr("bnnz._backends.evidence.smc.tempering.smc_outcome", raised)
    assert set(failed(fit_function(two_normals, "smc", 5, x=EASY))) == {"excess"}


@pytest.mark.parametrize(("share", "is_lacking"), [(0.0, True), (1.0, False)])
def test_a_guess_points_to_a_missed_mode_but_does_not_overrule_the_run(share, is_lacking):
    """The pilot has no overlap, and puts the mode ten nats above the whole run."""
    found = object.__new__(survey.Survey)
    found.run = parts_of(fit_function(two_normals, "smc", 5, x=EASY)).outcome
    found.masses, found.errors = np.array([10.0]), np.array([survey.MOST_ERROR])
    found.shares = np.array([share])
    assert found.lacking(found.shares, 0.0).tolist() == [is_lacking]


def test_an_added_mode_with_a_poor_pilot_hides_no_distant_candidate():
    parts = parts_of(fit_function(two_normals, "smc", 5, x=EASY))
    position = positions_of(parts.target, parts.outcome.points)
    found = survey.Survey(parts.target, parts.outcome, position)
    draws = evaluated(parts.target, position[:256])
    mode = survey.Mode(Student(np.zeros(5), np.ones(5)), 50.0, draws, draws)
    found.modes, found.errors = [mode, mode], np.array([0.1, survey.MOST_ERROR])
    assert not found._accounts_for(evaluated(parts.target, position[:8] + 20)).any()


def test_stacked_layers_of_two_units_pass_if_the_prior_and_the_noise_are_fixed():
    train, _ = bnnz.datasets.boston(split=7)
    assert not failed(fit(paper_network("2 2", "fixed"), *train, backend="smc"))


def test_stacked_layers_of_two_units_are_flagged():
    """The evidence of this network is at least -137."""
    (train, _), network = bnnz.datasets.boston(split=7), bnnz.MLP((2, 2))
    assert any(
        "lower bound" in text for text in failed(fit(network, *train, backend="smc")).values()
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("prior", "split", "expected", "error"),
    [("input", 10, -191.4, 0.3), ("single", 2, -203.9, 0.2)],
    ids=["large weights", "not the best fit"],
)
def test_modes_under_other_priors(prior, split, expected, error, seed):
    """The references are from the separate search of commit eaf685d."""
    train, _ = bnnz.datasets.boston(split=split)
    result = fit(paper_network("2", prior), *train, backend="smc", seed=seed)
    assert_evidence(result, expected, error)
