"""Censored likelihoods: their far tails, their evidence, and their predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bnnz
from bnnz._model import censoring
from tests.problems import assert_evidence, failed, fit
from tests.stored import censored, censored_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GRID = np.linspace(-3, 4, 7001)
FAMILIES = [
    (dist.Normal(1.0, 2.0), stats.norm(1, 2), 1e-30),
    (dist.Logistic(1.0, 2.0), stats.logistic(1, 2), 1e-30),
    (dist.Laplace(1.0, 2.0), stats.laplace(1, 2), 1e-30),
    (dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2), 1e-12),
    (dist.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2), 1e-30),
    (dist.StudentT(5.0, 1.0, 2.0), stats.t(5, 1, 2), 1e-12),
    (dist.Exponential(2.0), stats.expon(scale=0.5), 1e-30),
    (dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2), 1e-30),
    (dist.Gompertz(0.5, 2.0), stats.gompertz(0.5, scale=0.5), 1e-30),
    (dist.HalfNormal(2.0), stats.halfnorm(scale=2), 1e-12),
    (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5), 1e-20),
    (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e), 1e-30),
    (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2), 1e-20),
]


@pytest.mark.parametrize(("base", "exact", "least"), FAMILIES, ids=lambda f: type(f).__name__)
def test_both_tails_are_right_far_out(base, exact, least):
    chances = np.array([least, 1e-9, 1e-3, 0.4, 0.9])
    flags = jnp.ones(len(chances), bool)
    for kind, values in [
        (dist.LeftCensoredDistribution, exact.ppf(chances)),
        (dist.RightCensoredDistribution, exact.isf(chances)),
    ]:
        found = jax.jit(censoring.log_prob)(kind(base, flags), jnp.asarray(values))
        np.testing.assert_allclose(found, np.log(chances), rtol=1e-3)


def test_intervals_are_right_in_either_tail():
    ends = np.array([[9.0, 10], [-10, -9], [-1, 2], [0.5, 0.5], [-np.inf, -9], [9, np.inf]])
    left, right = np.isinf(ends).T
    far = np.log(stats.norm.sf(9) - stats.norm.sf(10))
    middle = np.log(stats.norm.cdf(2) - stats.norm.cdf(-1))
    expected = [far, far, middle, stats.norm.logpdf(0.5), *[stats.norm.logsf(9)] * 2]

    def densities(mean):
        fn = dist.IntervalCensoredDistribution(dist.Normal(mean), left, right)
        return censoring.log_prob(fn, jnp.asarray(ends))

    np.testing.assert_allclose(jax.jit(densities)(0.0), expected, rtol=1e-4)
    assert np.isfinite(jax.jit(jax.jacrev(densities))(0.0)).all()


def posterior_on_grid():
    _, y = censored_rows()
    logs = stats.norm.logpdf(y[:37], GRID[:, None]).sum(axis=1) + 3 * stats.norm.logsf(10, GRID)
    logs += stats.norm.logpdf(GRID, 0, 3)
    return special.logsumexp(logs) + np.log(GRID[1] - GRID[0]), special.softmax(logs)


@pytest.mark.parametrize("x64", [False, True])
def test_rows_censored_far_out_give_the_exact_evidence_and_predictions(x64):
    (x, y), (log_evidence, weights) = censored_rows(), posterior_on_grid()
    with jax.enable_x64(x64):
        result = fit(censored, x, y, backend="smc")
        prediction, scores = result.predict(x), result.score(x, y)
        mean, log_probs, ends = prediction.mean, prediction.log_prob(y), prediction.interval(0.9)
    assert_evidence(result, log_evidence, most=0.1)
    centre = weights @ GRID
    error = np.sqrt(weights @ (GRID - centre) ** 2 / 200)
    np.testing.assert_allclose(mean, centre, atol=4 * error)
    np.testing.assert_allclose(weights @ stats.norm.cdf(ends[1][-1], GRID), 0.95, atol=0.01)
    exact = np.log(weights @ stats.norm.pdf(y[:37], GRID[:, None]))
    np.testing.assert_allclose(log_probs[:37], exact, atol=4 * 3 * error)
    assert log_probs[-1] == pytest.approx(np.log(weights @ stats.norm.sf(10, GRID)), abs=0.5)
    assert scores["mse"] == pytest.approx(np.mean((y[:37] - mean[:37]) ** 2), rel=1e-4)
    inside = (ends[0][:37] < y[:37]) & (y[:37] < ends[1][:37])
    assert scores["coverage_90"] == pytest.approx(inside.sum() / 40, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "exact"),
    [
        (lambda a, x: dist.LogNormal(a, 0.5), stats.lognorm(0.5)),
        (lambda a, x: dist.Weibull(jnp.exp(a * x), 1.5), stats.weibull_min(1.5)),
        (lambda a, x: dist.StudentT(6.0, a), stats.t(6)),
        (lambda a, x: dist.Gamma(3.0, jnp.exp(a)).expand([len(x)]), stats.gamma(3)),
        (
            lambda a, x: dist.TransformedDistribution(
                dist.Logistic(a, 0.2), dist.transforms.ExpTransform()
            ),
            stats.fisk(5),
        ),
    ],
)
@pytest.mark.parametrize("has_two_ends", [False, True])
def test_predictions_are_of_the_true_value(family, exact, has_two_ends):
    def model(x, y=None):
        base, flags = family(numpyro.sample("a", dist.Normal(0, 1e-3)), x), x == 1
        if has_two_ends:
            fn = dist.IntervalCensoredDistribution(base, x == 2, flags)
        else:
            fn = dist.RightCensoredDistribution(base, flags)
        numpyro.sample("y", fn, obs=y)

    x, y = np.array([0.0, 1.0, 0.0]), np.array([1.0, 2.0, 0.5])
    y = np.c_[y, y + np.array([0, 0, 1])] if has_two_ends else y
    result = fit(model, x, y, backend=bnnz.MAP(learning_rate=1e-4))
    prediction = result.predict(x)
    np.testing.assert_allclose(prediction.mean, exact.mean(), atol=1e-2)
    np.testing.assert_allclose(prediction.interval(0.8)[1], exact.ppf(0.9), atol=1e-2)
    draws = prediction.sample(2000).reshape(2000, 3, -1)[..., 0]
    np.testing.assert_allclose(draws.mean(axis=0), exact.mean(), atol=4 * exact.std() / 2000**0.5)
    assert abs(np.corrcoef(draws.T)[0, 1]) < 4 / 2000**0.5
    last = np.log(exact.cdf(1.5) - exact.cdf(0.5)) if has_two_ends else exact.logpdf(0.5)
    expected = np.mean([exact.logpdf(1), exact.logsf(2), last])
    assert result.score(x, y)["log_density"] == pytest.approx(expected, abs=1e-2)


def test_flags_that_are_computed_from_y_hold_for_new_rows():
    def tobit(x, y=None):
        noise = dist.Normal(x * numpyro.sample("a", dist.Normal()))
        flags = jnp.zeros(len(x), bool) if y is None else y <= 0
        numpyro.sample("y", dist.LeftCensoredDistribution(noise, flags), obs=y)

    x = np.linspace(-2, 2, 9)
    result = fit(tobit, x, np.maximum(x, 0), backend="map")
    (a,) = result.draws["a"]
    expected = [stats.norm.logcdf(0, -a), stats.norm.logpdf(1.5, a)]
    np.testing.assert_allclose(result.predict([-1.0, 1.0]).log_prob([0, 1.5]), expected, rtol=1e-4)


def test_a_value_outside_the_support_has_a_whole_tail_or_none():
    def densities(start):
        shift = dist.transforms.AffineTransform(start, 1.0)
        base = dist.TransformedDistribution(dist.Weibull(1.0, 1.5), shift)
        kinds = dist.RightCensoredDistribution, dist.LeftCensoredDistribution
        return [censoring.log_prob(kind(base, True), 1.0) for kind in kinds]

    assert jax.jit(densities)(2.0) == [0, -np.inf]


def test_standardising_may_not_change_the_flags():
    with pytest.raises(ValueError, match="censoring indicators are computed from x"):
        fit(censored, *censored_rows(), standardize=True)


def test_the_coverage_of_censored_counts():
    def model(x, y=None):
        counts = dist.Poisson(3 + x * numpyro.sample("a", dist.Normal(0, 1e-4)))
        numpyro.sample("y", dist.RightCensoredDistribution(counts, x == 1), obs=y)

    found = fit(model, [1.0], [5], backend=bnnz.MAP(learning_rate=1e-5)).score([1.0], [5])
    exact = stats.poisson(3)  # whose 90% interval is from 1 to 6
    assert found["coverage_90"] == pytest.approx(exact.pmf(6) / exact.sf(5), abs=1e-3)


def test_a_tail_with_no_formula_fails_a_check_where_the_clip_binds():
    class Own(dist.Normal):
        pass

    def model(x, y=None):
        noise = Own(numpyro.sample("mu", dist.Normal(0, 3)))
        numpyro.sample("y", dist.RightCensoredDistribution(noise, x == 1), obs=y)

    x, y = censored_rows()
    with pytest.warns(bnnz.SamplingWarning, match="3 censored values of site 'y'"):
        assert "censoring" in failed(fit(model, x, y, backend="map"))
    assert "censoring" not in failed(fit(model, x, np.minimum(y, 2), backend="map"))


@pytest.mark.parametrize(
    ("noise", "exact", "tolerance"),
    [
        (
            lambda m: dist.TransformedDistribution(dist.Normal(m), dist.transforms.ExpTransform()),
            stats.lognorm(1),
            1e-3,
        ),
        (lambda m: dist.FoldedDistribution(dist.Normal(m)), stats.halfnorm(), 0.01),
        (lambda m: dist.TruncatedDistribution(dist.Laplace(m), low=0.0), stats.expon(), 1e-3),
    ],
    ids=["by quadrature", "from samples", "with infinite nodes"],
)
def test_moments_with_no_formula_are_estimated(noise, exact, tolerance):
    def model(x, y=None):
        numpyro.sample("y", noise(x * numpyro.sample("a", dist.Normal())), obs=y)

    prediction = fit(model, [1.0], [1.0], backend="map").predict([0.0])
    assert prediction.mean == pytest.approx(exact.mean(), rel=tolerance)
    assert prediction.std == pytest.approx(exact.std(), rel=tolerance)
    assert prediction.epistemic_std < 0.05
