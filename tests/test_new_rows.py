"""Predictions answer the question that was asked, or say that they do not."""

from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bnnz
from bnnz._running.preparation import prepare
from bnnz.sklearn import BNNRegressor
from tests.problems import Conjugate, fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y, CODES = np.linspace(1, 2, 8), np.linspace(2, 4, 8), np.arange(8) % 4
QUICK = bnnz.MAP(num_steps=3000)


def around(mean):
    """A model with unit noise around `mean(a, x, y)`, for four latents a."""

    def model(x, y=None):
        a = numpyro.sample("a", dist.Normal().expand([4]))
        numpyro.sample("y", dist.Normal(mean(a, x, y)), obs=y)

    return model


GROUPS = around(lambda a, x, y: a[x])


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, x, y: a[x],
        lambda a, x, y: a[CODES + 1],
        lambda a, x, y: a[jnp.array([0, 1, 2, 3])[x]],
        lambda a, x, y: jax.lax.map(lambda code: a[code], x),
        lambda a, x, y: jax.vmap(jax.jit(lambda code: jnp.outer(a, a)[0, code]))(x),
        lambda a, x, y: jnp.take(a, x),
        lambda a, x, y: jax.nn.softmax(jnp.outer(a, a)[x])[:, 0],
        lambda a, x, y: jax.nn.relu(a[x] - 10),
    ],
    ids=["plain", "captured", "nested", "in a loop", "second axis", "take", "softmax", "dead unit"],
)
def test_codes_that_count_from_one_are_refused(mean):
    with pytest.raises(ValueError, match="past its end in row 3"):
        prepare(around(mean), CODES + 1, Y, None)


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, x, y: a[x - 1] + a[-1] + a[x % 4],
        lambda a, x, y: jnp.where(x < 4, a[x], 0.0),
        lambda a, x, y: a[x] * (x < 4),
        lambda a, x, y: a.at[x].get(mode="clip"),
        lambda a, x, y: jnp.interp(x * 1.0, np.arange(4.0), a),
    ],
    ids=["within", "guarded", "zeroed", "clipped", "interpolated"],
)
def test_harmless_indices_pass(mean):
    assert prepare(around(mean), CODES + 1, Y, None)[0].dimension == 4


def test_new_codes():
    result = fit(GROUPS, CODES, Y, backend=QUICK)
    np.testing.assert_allclose(result.predict([3, 0]).mean, result.draws["a"][0, [3, 0]])
    with pytest.raises(ValueError, match="past its end in row 1"):
        result.predict([0, 4])
    with pytest.warns(UserWarning, match="negative number from the data in row 1"):
        result.predict([0, -1])
    with pytest.warns(UserWarning, match="negative number from the data in row 0"):
        prepare(GROUPS, CODES - 1, Y, None)


@pytest.mark.parametrize(
    "extra",
    [
        lambda: numpyro.sample("new", dist.Normal(0, 10)),
        lambda: 10 * jax.random.normal(numpyro.prng_key()),
    ],
    ids=["a latent", "a key"],
)
def test_what_only_prediction_draws_is_drawn(extra):
    model = around(lambda a, x, y: a[0] * x + (extra() if y is None else 0))
    prediction = fit(model, X, Y, backend=QUICK).predict(X[:2])
    np.testing.assert_allclose(prediction.std, 10.05, rtol=4 / 16000**0.5)


@pytest.mark.parametrize(
    ("noise", "exact"),
    [
        (partial(dist.TruncatedNormal, high=-1.0), stats.truncnorm(-np.inf, -1)),
        (partial(dist.TruncatedNormal, low=-3.0, high=-1.0), stats.truncnorm(-3, -1)),
        (
            lambda m: dist.TransformedDistribution(
                dist.Exponential(jnp.exp(m)), dist.transforms.AffineTransform(0, -1.0)
            ),
            stats.weibull_max(1),
        ),
    ],
    ids=["above", "both", "mirrored"],
)
def test_intervals_keep_to_the_support(noise, exact):
    def model(x, y=None):
        numpyro.sample("y", noise(x * numpyro.sample("a", dist.Normal(0, 1e-3))), obs=y)

    ends = np.ravel(fit(model, [1.0], [-2.0], backend=QUICK).predict([1.0]).interval(0.9))
    np.testing.assert_allclose(exact.cdf(ends), [0.05, 0.95], atol=4 * (0.05 / 4000) ** 0.5)


