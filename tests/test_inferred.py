"""A temperature as a parameter, against quadrature."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import bnnz
from bnnz._studies.inferred import _power
from tests.problems import Conjugate, assert_evidence, assert_identical, fit, independent_draws

PROBLEM = Conjugate(num_weights=8)
LOG_T = np.linspace(-9, 9, 181)
LOG_PRIOR = stats.norm.logpdf(LOG_T, 0, 2) + np.log(0.1)


def wrong(x, y=None):
    """The noise is a quarter of the truth, and the prior thrice."""
    w = numpyro.sample("w", dist.Normal(0, 6).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, 0.125), obs=y)


def two_sites(x, y=None):
    w = numpyro.sample("w", dist.Normal())
    for name in ("y", "size"):
        numpyro.sample(name, dist.Normal(w * x[:, 0], 1), obs=y)


def with_gaps(x, y=None):
    w, seen = numpyro.sample("w", dist.Normal()), None if y is None else x[:, 1] > 0
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(w * x[:, 0], 1), obs=y, obs_mask=seen)


def walk(x, y=None):
    def step(last, _):
        return (z := numpyro.sample("z", dist.Normal(last, 0.1))), z

    numpyro.sample("y", dist.Normal(scan(step, 0.0, x)[1], 0.5), obs=y)


def by_a_factor(x, y=None):
    numpyro.factor("y", dist.Normal(numpyro.sample("w", dist.Normal())).log_prob(y))


def log_evidence_at(of_likelihood, of_prior):
    values, axes = np.linalg.eigh(PROBLEM.x @ PROBLEM.x.T)
    variance = 36 * np.exp(of_prior)[..., None] * values.clip(0)
    variance = variance + 0.125**2 * np.exp(of_likelihood)[..., None]
    return stats.norm.logpdf(PROBLEM.y @ axes, 0, np.sqrt(variance)).sum(axis=-1)


def assert_posterior(result, site, log_terms):
    """The evidence, and the mean of log T, whose values go with the first axis."""
    assert_evidence(result, special.logsumexp(log_terms))
    weights = special.softmax(log_terms).reshape(len(LOG_T), -1).sum(axis=1)
    mean, sd = weights @ LOG_T, np.sqrt(np.cov(LOG_T, aweights=weights, ddof=0))
    error = sd / independent_draws(result) ** 0.5
    assert np.log(result.draws[site]).mean() == pytest.approx(mean, abs=4 * error)


@pytest.mark.parametrize(
    ("tempering", "site", "log_terms"),
    [
        ("likelihood", "likelihood_temperature", log_evidence_at(LOG_T, np.zeros(1))),
        ("full", "temperature", log_evidence_at(LOG_T, LOG_T)),
        ("apart", "prior_temperature", log_evidence_at(LOG_T, LOG_T[:, None]) + LOG_PRIOR),
    ],
    ids=["likelihood", "full", "apart"],
)
def test_linear_regression(tempering, site, log_terms):
    model = bnnz.InferredTemperature(wrong, tempering=tempering)
    result = fit(model, PROBLEM.x, PROBLEM.y, backend="smc")
    assert_posterior(result, site, (log_terms.T + LOG_PRIOR).T)


def test_classes_and_a_saved_network(tmp_path):
    """With the biases held near zero, the difference of two weights is all that counts."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = np.where(rng.random(60) < special.expit(3 * x), "yes", "no")
    prior = bnnz.NormalPrior(weight_scale=0.3, bias_scale=1e-6)
    net = bnnz.MLP((), prior=prior, likelihood=bnnz.Classification())
    model = bnnz.InferredTemperature(net, tempering="likelihood")
    result = fit(model, x, y, backend="smc", standardize=False)
    slope = np.linspace(-15, 15, 3001)
    log_likelihood = special.log_expit(slope[:, None] * np.where(y == "yes", x, -x)).sum(axis=1)
    sd = 0.3 * 2**0.5 / np.exp(LOG_T)[:, None]
    log_terms = LOG_PRIOR[:, None] + stats.norm.logpdf(slope, 0, sd) + np.log(0.01) + log_likelihood
    assert_posterior(result, "likelihood_temperature", log_terms)
    exact = special.softmax(log_terms).sum(axis=0) @ special.expit(slope)
    assert result.predict([1.0]).mean[0, 1] == pytest.approx(exact, abs=0.01)
    result.save(tmp_path / "result")
    assert_identical(bnnz.load(tmp_path / "result"), result)
    assert_identical(bnnz.load(tmp_path / "result", model=model), result)


