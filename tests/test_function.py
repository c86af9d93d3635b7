"""A posterior as a JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bnnz
from bnnz.sklearn import AutoBNNRegressor
from tests import quick
from tests.problems import Conjugate, fit, independent_draws

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning", "ignore:The noise's prior")
TINY = bnnz.MCLMC(num_chains=2, num_draws=10, thinning=10, num_optimizer_steps=50)
RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(50, 10, 60), "b": RNG.lognormal(0, 1, 60), "constant": 3.0})
Y = 100 + 2 * X["a"] - 5 * X["b"] + RNG.normal(0, 1, 60)
PLAIN = bnnz.MLP((3,))


@pytest.fixture(scope="module")
def result():
    return fit(PLAIN, X, Y, backend=TINY)


@pytest.mark.parametrize(
    ("network", "y"),
    [
        (PLAIN, Y),
        (PLAIN, np.c_[Y, -Y]),
        (bnnz.MLP((3,), robust=True, ramps=3, likelihood=bnnz.MixtureDensity(log=True)), Y),
        (bnnz.MLP((3,), likelihood=bnnz.Classification()), np.where(Y > 190, "high", "low")),
    ],
    ids=["plain", "two outputs", "features", "classes"],
)
def test_it_gives_the_draws_that_predict_averages(network, y):
    result = fit(network, X, y, backend=TINY)
    means, prediction = jax.jit(result.function())(X.to_numpy()), result.predict(X)
    assert means.shape == (20, *prediction.mean.shape)
    np.testing.assert_allclose(means.mean(axis=0), prediction.mean, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(means.std(axis=0), prediction.epistemic_std, rtol=1e-2, atol=1e-4)
    one = result.function(draws=7)(X[X.columns[::-1]])
    np.testing.assert_allclose(one, [result.predict(X, draws=7).mean], rtol=1e-4, atol=1e-5)


def test_its_gradient_is_in_the_users_units():
    result = fit(bnnz.MLP(()), X, Y, backend=TINY)
    slopes = jax.vmap(jax.jacobian(lambda row: result.function()(row[None])[:, 0]))(X.to_numpy())
    exact = result.draws["weight_1"][:, 0, :2] * Y.std(ddof=0) / X.std(ddof=0).to_numpy()[:2]
    np.testing.assert_allclose(slopes[:, :, :2], np.broadcast_to(exact, (60, 20, 2)), rtol=1e-4)
    assert not slopes[:, :, 2].any()


def test_it_serves_as_an_emulator_inside_another_model():
    """A linear emulator of a normal input has a normal posterior."""
    problem = Conjugate(num_weights=1)
    first = problem.fit("smc")
    emulator, slope = first.function(draws=0), first.draws["w"].item(0)

    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal())  # the emulator has a site of this name too
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(emulator(w.reshape(1, 1))[0, 0], 2.0), obs=y)

    second, precision = fit(model, np.zeros(4), np.ones(4), backend="smc"), 1 + slope**2
    error = (precision * independent_draws(second)) ** -0.5
    assert set(second.draws) == {"w"}
    assert second.draws["w"].mean() == pytest.approx(slope / precision, abs=4 * error)
    traced = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(np.zeros(4))
    assert set(traced) == {"w", "rows", "y"}


def test_code_that_takes_it_as_an_argument_is_compiled_once(result, compilations):
    slope = jax.jit(jax.grad(lambda x, function: function(x).sum()))
    other, x = fit(PLAIN, X[:55], Y[:55], backend=TINY).function(), jnp.asarray(X.to_numpy())
    first = slope(x, result.function())
    compilations.clear()
    assert not np.allclose(slope(x, other), first)
    assert not compilations


def test_an_ensembles_draws_follow_its_weights(result):
    other = fit(bnnz.MLP(()), X, Y, backend=TINY, standardize=False)
    ensemble, x = bnnz.Ensemble([result, other], weights=[0.8, 0.2]), X.to_numpy()
    means, own = ensemble.function()(x), result.function()(x)
    assert np.isclose(means[:, None], own).all(axis=2).any(axis=1).mean() == pytest.approx(0.8)
    for draws in (3, slice(4, 15), [9, 0, 9]):
        chosen = ensemble.function(draws=draws)(x)
        np.testing.assert_allclose(chosen, np.asarray(means)[draws].reshape(-1, 60), rtol=1e-5)
        mean = ensemble.predict(X, draws=draws).mean
        np.testing.assert_allclose(mean, chosen.mean(axis=0), rtol=1e-4, atol=1e-3)


def test_an_automatic_estimator_with_missing_values(monkeypatch):
    quick.shrink(monkeypatch.setattr)
    x = X.assign(b=X["b"].mask(np.arange(60) % 5 == 0))
    model = AutoBNNRegressor().fit(x, Y)
    means = model.result_.function()(x.to_numpy())
    np.testing.assert_allclose(means.mean(axis=0), model.predict(x), rtol=1e-4)
    longer = bnnz.extend(model.result_, progress=False)
    assert len(longer.function()(x.to_numpy())) == 2 * len(means)


def test_refusals(result):
    with pytest.raises(ValueError, match="Keep the row axis"):
        result.function()(np.ones(3))
    coded = fit(PLAIN, X.assign(b=pd.Categorical(["u", "v"] * 30)), Y, backend=TINY)
    with pytest.raises(ValueError, match="column 'b' holds"):
        coded.function()

    def overdispersed(x, y=None):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal())), obs=y)

    with pytest.raises(ValueError, match="no fixed function"):
        fit(overdispersed, np.ones(5), np.ones(5), backend=bnnz.MAP(num_steps=5)).function()
