"""`to_arviz`, under whichever ArviZ is installed. CI runs these under 0.23 and under 1.x."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import bnnz
from tests.problems import Conjugate, fit, needs_polychord
from tests.test_constructs import mixture

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz

PROBLEM = Conjugate()
SHORT = bnnz.HMC(num_chains=2, num_draws=20, num_warmup=20, num_leapfrog=4)
any_verdict = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")


def elpd(loo):
    return float(loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd)


def exact_loo(problem):
    """Each row given the others, from the joint normal distribution of y."""
    x, y = problem.x, problem.y
    precision = np.linalg.inv(problem.prior_sd**2 * x @ x.T + problem.noise_sd**2 * np.eye(len(y)))
    variances = 1 / np.diag(precision)
    return stats.norm.logpdf(precision @ y * variances, 0, variances**0.5).sum()


def through_netcdf(data, folder):
    data.to_netcdf(str(folder / "data.nc"), engine="h5netcdf")
    return arviz.from_netcdf(str(folder / "data.nc"))


@pytest.mark.parametrize(
    ("backend", "chains"),
    [
        ("nested", 1),
        ("smc", 1),
        ("hmc", 4),
        ("sghmc", 4),
        pytest.param("polychord", 1, marks=needs_polychord),
    ],
)
def test_summary_and_loo_have_the_known_answers(backend, chains):
    data = PROBLEM.fit(backend).to_arviz()
    assert data.posterior.sizes["chain"] == chains
    assert data.log_likelihood["y"].dims == ("chain", "draw", "rows")
    mean, covariance = PROBLEM.posterior()
    sd, summary = np.diag(covariance) ** 0.5, arviz.summary(data, var_names="w", round_to=4)
    # Four standard errors of 400 draws, the fewest here. A draw's log-likelihood has an sd of 1.2.
    np.testing.assert_allclose((summary["mean"].astype(float) - mean) / sd, 0, atol=4 / 400**0.5)
    np.testing.assert_allclose(summary["sd"].astype(float), sd, rtol=4 / 800**0.5)
    assert elpd(arviz.loo(data)) == pytest.approx(exact_loo(PROBLEM), abs=4 * 2 * 1.2 / 400**0.5)


def test_map_is_one_draw(tmp_path):
    result = PROBLEM.fit("map")
    data = through_netcdf(result.to_arviz(), tmp_path)
    np.testing.assert_array_equal(data.posterior["w"], result.draws["w"][None])
    assert "log_likelihood" not in dir(result.to_arviz(log_likelihood=False))


def test_a_network_has_named_axes_and_densities_in_the_users_units(tmp_path):
    x = pd.DataFrame(PROBLEM.x, columns=["age", "dose", "größe"])
    y = 1000 + 50 * PROBLEM.y
    net = bnnz.MLP((2,), prior=bnnz.HierarchicalPrior("input"))
    result = fit(net, x, y, backend="smc")
    data = through_netcdf(result.to_arviz(), tmp_path)
    weights = data.posterior["weight_1"]
    assert weights.dims == ("chain", "draw", "hidden_1", "input")
    np.testing.assert_array_equal(weights.sel(input="größe")[0], result.draws["weight_1"][..., 2])
    assert data.posterior["weight_precision_1"].dims[-1] == "input"
    assert data.posterior.attrs["log_evidence"] == result.log_evidence
    np.testing.assert_allclose(data.observed_data["y"], y, rtol=1e-6)
    expected = result.predict(x, draws=5).log_prob(y)
    np.testing.assert_allclose(data.log_likelihood["y"][0, 5], expected, atol=1e-4)

    def constant(x, y=None):
        level = numpyro.sample("level", dist.Normal(1000, 100))
        numpyro.sample("obs", dist.Normal(level, 200), obs=y)

    rivals = {"constant": fit(constant, x, y, backend="smc").to_arviz(), "net": data}
    assert list(arviz.compare(rivals).index) == ["net", "constant"]


@any_verdict
def test_classes_and_several_outputs(tmp_path):
    labels = np.where(PROBLEM.y > 0, "high", "low")
    net = bnnz.MLP((), likelihood=bnnz.Classification())
    data = through_netcdf(fit(net, PROBLEM.x, labels, backend=SHORT).to_arviz(), tmp_path)
    assert list(data.posterior["output"].values) == ["high", "low"]
    assert list(data.observed_data["y"].values) == list(labels)
    assert "Failed check" in data.posterior.attrs["verdict"]

    y = pd.DataFrame({"a": PROBLEM.y, "b": 100 * PROBLEM.y**2})
    result = fit(bnnz.MLP(()), PROBLEM.x, y, backend=SHORT)
    data = result.to_arviz()
    assert list(data.posterior["noise_precision"]["output"].values) == ["a", "b"]
    expected = result.predict(PROBLEM.x, draws=23).log_prob(y)
    np.testing.assert_allclose(data.log_likelihood["y"][1, 3], expected, rtol=1e-4)


@any_verdict
def test_plates_awkward_names_and_a_latent_for_each_row(tmp_path):
    def model(x, y=None):
        prior = dist.Normal(jnp.zeros(3)).to_event(1)
        w = numpyro.sample("layer/w", prior, infer={"event_dims": ["feature"]})
        with numpyro.plate("school", len(x)):
            effect = numpyro.sample("draw", dist.Normal(x @ w))
            numpyro.sample("score", dist.Normal(effect), obs=y)

    result = fit(model, PROBLEM.x, PROBLEM.y, backend=SHORT)
    data = through_netcdf(result.to_arviz(), tmp_path)
    assert data.posterior["layer.w"].dims[-1] == "feature"
    assert data.posterior["draw_"].dims[-1] == data.observed_data["score"].dims[0] == "school"
    expected = stats.norm.logpdf(PROBLEM.y, result.draws["draw"]).reshape(2, 20, -1)
    np.testing.assert_allclose(data.log_likelihood["score"], expected, rtol=1e-4)


@any_verdict
def test_batch_statistics_serve_the_likelihood_and_are_no_parameters():
    rng = np.random.default_rng(0)
    x, y = rng.random((16, 8, 8, 1)), np.arange(16) % 2
    result = fit(bnnz.ResNet(8, width=2), x, y, backend=bnnz.MAP(num_steps=2))
    with pytest.warns(UserWarning, match="loo is wrong"):
        data = result.to_arviz()
    assert sum(array.size for array in data.posterior.data_vars.values()) == result.dimension
    expected = result.predict(x).log_prob(y)
    np.testing.assert_allclose(data.log_likelihood["y"][0, 0], expected, rtol=1e-5)


def test_a_tempered_likelihood_warns_of_loo():
    result = PROBLEM.fit("smc", temperature=0.5)
    with pytest.warns(UserWarning, match="loo is wrong"):
        values = result.to_arviz().log_likelihood["y"][0]
    expected = stats.norm.logpdf(PROBLEM.y, result.draws["w"] @ PROBLEM.x.T, PROBLEM.noise_sd)
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_a_discrete_latent_for_each_row_warns_of_loo():
    result = fit(mixture, np.arange(6.0), np.arange(6.0), backend=bnnz.MAP(num_steps=1000))
    with pytest.warns(UserWarning, match="discrete latent for each row"):
        result.to_arviz(predictive=False)


@pytest.mark.parametrize("backend", ["hmc", "smc"])
def test_a_whole_run_has_replicas_and_draws_its_plots(backend, tmp_path):
    data = through_netcdf(PROBLEM.fit(backend).to_arviz(), tmp_path)
    x, posterior = PROBLEM.x, PROBLEM.posterior()
    prior = np.zeros(3), PROBLEM.prior_sd**2 * np.eye(3)
    for group, (mean, covariance) in {"posterior": posterior, "prior": prior}.items():
        replicas = data[f"{group}_predictive"]["y"].to_numpy().reshape(-1, len(x))
        sd = np.sqrt(np.diag(x @ covariance @ x.T) + PROBLEM.noise_sd**2)
        np.testing.assert_allclose((replicas.mean(axis=0) - x @ mean) / sd, 0, atol=4 / 400**0.5)
        np.testing.assert_allclose(replicas.std(axis=0), sd, rtol=4 / 800**0.5)
    log_prior = stats.norm.logpdf(data.posterior["w"], 0, PROBLEM.prior_sd).sum(axis=-1)
    log_likelihood = data.log_likelihood["y"].sum("rows")
    np.testing.assert_allclose(data.sample_stats["lp"], log_prior + log_likelihood, atol=1e-3)
    arviz.plot_trace(data, var_names="w")
    if arviz.__version__.startswith("0."):
        arviz.plot_ppc(data, num_pp_samples=5)
        arviz.plot_ppc(data, num_pp_samples=5, group="prior")
        arviz.plot_loo_pit(data, "y")
    else:
        arviz.plot_ppc_dist(data, num_samples=5)
        arviz.plot_ppc_dist(data, num_samples=5, group="prior_predictive")
        arviz.plot_loo_pit(data)
    if backend == "hmc":
        # But for a constant, it is half a chi-square of three degrees, whose kurtosis is 7.
        kinetic = data.sample_stats["energy"] + data.sample_stats["lp"]
        assert float(kinetic.var()) == pytest.approx(3 / 2, rel=4 * (6 / 1000) ** 0.5)
        arviz.plot_energy(data)
    pyplot.close("all")