@pytest.mark.parametrize("is_tempered", [True, False])
def test_predictions_take_the_tempered_noise_if_asked(is_tempered):
    model = bnnz.InferredTemperature(wrong, tempered_predictions=is_tempered)
    result = fit(model, PROBLEM.x, PROBLEM.y, backend="map")
    noise = 0.125 * (result.draws["temperature"].item() ** 0.5 if is_tempered else 1)
    np.testing.assert_allclose(result.predict(PROBLEM.test_x).std, noise, rtol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        dist.Normal(1.0, 2.0).expand([3]).to_event(1),
        dist.Laplace(1.0, 2.0).mask(np.array([True, False])),
        dist.Bernoulli(0.2),
        dist.Bernoulli(logits=1.0),
        dist.Categorical(np.array([0.2, 0.3, 0.5])),
    ],
    ids=lambda fn: type(fn).__name__,
)
def test_the_new_density_is_proportional_to_the_power(fn):
    values = fn.sample(jax.random.key(0), (40,))
    log_ratios = _power(fn, 0.4).log_prob(values) - fn.log_prob(values) / 0.4
    np.testing.assert_allclose(np.ptp(log_ratios, axis=0), 0, atol=1e-4)


def test_a_log_normal_keeps_its_median_and_an_impossible_class_stays_so():
    assert _power(dist.LogNormal(0.5, 0.7), 9.0).cdf(np.exp(0.5)) == pytest.approx(0.5)
    fn = dist.Categorical(np.array([0.2, 0.8, 0.0]))
    assert _power(fn, 50.0).probs[2] == 0
    assert np.isfinite(jax.grad(lambda temperature: _power(fn, temperature).log_prob(0))(2.0))


def test_hyperpriors_keep_their_own():
    model = bnnz.InferredTemperature(bnnz.MLP(()), tempering="prior")
    fixed = numpyro.handlers.substitute(model, {"prior_temperature": 4.0, "bias_precision_1": 9.0})
    sites = numpyro.handlers.trace(numpyro.handlers.seed(fixed, 0)).get_trace(PROBLEM.x)
    assert sites["bias_1"]["fn"].variance == pytest.approx(4 / 9)
    assert sites["noise_precision"]["fn"].mean == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (bnnz.MLP((), likelihood=bnnz.Counts()), {}, "'y' is a NegativeBinomial2.*'prior'"),
        (bnnz.MLP((), prior=bnnz.StudentTPrior()), {}, "'weight_1' is a StudentT.*'tempered'"),
        (wrong, {"observed": "obs"}, "observes 'y', but observed is 'obs'"),
        (two_sites, {}, r"model, observed=\('y', 'size'\)"),
        (wrong, {"observed": ["y"]}, "or a tuple"),
        (walk, {"tempering": "prior"}, "'z' is a latent inside a scan"),
        (by_a_factor, {}, "'y' is a factor, whose power"),
        (wrong, {"spread": 0}, "spread must be positive"),
        (wrong, {"tempering": "both"}, "'apart'"),
        ("net", {}, "must be a network"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(bnnz.InferredTemperature(model, **options), PROBLEM.x, np.arange(30))


@pytest.mark.parametrize(
    ("model", "observed", "y", "sites"),
    [
        (two_sites, ("y", "size"), None, ["y", "size"]),
        (with_gaps, "y", None, ["y"]),
        (with_gaps, "y", PROBLEM.y, ["y_observed", "y_unobserved"]),
    ],
)
def test_every_site_of_the_likelihood_takes_its_temperature(model, observed, y, sites):
    model = bnnz.InferredTemperature(model, tempering="apart", observed=observed)
    levels = {"likelihood_temperature": 9.0, "prior_temperature": 4.0}
    given = numpyro.handlers.substitute(numpyro.handlers.seed(model, 0), levels)
    trace = numpyro.handlers.trace(given).get_trace(PROBLEM.x, y)
    for name, variance in {"w": 4, **dict.fromkeys(sites, 9)}.items():
        assert np.allclose(trace[name]["fn"].variance, variance)


def test_a_second_site_predicts_with_the_inferred_noise_once_it_is_loaded(tmp_path):
    model = bnnz.InferredTemperature(two_sites, tempering="likelihood", observed=("y", "size"))
    y = np.random.default_rng(0).normal(PROBLEM.x[:, 0], 3)
    fit(model, PROBLEM.x, y, backend="smc").save(tmp_path / "two.bnnz")
    loaded = bnnz.load(tmp_path / "two.bnnz", model=model)
    noise = loaded.draws["likelihood_temperature"].mean() ** 0.5
    assert noise > 2
    assert loaded.predict(PROBLEM.x, site="size").std.mean() == pytest.approx(noise, rel=0.05)
