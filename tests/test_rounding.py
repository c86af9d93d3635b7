"""Large counts, vague priors and extreme data: all that float32 could get wrong in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bnnz
from bnnz._compile import cache
from bnnz._model import observed, special_cdfs
from bnnz._model.component import Component
from bnnz._running.preparation import prepare
from tests.problems import assert_evidence, failed, fit

each_backend = pytest.mark.parametrize("backend", ["nested", "smc"])
ROWS = np.zeros(50)


def binomial(x, y=None):
    numpyro.sample("y", dist.Binomial(10**6, numpyro.sample("p", dist.Uniform())), obs=y)


def poisson(x, y=None):
    """x holds the prior's mean."""
    numpyro.sample("y", dist.Poisson(x * numpyro.sample("rate", dist.Exponential())), obs=y)


def test_a_million_trials():
    y, n = np.random.default_rng(0).binomial([10**6] * 50, 0.03), 10**6
    exact = special.betaln(y.sum() + 1, 50 * n - y.sum() + 1)
    exact -= np.sum(np.log(n + 1) + special.betaln(y + 1, n - y + 1))
    assert exact == pytest.approx(-341.30, abs=0.005)
    assert_evidence(fit(binomial, ROWS, y, backend="smc"), exact)


@pytest.mark.parametrize("mean", [1e3, 1e6])
@each_backend
def test_one_poisson_rate(backend, mean):
    y = np.random.default_rng(0).poisson(mean, 50)
    exact = special.gammaln(y.sum() + 1) - (y.sum() + 1) * np.log(50 + 1 / mean) - np.log(mean)
    exact -= special.gammaln(y + 1).sum()
    results = [fit(poisson, ROWS + mean, y, backend=backend, seed=seed) for seed in range(4)]
    misses, errors = np.transpose([(r.log_evidence - exact, r.log_evidence_error) for r in results])
    assert errors.max() < 0.5
    assert np.sum((misses / errors) ** 2) < stats.chi2.isf(0.003, 4)
    predicted = stats.nbinom.logpmf(y, y.sum() + 1, 1 - 1 / (51 + 1 / mean))
    np.testing.assert_allclose(results[0].predict(ROWS + mean).log_prob(y), predicted, atol=0.05)
    ends = np.ravel(results[0].predict([mean]).interval(0.9))
    expected = stats.nbinom.interval(0.9, y.sum() + 1, 1 - 1 / (51 + 1 / mean))
    np.testing.assert_allclose(ends, expected, atol=1 + 0.02 * mean**0.5)


FAMILIES = {
    "poisson": (lambda n, p: dist.Poisson(n * p), lambda n, p: stats.poisson(n * p)),
    "binomial": (dist.Binomial, stats.binom),
    "logits": (lambda n, p: dist.Binomial(n, logits=jnp.log(p / (1 - p))), stats.binom),
    "gamma": (
        lambda n, p: dist.GammaPoisson(n / 2, p / (1 - p)),
        lambda n, p: stats.nbinom(n / 2, p),
    ),
    "negative": (lambda n, p: dist.NegativeBinomialLogits(n, jnp.log(1 / p - 1)), stats.nbinom),
    "mean": (lambda n, p: dist.NegativeBinomial2(n, p), lambda n, p: stats.nbinom(p, p / (n + p))),
    "beta": (lambda n, p: dist.BetaBinomial(p, 3.0, n), lambda n, p: stats.betabinom(n, p, 3)),
    "multinomial": (
        lambda n, p: dist.Multinomial(n, jnp.array([p, 1 - p]), total_count_max=10**6),
        stats.binom,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_keep_their_digits(family):
    ours, exact = FAMILIES[family]

    @jax.jit
    def log_prob(n, p, k):
        value = jnp.array([k, n - k]) if family == "multinomial" else k
        return jax.value_and_grad(lambda p: observed.log_prob(ours(n, p), value))(p)

    @given(st.sampled_from([1, 7, 40, 10**4, 10**6]), st.integers(1, 31), st.integers(0, 2**32 - 1))
    def check(n, thirty_seconds, seed):
        p = thirty_seconds / 32
        for k in (0, exact(n, p).rvs(random_state=seed)):
            value, slope = log_prob(n, p, k)
            assert value == pytest.approx(exact(n, p).logpmf(k), rel=1e-5, abs=2e-3)
            assert np.isfinite(slope)
        assert log_prob(n, p, -1)[0] == -np.inf

    check()


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (lambda: dist.Poisson(1e6), stats.poisson(1e6)),
        (lambda: dist.NegativeBinomial2(1e6, 50.0), stats.nbinom(50, 50 / (50 + 1e6))),
        (lambda: dist.NegativeBinomialLogits(3.0, 0.0), stats.nbinom(3, 0.5)),
        (lambda: dist.Binomial(10**6, 0.25), stats.binom(10**6, 0.25)),
        (lambda: dist.Binomial(3, logits=0.0), stats.binom(3, 0.5)),
        (lambda: dist.Gamma(1e6, 2.0), stats.gamma(1e6, scale=0.5)),
        (lambda: dist.Beta(1e6, 3e6), stats.beta(1e6, 3e6)),
    ],
)
def test_distribution_functions_hold_at_large_arguments(ours, exact):
    y = np.float32([-1, *exact.ppf([0.05, 0.5, 0.95]), 1e7])
    found = special_cdfs.finished(jax.jit(lambda y: Component(ours(), (5,), None).cdf(y))(y))
    np.testing.assert_allclose(found, exact.cdf(y.astype(float)), atol=1e-5)


def gamma_noise(x, y=None):
    numpyro.sample("y", dist.Gamma(x, x / numpyro.sample("mean", dist.LogNormal())), obs=y)


