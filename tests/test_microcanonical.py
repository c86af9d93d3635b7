"""`MCLMC`, and `HMC` on wide models, against exact answers."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bnnz
from bnnz._compile import cache
from bnnz._diagnostics.convergence import standard_error
from bnnz._kernels import hyperparameters
from bnnz._running.preparation import prepare
from tests.problems import Conjugate, assert_identical, failed, fit, fit_function, fit_many
from tests.quick import QUICK
from tests.test_checkpoints import in_pieces

PROBLEM = Conjugate(num_weights=20, num_rows=40)
MANY_DRAWS = bnnz.MCLMC(num_chains=4, num_draws=500, thinning=200, num_warmup=10_000)
EFFECTS = np.random.default_rng(0).normal(size=120)


def groups(x, y=None):
    """Each row has its own effect, and x is its noise."""
    precision = numpyro.sample("precision", dist.Gamma(1.0, 1.0))
    with numpyro.plate("rows", len(x)):
        effects = numpyro.sample("effects", dist.Normal(0, precision**-0.5))
        numpyro.sample("y", dist.Normal(effects, x), obs=y)


def groups_data(noise):
    return np.full(len(EFFECTS), noise), EFFECTS * np.hypot(1, noise)


def log_precision_moments(x, y):
    """By quadrature, with the effects integrated out."""
    grid = np.linspace(-12, 6, 4001)
    fits = stats.norm.logpdf(y, 0, np.sqrt(np.exp(-grid)[:, None] + x**2)).sum(axis=1)
    weights = special.softmax(fits + grid - np.exp(grid))
    return weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2)


def whitened_draws(result, likelihood=1.0, prior=1.0):
    mean, covariance = PROBLEM.posterior(likelihood, prior)
    values, axes = np.linalg.eigh(covariance)
    return (result.draws["w"] - mean) @ axes / np.sqrt(values)


@pytest.mark.parametrize("temperatures", [(1.0, 1.0), (0.01, 0.01), (4.0, 1.0)])
def test_mclmc_is_near_the_exact_posterior(temperatures):
    temperature = bnnz.Temperature(likelihood=temperatures[0], prior=temperatures[1])
    result = PROBLEM.fit(MANY_DRAWS, temperature=temperature)
    scores = whitened_draws(result, *temperatures)
    for axis, score in enumerate(scores.T):
        errors = [standard_error(moment.reshape(4, -1)) for moment in (score, score**2)]
        assert max(errors) < 0.08
        assert score.mean() == pytest.approx(0, abs=4 * errors[0])
        # The leapfrog widens the stiffest axis alone, by the few per cent that the manual gives.
        assert np.mean(score**2) == pytest.approx(1.04**2 if axis == 0 else 1, abs=4 * errors[1])


def test_mclmcs_bias_grows_with_its_energy_error_and_is_declared():
    results = [
        PROBLEM.fit(dataclasses.replace(MANY_DRAWS, energy_variance=variance))
        for variance in (None, 0.003)
    ]
    stiffest = [whitened_draws(result)[:, 0].std() for result in results]
    assert stiffest[1] > stiffest[0] + 0.05
    for result in results:
        report = result.diagnose()
        assert (report.ok, report.predictions_settled, report.posterior_exact) == (
            True,
            True,
            False,
        )
        assert "not give the exact posterior" in repr(report)
        assert "biased" in repr(result)


@pytest.mark.parametrize("noise", [0.1, 1.0, 10.0])
def test_wide_hmc_finds_a_scale_whether_the_data_or_the_prior_hold_its_effects(noise):
    """Centred moves alone crawl at the last of these, and non-centred ones at the first."""
    x, y = groups_data(noise)
    result = fit(groups, x, y, backend=bnnz.HMC(num_leapfrog=20))
    assert result.backend.target_acceptance == 0.95
    assert result.diagnose().posterior_exact
    draws, (mean, sd) = np.log(result.draws["precision"]), log_precision_moments(x, y)
    error = standard_error(draws.reshape(4, -1)) / sd
    assert error < 0.06
    assert draws.mean() == pytest.approx(mean, abs=4 * error * sd)
    assert draws.std() == pytest.approx(sd, rel=4 * error)


def test_wide_hmc_stays_exact_at_steps_that_would_bias_it():
    x, y = groups_data(0.1)
    backend = bnnz.HMC(num_leapfrog=5, target_acceptance=0.4, num_draws=3000)
    draws = fit(groups, x, y, backend=backend).draws
    shrunk = 1 / (1 + x**2 * draws["precision"][:, None])
    squares = np.mean((draws["effects"] - shrunk * y) ** 2 / (shrunk * x**2), axis=1)
    error = standard_error(squares.reshape(4, -1))
    assert error < 0.01
    assert squares.mean() == pytest.approx(1, abs=4 * error)


def test_every_chain_finds_a_hierarchical_mean_that_starts_far_from_the_data():
    def pooled(x, y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        spread = numpyro.sample("spread", dist.HalfNormal())
        with numpyro.plate("rows", len(x)):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("a", dist.Normal(mean, spread)), x), obs=y
            )

    x, y = groups_data(1.0)
    start = {"mean": -3.0, "spread": 0.05, "a": np.full(len(x), -3.0)}
    result = fit(pooled, x, y, backend=bnnz.MCLMC(thinning=50, num_optimizer_steps=0), start=start)
    # The prior is all but flat, so the posterior sd is the standard error of the mean of y.
    means = result.draws["mean"].reshape(8, -1).mean(axis=1)
    np.testing.assert_allclose(means, y.mean(), atol=stats.sem(y))


def test_the_hyperparameters_are_found_from_the_trace():
    def bounded(x, y=None):
        centre = numpyro.sample("centre", dist.Normal())
        width = numpyro.sample("width", dist.HalfNormal())
        a = numpyro.sample("a", dist.Normal(centre, 1))
        b = numpyro.sample("b", dist.Uniform(0, width))  # its value moves with the width
        numpyro.sample("y", dist.Normal(a + b * x, numpyro.sample("sd", dist.HalfNormal())), obs=y)

    def found(model):
        return set(hyperparameters.find(prepare(model, [0.0, 1.0], [1.0, 0.0], None)[0]))

    assert found(bounded) == {"centre"}
    assert found(bnnz.MLP((2,), prior=bnnz.NormalPrior())) == set()
    assert found(bnnz.MLP((), prior=bnnz.HierarchicalPrior("pooled"))) == {
        "input_precision",
        "weight_precision_1",
        "bias_precision_1",
    }


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_the_optimiser_and_all_the_moves_share_one_compiled_gradient(compilations):
    cache.clear()
    fit(bnnz.MLP((3,)), PROBLEM.x, PROBLEM.y, backend=QUICK["mclmc"])
    assert compilations.count("jit(iterate)") == 1
    assert "jit(_is_usable)" not in compilations


def test_a_nan_in_the_likelihood_is_flagged():
    def log_likelihood(theta, _):
        return jnp.log(theta[0] + 2)

    with pytest.warns(bnnz.SamplingWarning):
        assert "nan" in failed(fit_function(log_likelihood, MANY_DRAWS))


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("backend", [QUICK["mclmc"], QUICK["hmc"]], ids=["mclmc", "wide hmc"])
def test_checkpoints_fit_many_and_files_give_the_same_run(backend, tmp_path, runs):
    x, y = groups_data(1.0)
    backend = dataclasses.replace(backend, num_draws=300)
    job = {"model": groups, "x": x, "y": y, "backend": backend}
    result = fit(**job)
    resumed, num_steps = in_pieces(2, lambda: fit(**job, checkpoint=tmp_path / "run"))
    assert num_steps > 2
    assert_identical(resumed, result)
    assert_identical(fit_many({0: job})[0], result)
    assert_identical(fit(**job | {"backend": result.backend}), result)
    result.save(tmp_path / "saved")
    assert_identical(bnnz.load(tmp_path / "saved", model=groups), result)


@pytest.mark.parametrize(
    "setting", [{"thinning": 0}, {"energy_variance": -1}, {"num_optimizer_steps": 1.5}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        bnnz.MCLMC(**setting)


def prices(x, y=None):
    base = numpyro.sample("base", dist.Normal(0, 1e6))
    slopes = numpyro.sample("slopes", dist.Normal(0, 1e5).expand([2]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfCauchy(1e5))
    numpyro.sample("y", dist.Normal(base + x @ slopes, noise), obs=y)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_raw_units_and_vague_priors_are_fitted_or_flagged():
    rng = np.random.default_rng(0)
    x = rng.normal([2000, 3], [500, 1], (200, 2))
    y = 1e5 + x @ [250, 2e4] + 5e4 * rng.normal(size=200)
    result, design = fit(prices, x, y, backend="mclmc"), np.c_[np.ones(200), x]
    exact = design @ np.linalg.lstsq(design, y)[0]
    is_right = np.sqrt(np.mean((result.predict(x).mean - exact) ** 2)) < 5e4 / 200**0.5
    assert is_right or "balance" in failed(result)
    stuck = bnnz.MCLMC(num_warmup=3, num_draws=20, thinning=1, num_optimizer_steps=0)
    assert "standardize=True" in failed(fit(prices, x, y, backend=stuck))["balance"]