def test_rows_as_one_event_are_scored_or_refused_before_any_fit(runs):
    problem = Conjugate()

    def independent(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 2.0).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ w, 0.5).to_event(1), obs=y)

    def walk(x, y=None):
        scale = numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("y", dist.GaussianRandomWalk(scale, len(x)), obs=y)

    test = problem.test_x, problem.test_y
    scores = fit(independent, problem.x, problem.y, backend=QUICK).score(*test)
    assert scores == pytest.approx(problem.fit(QUICK).score(*test), rel=1e-4)
    with pytest.raises(ValueError, match="no densities of their own"):
        bnnz.compare({"walk": walk}, problem.x, problem.y, test=test)
    assert not runs


def test_captured_error_bars_belong_to_the_training_rows():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * x, Y / 10), obs=y)

    result = fit(model, X, Y, backend=QUICK)
    np.testing.assert_allclose(result.predict(X).std, Y / 10, rtol=1e-5)
    with pytest.warns(
        UserWarning, match="applies it to these other rows too. Put .* in a column of x"
    ):
        result.predict(X + 1)
    for count in (1, 3):
        with pytest.raises(ValueError, match=f"cannot take {count} rows.* Put .* in a column of x"):
            result.predict(X[:count])


def test_a_latent_in_a_plate_of_fixed_size_belongs_to_the_training_rows():
    def model(x, y=None):
        with numpyro.plate("rows", 8):
            numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal()) + x), obs=y)

    with pytest.warns(UserWarning, match="a latent with one entry for each training row"):
        fit(model, X, Y, backend=QUICK).predict(X + 1)


def test_trials_from_a_column_of_floats():
    def model(x, y=None):
        numpyro.sample("y", dist.Binomial(x, logits=numpyro.sample("a", dist.Normal())), obs=y)

    prediction = fit(model, [10.0, 20.0], [5, 10], backend=QUICK).predict([20.0])
    assert np.ravel(prediction.interval(0.8)).tolist() == list(stats.binom.interval(0.8, 20, 0.5))


def test_a_model_that_centres_its_own_inputs_is_warned_of():
    result = fit(around(lambda a, x, y: a[0] + a[1] * (x - x.mean())), X, Y, backend=QUICK)
    result.predict(X)
    with pytest.warns(UserWarning, match="depends on the other rows"):
        result.predict(X[:2])


def test_a_model_sees_the_column_that_it_asserts():
    def mean(a, x, y):
        assert y is None or y.shape == (len(x), 1)
        return a[0] * x

    assert fit(around(mean), X[:, None], Y[:, None], backend=QUICK).predict([[1.0]]).mean.shape == (
        1,
        1,
    )


def test_indexes_that_disagree_are_warned_of_at_every_entry():
    x, y = pd.DataFrame({"a": np.arange(9.0)}), pd.Series(np.arange(9.0) % 3)
    network, regressor = bnnz.MLP(()), BNNRegressor((), backend=QUICK).fit(x, y)
    result, pair = regressor.result_, (x.drop(3), y.drop(6))
    for entry in (
        partial(fit, network, backend=QUICK),
        partial(bnnz.prior_predictive, network),
        partial(bnnz.plot.calibration, result, ax=matplotlib.figure.Figure().subplots()),
        lambda x, y: result.predict(x).log_prob(y),
        bnnz.Ensemble([result], weights="equal").score,
        result.score,
        regressor.score,
        BNNRegressor((), backend=QUICK).fit,
    ):
        with pytest.warns(UserWarning, match="in row 3 they hold 4 and 3") as caught:
            entry(*pair)
        assert len(caught) == 1
    with pytest.warns(UserWarning, match="same index in different orders"):
        result.predict(x).log_prob(y[::-1])
    result.score(pair[0].reset_index(drop=True), pair[1])


def test_a_noise_that_its_prior_sets_is_warned_of_and_can_be_freed(runs, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = x + 0.01 * rng.normal(size=100)
    with pytest.warns(UserWarning, match=r"prior, not the data.*Regression\(noise_rate=1e-06\)"):
        assert fit(bnnz.MLP(()), x, y, backend=QUICK).predict(x).std.min() > 0.1
    job = {"model": bnnz.MLP(()), "x": x, "y": y, "backend": QUICK}
    for _ in ("fitted", "read from the directory"):
        with pytest.warns(UserWarning, match="Job 0: The noise's prior.*same holds for 1"):
            bnnz.fit_many({0: job, 1: job | {"seed": 1}}, directory=tmp_path)
    freed = bnnz.MLP((), likelihood=bnnz.Regression(noise_rate=1e-6))
    std = fit(freed, x, y, backend="smc").predict(x).std
    np.testing.assert_allclose(std, 0.01, rtol=4 / 200**0.5)
    with pytest.raises(ValueError, match="has no prior"):
        bnnz.Regression(noise_scale=1, noise_rate=0.1)
