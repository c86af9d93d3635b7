"""Mixture-density noise: its distribution, its point mass, and its units."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import bnnz
from bnnz._networks.normal_mixture import LogScale, NormalMixture
from tests.problems import assert_evidence, fit

LOG_SCALE = LogScale(np.array(True), np.array(-2.0), np.array(1.0), np.array(0.5))
SHORT = bnnz.MCLMC(num_chains=2, num_draws=50, thinning=20)


def mixture(seed, log_scale, has_mass):
    logits, locs, stretches = np.random.default_rng(seed).normal(size=(3, 3, 1))
    zero_logit = jnp.array([-0.5]) if has_mass else None
    return NormalMixture(logits, 1.5 * locs, np.exp(stretches / 2), zero_logit, has_mass, log_scale)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("log_scale", [None, LOG_SCALE], ids=["raw", "log"])
@pytest.mark.parametrize("has_mass", [False, True])
def test_the_density_moments_cdf_and_draws_are_of_one_distribution(seed, log_scale, has_mass):
    fn, grid = mixture(seed, log_scale, has_mass), np.sinh(np.linspace(-8, 8, 20_000)) / 20
    density = np.exp(np.asarray(fn.log_prob(grid[:, None]), float))[:, 0]
    mass = special.expit(-0.5) * has_mass
    total, mean, square = (integrate.trapezoid(density * grid**k, grid) for k in range(3))
    assert total + mass == pytest.approx(1, abs=1e-4)
    assert fn.mean[0] == pytest.approx(mean, abs=1e-3)
    assert fn.variance[0] == pytest.approx(square - mean**2, rel=2e-3)
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0) + mass * (grid >= 0)
    np.testing.assert_allclose(fn.cdf(grid[:, None])[:, 0], cdf, atol=1e-4)
    draws = np.sort(fn.sample(jax.random.key(seed), (40_000,))[:, 0])
    # By Kolmogorov's distribution, a larger gap has a probability of 0.001.
    assert np.abs(np.searchsorted(draws, grid, "right") / len(draws) - cdf).max() < 1.95 / 200
    assert not has_mass or np.exp(fn.log_prob(jnp.zeros(1))) == pytest.approx(mass)


@pytest.mark.parametrize("scale", [1e-4, 1e-2, 0.2, 4.0])
@pytest.mark.parametrize("loc", [-50.0, 0.0, 50.0])
def test_moments_on_the_log_scale_are_right_for_any_component(loc, scale):
    scores = stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000)
    with jax.enable_x64(True):
        values = np.asarray(LOG_SCALE.inverse(loc + scale * scores))
    mean, variance = LOG_SCALE.moments(jnp.array(loc), jnp.array(scale))
    assert mean == pytest.approx(values.mean(), rel=1e-3)
    assert variance == pytest.approx(values.var(), rel=0.02)


def capped(num_rows, seed):
    """Exactly 1000 in 40% of the rows, and otherwise log-normally above it."""
    rng = np.random.default_rng(seed)
    excess = (rng.random(num_rows) > 0.4) * 50 * rng.lognormal(0, 0.5, num_rows)
    return rng.normal(size=(num_rows, 1)), 1000 + excess


@pytest.fixture(scope="module")
def hurdle():
    likelihood = bnnz.MixtureDensity(components=1, log=True, point_mass=1000)
    return fit(bnnz.MLP((), likelihood=likelihood), *capped(400, 0), backend=SHORT)


def test_a_point_mass_has_a_probability_and_the_rest_a_density(hurdle, tmp_path):
    x, y = capped(2000, 1)
    rest = np.log(0.6) + stats.lognorm(0.5, 1000, 50).logpdf(y)
    truth = np.where(y == 1000, np.log(0.4), rest)
    hurdle.save(tmp_path / "fit")
    mixed = bnnz.Ensemble([hurdle, bnnz.load(tmp_path / "fit")], weights="equal")
    for posterior in (hurdle, mixed):
        # Six parameters on 400 rows cost about 0.008 nats a row.
        assert posterior.score(x, y)["log_density"] == pytest.approx(truth.mean(), abs=0.03)


def test_an_interval_ends_at_the_point_mass_and_covers_it(hurdle):
    x, y = capped(2000, 1)
    lower, upper = hurdle.predict(x).interval(0.9)
    assert (lower == 1000).all()
    assert hurdle.score(x, y)["coverage_90"] == pytest.approx(np.mean(y <= upper), abs=1e-3)
    assert np.mean(y <= upper) == pytest.approx(0.95, abs=3 * (0.05 * 0.95 / 400) ** 0.5)


def test_the_evidence_has_a_jacobian_for_the_continuous_rows_alone():
    x, y = capped(40, 0)
    network = bnnz.MLP((), likelihood=bnnz.MixtureDensity(components=1, point_mass=0))
    first, second = (fit(network, x, unit * (y - 1000), backend="smc") for unit in (1, 8))
    expected = first.log_evidence - np.sum(y != 1000) * np.log(8)
    assert_evidence(second, expected, first.log_evidence_error)
    pointwise = second.to_arviz(predictive=False).log_likelihood["y"].values[0].sum(axis=1)
    assert pointwise.mean() == pytest.approx(
        second.weighted.weights @ second.weighted.log_likelihood, abs=0.5
    )
    with pytest.raises(ValueError, match="point mass"):
        bnnz.compare({"hurdle": network, "plain": bnnz.MLP(())}, x, y - 1000)


def test_each_column_has_its_own_scale_and_point_mass():
    x, y = capped(300, 0)
    table = pd.DataFrame({"capped": y, "plain": 5 * x[:, 0] + np.cos(np.arange(300))})
    table.iloc[:20, 1] = np.nan
    likelihood = bnnz.MixtureDensity(components=1, log=(True, False), point_mass=(1000, None))
    prediction = fit(bnnz.MLP((), likelihood=likelihood), x, table, backend="smc").predict(x)
    np.testing.assert_allclose(prediction.mean[:, 1], 5 * x[:, 0], atol=0.5)
    assert np.mean(prediction.sample(100)[..., 0] == 1000) == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log": True}, "needs values of 0 or more"),
        ({"log": (True, False)}, "log has 2 entries, but y has 1 columns"),
        ({"point_mass": True}, "must be a number"),
        ({"components": 0}, "components"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(bnnz.MLP((), likelihood=bnnz.MixtureDensity(**settings)), [1, 2, 3], [1, -1, 2])


def test_a_far_upper_end_leaves_the_variance_right_in_float32():
    def variance():
        scale = LogScale(np.array(True), np.array(-6.0), np.array(12.0), np.array(1.0))
        return float(scale.moments(jnp.array(-4.0), jnp.array(2.95))[1])

    with jax.enable_x64(True):
        exact = variance()
    assert variance() == pytest.approx(exact, rel=1e-3)
