"""Each likelihood is the density that it claims to be, in the user's units."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import integrate, stats

import bnnz
from tests.problems import assert_evidence, fit
from tests.quick import QUICK

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 1))
POSITIVE = 500 * np.exp(X[:, 0] + 0.3 * RNG.normal(size=40))
COUNTS = RNG.poisson(np.exp(1.5 + X[:, 0]))


class LaplaceNoise(bnnz.Likelihood):
    def distribution(self, outputs):
        return dist.Laplace(outputs[:, 0], numpyro.sample("noise", dist.HalfNormal()))


def noise(draws, outputs):
    factor = np.exp(np.arcsinh(outputs[..., 1])) if outputs.shape[-1] > 1 else 1
    return draws["noise_precision"][:, None] ** -0.5 * factor


def real(family):
    shift, scale = POSITIVE.mean(), POSITIVE.std()
    return lambda d, out: family(shift + scale * out[..., 0], scale * noise(d, out))


def negative_binomial(draws, outputs):
    shape = draws["dispersion"][:, None] ** -2
    return stats.nbinom(shape, shape / (shape + np.exp(outputs[..., 0])))


def log_normal(draws, outputs):
    return stats.lognorm(noise(draws, outputs), 0, stats.gmean(POSITIVE) * np.exp(outputs[..., 0]))


# The likelihood, its y, and SciPy's distribution under each draw.
CASES = {
    "heteroscedastic": (bnnz.Regression(heteroscedastic=True), POSITIVE, real(stats.norm)),
    "student": (bnnz.Regression(df=4), POSITIVE, real(lambda *parts: stats.t(4, *parts))),
    "positive": (bnnz.Regression(positive=True, heteroscedastic=True), POSITIVE, log_normal),
    "counts": (bnnz.Counts(), COUNTS, negative_binomial),
    "poisson": (
        bnnz.Counts(overdispersed=False),
        COUNTS,
        lambda _, outputs: stats.poisson(np.exp(outputs[..., 0])),
    ),
}


def linear(likelihood):
    return bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=likelihood)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_predictions_are_scipys_mixture_and_survive_saving(name, tmp_path):
    likelihood, y, family = CASES[name]
    fit(linear(likelihood), X, y, backend=QUICK["mclmc"]).save(tmp_path / "saved")
    result = bnnz.load(tmp_path / "saved")
    draws = {site: values.astype(float) for site, values in result.draws.items()}
    outputs = stats.zscore(X) @ draws["weight_1"].mT + draws["bias_1"][:, None]
    exact, found = family(draws, outputs), result.predict(X)
    density = exact.pmf(y) if y is COUNTS else exact.pdf(y)
    np.testing.assert_allclose(found.log_prob(y), np.log(density.mean(axis=0)), atol=1e-3)
    np.testing.assert_allclose(found.mean, exact.mean().mean(axis=0), rtol=1e-4, atol=1e-3)
    variance = exact.var().mean(axis=0) + exact.mean().var(axis=0)
    np.testing.assert_allclose(found.std**2, variance, rtol=1e-3)
    upper = found.interval(0.8)[1]
    assert (exact.cdf(upper - 1).mean(axis=0) < 0.9).all()
    assert (exact.cdf(upper).mean(axis=0) > 0.899).all()
    assert bnnz.plot.bands(result, X, y).lines
    plt.close("all")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend", ["nested", "smc", "hmc", "sghmc", "mclmc", "map"])
@pytest.mark.parametrize("name", CASES)
def test_each_backend_fits_each_likelihood(name, backend):
    likelihood, y, _ = CASES[name]
    network = bnnz.MLP((), prior=bnnz.HierarchicalPrior("pooled"), likelihood=likelihood)
    found, exact = (fit(network, X, y, backend=b) for b in (backend, "smc"))
    assert found.diagnose().predictions_settled
    allowed = 0.3 if backend == "map" else 0.03
    scores = [result.score(X, y)["log_density"] for result in (found, exact)]
    assert scores[0] == pytest.approx(scores[1], abs=allowed)


def test_the_evidence_of_a_positive_y_has_the_jacobians_of_its_log_and_its_units():
    logs, x = np.log(POSITIVE), stats.zscore(X)
    covariance = 1 + x @ x.T + 0.3**2 * np.eye(len(x))
    exact = stats.multivariate_normal.logpdf(logs - logs.mean(), cov=covariance) - logs.sum()
    network = linear(bnnz.Regression(positive=True, noise_scale=0.3))
    assert_evidence(fit(network, X, POSITIVE, backend="smc"), exact)


def test_the_pooled_prior_has_the_evidence_of_its_two_levels():
    """With one input, the weight's precision is Exp(1) times Exp(1), whose density is 2 K0."""
    from scipy.special import k0

    x, y = stats.zscore(X[:8]), stats.zscore(POSITIVE[:8])

    def integrand(log_weight, log_bias):
        weight, bias = np.exp([log_weight, log_bias])
        covariance = x @ x.T / weight + 1 / bias + np.eye(8)
        fit = np.exp(-y @ np.linalg.solve(covariance, y) / 2)
        prior = 2 * k0(2 * weight**0.5) * weight * np.exp(-bias) * bias
        return prior * fit / np.sqrt(np.linalg.det(2 * np.pi * covariance))

    grid = np.linspace(-14, 6, 61)
    total = integrate.trapezoid(np.vectorize(integrand)(grid[:, None], grid), grid)
    network = bnnz.MLP(
        (), prior=bnnz.HierarchicalPrior("pooled"), likelihood=bnnz.Regression(noise_scale=1)
    )
    assert_evidence(fit(network, x, y, backend="smc"), np.log(integrate.trapezoid(total, grid)))


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("name", ["heteroscedastic", "positive", "counts"])
def test_y_may_have_several_columns(name):
    likelihood, y, _ = CASES[name]
    both = np.c_[y, 3 * y]
    result = fit(linear(likelihood), X, both, backend=QUICK["mclmc"])
    mean = result.predict(X).mean
    assert np.median(mean[:, 1] / mean[:, 0]) == pytest.approx(3, rel=0.2)
    assert result.to_arviz().posterior["bias_1"].shape[:2] == (2, 10)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_a_users_likelihood_is_fitted_and_loaded_with_its_model(tmp_path):
    result = fit(linear(LaplaceNoise()), X, POSITIVE, backend=QUICK["mclmc"])
    result.save(tmp_path / "saved")
    with pytest.raises(TypeError, match="your own model"):
        bnnz.load(tmp_path / "saved")
    loaded = bnnz.load(tmp_path / "saved", model=linear(LaplaceNoise()))
    assert loaded.score(X, POSITIVE) == result.score(X, POSITIVE)
    assert np.corrcoef(loaded.predict(X).mean, POSITIVE)[0, 1] > 0.7


