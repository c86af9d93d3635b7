"""Draws, predictions, scores and exports, against closed forms."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bnnz
from tests.problems import Conjugate, assert_anesthetic_agrees, assert_evidence, fit

# The prior's sd is 10 and the posterior's about 0.1, so unweighted points cannot pass as draws.
PROBLEM = Conjugate(num_weights=2, prior_sd=10.0, noise_sd=0.4)
ERROR = 4 / 1000**0.5  # four errors in units of the sd, for 1,000 independent draws


@pytest.fixture(scope="module", params=["nested", "smc"])
def result(request):
    return PROBLEM.fit(request.param)


def test_draws_and_weighted_points(result):
    mean, covariance = PROBLEM.posterior()
    sd = np.sqrt(np.diag(covariance))
    draws, (points, weights, log_likelihood) = result.draws["w"], result.weighted
    assert isinstance(draws, np.ndarray)
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=ERROR)
    np.testing.assert_allclose(draws.std(0), sd, rtol=ERROR)
    np.testing.assert_allclose(draws[:200].std(0), sd, rtol=4 / 400**0.5)
    np.testing.assert_allclose(np.sqrt(weights @ (points["w"] - mean) ** 2), sd, rtol=ERROR)
    np.testing.assert_allclose(result.draws["total"], draws.sum(1), rtol=1e-5)
    exact = stats.norm.logpdf(PROBLEM.y, PROBLEM.x @ points["w"][-1], 0.4).sum()
    assert log_likelihood[-1] == pytest.approx(exact, abs=1e-3)


def test_kl_divergence(result):
    mean, covariance = PROBLEM.posterior()
    exact = (
        (np.trace(covariance) + mean @ mean) / 100 - 2 - np.log(np.linalg.det(covariance / 100))
    ) / 2
    allowed = 3 * result.log_evidence_error + ERROR
    assert result.diagnostics["kl_divergence"] == pytest.approx(exact, abs=allowed)


def test_prediction(result):
    mean, epistemic = PROBLEM.predictive()
    exact = stats.norm(mean, np.hypot(epistemic, 0.4))
    prediction = result.predict(PROBLEM.test_x)
    np.testing.assert_allclose((prediction.mean - mean) / epistemic, 0, atol=ERROR)
    np.testing.assert_allclose(prediction.epistemic_std, epistemic, rtol=ERROR)
    np.testing.assert_allclose(prediction.std**2 - prediction.epistemic_std**2, 0.16, rtol=1e-5)
    for end, expected in zip(prediction.interval(0.8), exact.interval(0.8), strict=True):
        np.testing.assert_allclose((end - expected) / epistemic, 0, atol=2 * ERROR)
    np.testing.assert_allclose(
        prediction.log_prob(PROBLEM.test_y), exact.logpdf(PROBLEM.test_y), atol=ERROR
    )
    draws = prediction.sample(2000, seed=1)
    assert draws.shape == (2000, 20)
    assert stats.kstest(exact.cdf(draws)[:, 0], "uniform").pvalue > 1e-3
    np.testing.assert_array_equal(draws, prediction.sample(2000, seed=1))


MANY_ROWS = """
import bnnz, numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(100_000, 2))
y = x.sum(axis=1) + rng.normal(size=len(x))
backend = bnnz.HMC(num_warmup=100, num_leapfrog=3)
result = bnnz.fit(bnnz.MLP(()), x[:1000], y[:1000], backend=backend, progress=False)
prediction = result.predict(x)
lower, upper = prediction.interval(0.9)
assert len(result.draws["bias_1"]) == 4000 and (lower < prediction.mean).all()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(np.mean((lower < y) & (y < upper)), 1024 * int(peak.split()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
@pytest.mark.end_to_end
def test_4000_draws_on_100_000_rows_take_under_2_gb():
    output = subprocess.check_output([sys.executable, "-c", MANY_ROWS], text=True)
    coverage, peak = map(float, output.split())
    # 1,000 rows give the noise's sd to 2.2%, and so the coverage to 0.0076.
    assert coverage == pytest.approx(0.9, abs=4 * 0.0076)
    assert peak < 2e9


def test_regression_scores(result):
    prediction, y = result.predict(PROBLEM.test_x), PROBLEM.test_y
    residuals = y - prediction.mean
    assert result.score(PROBLEM.test_x, y) == pytest.approx(
        {
            "log_density": prediction.log_prob(y).mean(),
            "mse": np.mean(residuals**2),
            "mse_error": np.sqrt(np.sum((residuals * prediction.epistemic_std / 10) ** 2)),
            "coverage_90": np.mean(abs(residuals) < 1.645 * prediction.std),
        }
    )


def test_summary_and_report(result):
    assert f"{result.log_evidence:.2f} ± " in repr(result)
    assert f"{result.log_evidence:.2f}" in result._repr_html_()
    unset = {name for name, value in vars(result.backend).items() if value is None}
    assert unset == {"target_error", "time_limit"}
    report = result.diagnose()
    assert report.ok
    assert report.table["ok"].all()
    assert "replicates" in repr(report)


def test_anesthetic_agrees(result):
    if isinstance(result.backend, bnnz.SMC):
        with pytest.raises(ValueError, match="no nested run"):
            result.to_anesthetic()
        return
    samples = result.to_anesthetic()
    divergence = assert_anesthetic_agrees(result) @ (samples.logL.to_numpy() - result.log_evidence)
    assert divergence == pytest.approx(result.diagnostics["kl_divergence"], abs=1e-6)
    assert samples["w[0]"].std() == pytest.approx(PROBLEM.posterior()[1][0, 0] ** 0.5, rel=ERROR)


@pytest.mark.parametrize("scale", [1e6, 1e-6])
def test_results_are_in_the_users_units(scale):
    """Two outputs, a constant column and mixed dtypes, against the closed form."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "length": rng.normal(500, 20, 40),
            "count": pd.array(rng.integers(0, 9, 40), dtype="Int64"),
            "flag": rng.uniform(size=40) < 0.5,
            "constant": 0.1,
        }
    )
    y = scale * np.c_[5 + x["length"] / 20 + rng.normal(size=40), rng.normal(size=40) * 3]
    network = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Regression(noise_scale=0.7))
    result = fit(network, x, y, backend=bnnz.Nested(num_live=500))

    design = np.c_[stats.zscore(x.iloc[:, :3].to_numpy(float)), np.ones(40)]
    marginal = stats.multivariate_normal(cov=design @ design.T + 0.49 * np.eye(40))
    assert_evidence(result, marginal.logpdf(stats.zscore(y).T).sum() - 40 * np.log(y.std(0)).sum())
    assert_anesthetic_agrees(result)

    hat = design @ np.linalg.solve(design.T @ design + 0.49 * np.eye(4), design.T)
    prediction = result.predict(x[x.columns[::-1]].assign(unused="text"))
    errors = (prediction.mean - y.mean(0) - hat @ (y - y.mean(0))) / prediction.epistemic_std
    np.testing.assert_allclose(errors, 0, atol=ERROR)
    np.testing.assert_allclose(
        prediction.std, 0.7 * np.sqrt(1 + np.diag(hat))[:, None] * y.std(0), rtol=0.02
    )
    approximate = stats.norm(prediction.mean, prediction.std)
    assert prediction.log_prob(y).mean() == pytest.approx(
        approximate.logpdf(y).sum(1).mean(), abs=0.05
    )
    np.testing.assert_allclose(approximate.cdf(prediction.interval(0.9)[1]), 0.95, atol=0.01)
    with pytest.raises(ValueError, match=r"lacks the training columns \['flag'\]"):
        result.predict(x.drop(columns="flag"))


@pytest.mark.parametrize("classes", [["ash", "elm", "oak"], [1, 2, 5]])
def test_classification(classes):
    rng = np.random.default_rng(0)
    codes = np.arange(60) % 3
    x, y = 2.0 * codes + rng.normal(0, 0.7, 60), np.array(classes)[codes]
    network = bnnz.MLP((), prior=bnnz.NormalPrior(weight_scale=3), likelihood=bnnz.Classification())
    result = fit(network, x, y, backend="smc")
    prediction = result.predict(x)
    probabilities = prediction.mean
    assert prediction.classes.tolist() == classes
    assert set(prediction.sample(5).ravel()) == set(classes)

    logits = (
        stats.zscore(x)[:, None] * result.draws["weight_1"].mT + result.draws["bias_1"][:, None]
    )
    by_draw = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    np.testing.assert_allclose(probabilities, by_draw.mean(0), atol=0.01)
    np.testing.assert_allclose(prediction.epistemic_std, by_draw.std(0), atol=0.01)
    np.testing.assert_allclose(
        prediction.interval(0.5), np.quantile(by_draw, [0.25, 0.75], 0), atol=0.02
    )

    gap = pd.Series((probabilities.argmax(1) == codes) - probabilities.max(1))
    loss = -np.log(probabilities[np.arange(60), codes]).mean()
    expected = {
        "log_density": -loss,
        "cross_entropy": loss,
        "accuracy": np.mean(probabilities.argmax(1) == codes),
        "brier": np.sum((probabilities - np.eye(3)[codes]) ** 2) / 60,
        "ece": gap.groupby(np.floor(10 * probabilities.max(1))).sum().abs().sum() / 60,
    }
    assert result.score(x, y) == pytest.approx(expected, abs=1e-5)
    assert expected["accuracy"] > 0.8
    with pytest.raises(ValueError, match="in row 1, which training never saw"):
        result.score(x[:2], [classes[0], classes[0] * 3])


def test_counts_with_a_distribution_that_ignores_x():
    def counts(x, y=None):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential(0.1))), obs=y)

    y = np.array([3, 7, 4, 9, 5])
    prediction = fit(counts, np.zeros(5), y, backend="smc").predict(np.zeros(2))
    exact = stats.nbinom(y.sum() + 1, 5.1 / 6.1)
    np.testing.assert_allclose(prediction.mean, exact.mean(), atol=ERROR * 1.06)
    np.testing.assert_allclose(prediction.log_prob([2, 8]), exact.logpmf([2, 8]), atol=ERROR)
    np.testing.assert_array_equal(np.array(prediction.interval(0.7))[:, 0], exact.interval(0.7))
    assert prediction.sample(7).shape == (7, 2)


@pytest.mark.parametrize(
    ("noise", "exact"),
    [
        (dist.Cauchy, stats.cauchy()),
        (lambda loc, scale: dist.LogNormal(loc, 4 * scale), stats.lognorm(4)),
        (dist.VonMises, stats.vonmises(1)),
    ],
    ids=["no moments", "skewed", "no cdf"],
)
def test_intervals_of_awkward_likelihoods(noise, exact):
    def model(x, y=None):
        numpyro.sample("y", noise(x * numpyro.sample("a", dist.Normal(0, 1e-3)), 1.0), obs=y)

    result = fit(model, [1.0], [1.0], backend=bnnz.SMC(num_particles=64))
    ends = np.ravel(result.predict([1.0]).interval(0.9))
    np.testing.assert_allclose(exact.cdf(ends), [0.05, 0.95], atol=4 * (0.05 / 4000) ** 0.5)


def test_a_model_that_observes_a_function_of_y_does_not_predict_y():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=jnp.log(y))

    with pytest.raises(ValueError, match="observes y itself"):
        fit(model, [1.0], [2.0], backend=bnnz.SMC(num_particles=64)).predict([1.0])


def test_a_model_whose_captured_value_has_changed_does_not_predict():
    noise = 0.1

    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * x, noise), obs=y)

    result = fit(model, [1.0], [1.0], backend="map")
    noise = 10.0
    with pytest.raises(ValueError, match="no longer computes what it did"):
        result.score([1.0], [1.0])
    noise = 0.1
    assert result.predict([1.0]).std == pytest.approx(0.1)
