"""Entropy, mutual information and partial dependence, on models where they are known."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import special, stats

import bnnz
from tests import quick
from tests.problems import Conjugate, fit, independent_draws

PROBLEM = Conjugate()
FAR = 5 * PROBLEM.test_x
TINY = bnnz.MCLMC(num_chains=2, num_draws=20, thinning=10, num_optimizer_steps=100)
quietly = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning", "ignore:The noise's prior")


@pytest.fixture(scope="module")
def linear():
    return PROBLEM.fit("smc")


def test_a_linear_model_has_normal_entropies(linear):
    prediction, noise = linear.predict(FAR), PROBLEM.noise_sd**2
    variance = noise + (5 * PROBLEM.predictive()[1]) ** 2
    error = (2 * independent_draws(linear)) ** -0.5  # that of the log of an sd
    assert error < 0.03
    exact = stats.norm(0, variance**0.5).entropy()
    np.testing.assert_allclose(prediction.entropy, exact, atol=4 * error)
    np.testing.assert_allclose(
        prediction.mutual_information, np.log(variance / noise) / 2, atol=4 * error
    )
    assert prediction.mutual_information.max() > 0.5


@quietly
def test_entropy_is_in_the_users_units_and_an_ensembles_disagreement_is_information():
    x, y = PROBLEM.x, PROBLEM.y
    plain, scaled = (fit(bnnz.MLP(()), x, unit * y, backend=TINY).predict(x) for unit in (1, 1024))
    np.testing.assert_allclose(scaled.entropy, plain.entropy + np.log(1024), atol=1e-3)
    np.testing.assert_allclose(scaled.mutual_information, plain.mutual_information, atol=1e-3)

    def at(centre):
        def model(x, y=None):
            mean = numpyro.sample("mean", dist.Normal(centre, 1e-3))
            numpyro.sample("y", dist.Normal(mean, 1.0).expand([len(x)]), obs=y)

        return fit(model, x, y, backend="map")

    members = [at(-20.0), at(20.0)]
    for weights in ([0.5, 0.5], [0.45026, 0.54974]):  # the second puts a node between the modes
        apart, choice = (
            bnnz.Ensemble(members, weights=weights).predict(x[:2]),
            stats.entropy(weights),
        )
        np.testing.assert_allclose(apart.mutual_information, choice, atol=0.01)
        np.testing.assert_allclose(apart.entropy, choice + stats.norm.entropy(), atol=0.1)


def test_a_coin_has_the_information_of_its_beta_posterior():
    def coin(x, y=None):
        chance = numpyro.sample("chance", dist.Beta(1.0, 1.0))
        numpyro.sample("y", dist.Bernoulli(chance).expand([len(x)]), obs=y)

    result = fit(coin, np.zeros(4), np.array([1, 1, 1, 0]), backend="smc")
    prediction, counts = result.predict(np.zeros(1)), np.array([2, 4])
    entropy = special.entr(counts / 6).sum()
    expected = special.digamma(7) - counts @ special.digamma(counts + 1) / 6
    error = 0.2 / independent_draws(result) ** 0.5
    assert prediction.entropy == pytest.approx([entropy], abs=4 * error)
    assert prediction.mutual_information == pytest.approx([entropy - expected], abs=2 * error)


def test_counts_have_the_entropy_of_their_negative_binomial():
    def poisson(x, y=None):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.sample("y", dist.Poisson(rate).expand([len(x)]), obs=y)

    prediction = fit(poisson, np.zeros(1), np.array([6]), backend="smc").predict(np.zeros(1))
    entropy = stats.nbinom(8, 2 / 3).entropy()
    noise = stats.poisson.entropy(stats.gamma.ppf(np.arange(0.005, 1, 0.01), 8, scale=0.5)).mean()
    assert prediction.entropy == pytest.approx([entropy], abs=4 * 0.7 / 1000**0.5)
    assert prediction.mutual_information == pytest.approx(
        [entropy - noise], abs=4 * 0.3 / 1000**0.5
    )


def test_the_partial_dependence_of_a_linear_model_is_normal(linear):
    table, (mean, covariance) = linear.partial_dependence(1, grid=[-2, 0, 3]), PROBLEM.posterior()
    rows = np.tile(PROBLEM.x.mean(axis=0), (3, 1))
    rows[:, 1] = table.index
    centre, sd = rows @ mean, np.sqrt(np.sum(rows @ covariance * rows, axis=1))
    scores = (table[["lower", "mean", "upper"]].to_numpy() - centre[:, None]) / sd[:, None]
    np.testing.assert_allclose(scores, [[-1.645, 0, 1.645]] * 3, atol=4 * 2.1 / 400**0.5)


@quietly
def test_partial_dependence_on_a_category_and_for_classes():
    x = pd.DataFrame({"size": PROBLEM.x[:, 0], "$kind$": pd.Categorical(["u", "v", "w"] * 10)})
    network = bnnz.MLP((2,), likelihood=bnnz.Classification())
    result = fit(network, x, np.where(PROBLEM.y > 0, "up", "down"), backend=TINY)
    table = bnnz.Ensemble([result], weights="equal").partial_dependence("$kind$")
    changed = x.assign(**{"$kind$": "v"})
    assert table.loc[("up", "v"), "mean"] == pytest.approx(
        result.predict(changed).mean[:, 1].mean()
    )
    ax = bnnz.plot.partial_dependence(result, "$kind$")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["u", "v", "w"]
    curve = bnnz.plot.partial_dependence(result, "size").lines[1].get_ydata()
    np.testing.assert_allclose(curve, result.partial_dependence("size").loc["up", "mean"])
    pyplot.close("all")
    with pytest.raises(ValueError, match="one of the inputs"):
        result.partial_dependence("colour")
    with pytest.raises(ValueError, match="never seen"):
        result.partial_dependence("$kind$", grid=["z"])


@quietly
def test_a_weekly_cycle_does_not_pass_for_a_slow_one(monkeypatch):
    quick.shrink(monkeypatch.setattr)
    days = pd.date_range("2020-01-01", periods=160)
    y = np.sin(2 * np.pi * np.arange(160) / 7) + np.random.default_rng(0).normal(0, 0.1, 160)
    result = bnnz.sklearn.AutoBNNRegressor().fit(pd.DataFrame({"day": days}), y).result_
    assert np.ptp(result.partial_dependence("day", grid=days[:14])["mean"]) > 1.5
    assert np.ptp(result.partial_dependence("day")["mean"]) < 0.5