def test_a_users_model_may_hold_networks():
    body = bnnz.MLP((3,), activation="smooth_relu")

    def two(x, y=None):
        with handlers.scope(prefix="noise"):
            scale = jnp.exp(body.outputs(x)[:, 0])
        numpyro.sample("y", dist.Normal(body.outputs(x, 2).sum(axis=1), scale), obs=y)

    sites = handlers.trace(handlers.seed(two, 0)).get_trace(X)
    w1, b1, w2, b2 = (sites[f"{kind}_{i}"]["value"] for i in (1, 2) for kind in ("weight", "bias"))
    hidden = X @ w1.T + b1
    outputs = hidden * stats.t.cdf(hidden * 2**0.5, 2) @ w2.T + b2
    np.testing.assert_allclose(sites["y"]["fn"].loc, outputs.sum(axis=1), rtol=1e-4, atol=1e-5)
    assert sites["noise/weight_2"]["value"].shape == (1, 3)


@pytest.mark.parametrize(
    ("make", "y", "message"),
    [
        (lambda: bnnz.Regression(positive=True), [1, 0, 2], "y is 0 in row 1.*Counts"),
        (bnnz.Counts, [1, 2, -1], "y is -1 in row 2"),
        (bnnz.Counts, [1.5, 2, 1], r"y is 1\.5 in row 0"),
        (lambda: bnnz.Regression(df=2), [], "df must be above 2"),
        (lambda: bnnz.Regression(df=4, positive=True), [], "no mean"),
    ],
)
def test_bad_input_is_named(make, y, message):
    with pytest.raises(ValueError, match=message):
        fit(linear(make()), X[:3], y)