@pytest.mark.parametrize("backend", ["smc", bnnz.HMC(num_warmup=200, num_draws=200)], ids=str)
@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_rounding_inside_any_other_density_is_flagged(backend):
    for shape in (10.0, 1e6):
        y = np.random.default_rng(0).gamma(shape, 1 / shape, 50)
        result = fit(gamma_noise, ROWS + shape, y, backend=backend)
        assert ("precision" in failed(result)) == (shape > 10)
    assert "jax_enable_x64" in result.diagnose().failures


def vague(x, y=None):
    """x holds the prior's shape and rate."""
    precision = numpyro.sample("precision", dist.Gamma(x[0], x[0]))
    numpyro.sample("y", dist.Normal(0, precision**-0.5), obs=y)


def vague_variance(x, y=None):
    variance = numpyro.sample("variance", dist.InverseGamma(x[0], x[0]))
    numpyro.sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=y)


@pytest.mark.parametrize(
    ("model", "a"), [(vague, 0.1), (vague, 0.01), (vague, 0.001), (vague_variance, 0.001)]
)
@each_backend
def test_a_vague_prior_on_the_noise(backend, model, a):
    y = np.random.default_rng(0).normal(0, 2, 20)
    exact = stats.multivariate_t(np.zeros(20), df=2 * a).logpdf(y)
    assert_evidence(fit(model, np.full(20, a), y, backend=backend), exact)


def probability(x, y=None):
    """x holds the trials, and the prior's two shapes."""
    p = numpyro.sample("p", dist.Beta(x[0, 1], x[0, 2]))
    numpyro.sample("y", dist.Binomial(x[:, 0], p), obs=y)


@pytest.mark.parametrize(
    ("k", "settings"),
    [(3, (10, 0.01, 0.01)), (10, (10, 0.01, 0.01)), (1, (10**5, 0.01, 0.01)), (5, (20, 5e5, 15e5))],
)
def test_a_vague_or_tight_prior_on_a_probability(k, settings):
    exact = stats.betabinom.logpmf(k, *settings)
    assert_evidence(fit(probability, [settings], [k], backend="smc"), exact)


def test_a_probability_too_near_to_one_for_float32_is_flagged():
    with pytest.warns(bnnz.SamplingWarning, match="jax_enable_x64"):
        fit(probability, [(10**5, 0.01, 0.01)], [10**5 - 1], backend="smc")


@pytest.mark.parametrize(
    "family",
    [
        lambda t: dist.NegativeBinomial2(5.0, jnp.exp(t - 50)),
        lambda t: dist.BetaBinomial(2.0, jnp.exp(t - 60), 10),
        lambda t: dist.Binomial(20, jnp.array([0.5, 0]) * jax.nn.sigmoid(t)).mask(
            np.array([True, False])
        ),
        lambda t: dist.Poisson(jnp.array([1, 0]) * jnp.exp(t)).mask(np.array([True, False])),
    ],
    ids=["dispersion", "concentration", "masked binomial", "masked poisson"],
)
def test_counts_have_gradients_at_the_edges(family):
    slope = jax.jit(jax.grad(lambda t: observed.log_prob(family(t), np.array([0, 3])).sum()))
    assert np.isfinite(slope(0.0))


def test_fixed_random_features_are_not_taken_for_rounding():
    def model(x, y=None):
        features = jnp.cos(x * jax.random.normal(jax.random.key(0)))
        numpyro.sample("y", dist.Normal(features * numpyro.sample("w", dist.Normal()), 0.3), obs=y)

    assert fit(model, np.arange(9.0), np.ones(9), backend="smc").diagnose().ok


@pytest.mark.parametrize("size", [1e200, 1e-200])
@pytest.mark.filterwarnings("error")
def test_a_column_of_any_size_is_whitened(size):
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    plain, extreme = (prepare(bnnz.MLP(()), s * x, s * y, None) for s in (1, size))
    np.testing.assert_allclose(extreme[0].x, plain[0].x, rtol=1e-6)
    np.testing.assert_allclose(extreme[0].y, plain[0].y, rtol=1e-6)
    assert extreme[1].y.log_jacobians() == pytest.approx(plain[1].y.log_jacobians() - np.log(size))


@pytest.mark.filterwarnings("error")
def test_a_wild_value_is_named_and_a_long_tail_is_not():
    x, y = np.random.default_rng(0).normal(size=(2, 500))
    wild = np.where(np.arange(500) == 17, 1e9, y)
    for data, name in (((x, wild), "y"), ((wild, y), "x")):
        with pytest.warns(UserWarning, match=f"column 0 of {name}, row 17 lies"):
            prepare(bnnz.MLP(()), *data, None)
    prepare(bnnz.MLP(()), np.c_[np.exp(2 * x), np.arange(500) == 3], np.exp(2 * y), None)


@pytest.mark.parametrize("wide", [0, 10_000])
@pytest.mark.parametrize("decorator", [cache.jit, cache.jit_loop, cache.jit_small, cache.jit_once])
def test_no_compiled_path_meets_jax_issue_39103(decorator, wide, monkeypatch):
    """With its own options, jaxlib 0.10.2 gets the rows beyond 32,768 wrong."""
    monkeypatch.setattr(cache, "_WIDE", wide)
    x = np.zeros((32_769, 3), np.float32)
    x[:, 0] = np.arange(len(x))

    def squares(target, x):
        return jax.vmap(lambda row: jnp.sum((np.eye(3, dtype=np.float32) @ row) ** 2))(x)

    target = prepare(poisson, [1.0], [1], None)[0]
    np.testing.assert_allclose(decorator()(squares)(target, x), x[:, 0] ** 2, rtol=1e-6)
