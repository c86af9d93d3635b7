"""Dicts, no x, several observed sites, missing targets, and latents for each row or group."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bnnz
from bnnz._running.preparation import prepare
from tests.problems import fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, CODES = np.linspace(-1, 1, 8), np.arange(8) % 2
Y = np.array([-0.9, -1.3, 0.4, -0.2, 1.4, 1.1, 0.3, 1.6])
MAP = bnnz.MAP(num_steps=3000)


def ridge(design, y):
    design = design.reshape(len(y), -1)
    return np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ y)


def reloaded(result, folder, **model):
    result.save(folder / "fit")
    return bnnz.load(folder / "fit", **model)


def from_dict(x, y=None):
    a = numpyro.sample("a", dist.Normal().expand([4]))
    numpyro.sample("y", dist.Normal(x["features"] @ a[2:] + a[x["group"]]), obs=y)


INPUTS = {"features": np.c_[X, X**2], "group": CODES}


def test_x_as_a_dict(tmp_path):
    result = reloaded(fit(from_dict, INPUTS, Y, backend=MAP), tmp_path, model=from_dict)
    a = ridge(np.c_[np.eye(2)[CODES], X, X**2], Y)
    np.testing.assert_allclose(result.draws["a"][0], a, atol=1e-3)
    new = {"group": [1], "features": [[2.0, 4.0]]}
    assert result.predict(new).mean == pytest.approx(a @ [0, 1, 2, 4], abs=1e-2)
    assert set(result.importance().index) == set(INPUTS)
    for bad, message in [
        ({"group": [1]}, "training keys"),
        (new | {"group": [0.5]}, "whole numbers"),
        (new | {"group": [9]}, "past its end"),
        (new | {"group": [0, 1]}, "different lengths"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.predict(bad)


def test_standardising_a_dict_leaves_its_codes_alone():
    target, _ = prepare(from_dict, INPUTS, Y, True)
    np.testing.assert_allclose(target.x[:, :2].std(axis=0), 1, rtol=1e-5)
    np.testing.assert_array_equal(target.x[:, 2], CODES)


def test_folds_of_a_dict(runs):
    table = bnnz.sweep(
        from_dict, INPUTS, Y, temperatures=[1], folds=2, backends=[MAP], progress=False
    )
    assert np.isfinite(table["log_density"]).all()


def location(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=y)


@pytest.mark.parametrize("model", [location, lambda x, y=None: location(y)])
def test_no_x(model, tmp_path):
    result = reloaded(fit(model, None, Y, backend=MAP), tmp_path, model=model)
    np.testing.assert_allclose(result.predict(3).mean, [Y.sum() / 9] * 3, atol=1e-3)
    assert result.predict(None).mean.shape == Y.shape
    expected = stats.norm.logpdf(Y[:2], Y.sum() / 9).mean()
    assert result.score(None, Y[:2])["log_density"] == pytest.approx(expected, abs=1e-3)


def two_sites(x, y=None):
    a = numpyro.sample("a", dist.Normal())
    parts = (None, None) if y is None else y.values() if isinstance(y, dict) else y.T
    size, flag = parts
    size = numpyro.sample("size", dist.Normal(a * x), obs=size)
    numpyro.sample("flag", dist.Bernoulli(logits=2 * size), obs=flag)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_several_sites_are_predicted_and_scored_one_by_one(kind, tmp_path):
    y = kind({"size": Y, "flag": CODES})
    result = reloaded(fit(two_sites, X, y, backend=MAP), tmp_path, model=two_sites)
    (a,) = ridge(X, Y)
    expected = stats.norm.logpdf(Y, a * X).mean()
    for given in (y, y["size"]):
        assert result.score(X, given, site="size")["log_density"] == pytest.approx(
            expected, abs=1e-3
        )
    chance = stats.norm(a).expect(lambda size: stats.logistic.cdf(2 * size))
    assert result.predict([1.0], site="flag").mean[0, 1] == pytest.approx(chance, abs=0.015)
    assert "accuracy" in bnnz.Ensemble([result], weights="equal").score(X, y, site="flag")
    with pytest.raises(ValueError, match=r"sites \['size', 'flag'\]"):
        result.predict(X)


def test_a_function_of_a_column_is_not_taken_for_it():
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=abs(y[:, 1]))

    with pytest.raises(ValueError, match="functions of y"):
        fit(model, X, np.c_[Y, Y], backend=MAP).predict(X)


GAPPY = np.c_[np.where(np.arange(8) % 3, Y, np.nan), 10 * Y[::-1]]


def test_a_missing_target_is_unobserved(tmp_path):
    net = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Regression(noise_scale=1.0))
    result = reloaded(fit(net, X, GAPPY, backend="smc"), tmp_path)
    x, total = np.c_[parts(result).x, np.ones(8)], 0.0
    for y in GAPPY.T:
        own, y = x[~np.isnan(y)], y[~np.isnan(y)]
        covariance = y.var() * (own @ own.T + np.eye(len(y)))
        total += stats.multivariate_normal(cov=covariance).logpdf(y - y.mean())
    assert result.log_evidence_error < 0.1
    assert result.log_evidence == pytest.approx(total, abs=4 * result.log_evidence_error)
    prediction = result.predict(X)
    assert np.isfinite(list(result.score(X, GAPPY).values())).all()
    assert prediction.log_prob(GAPPY)[0] == pytest.approx(
        stats.norm.logpdf(GAPPY[0, 1], prediction.mean[0, 1], prediction.std[0, 1]), abs=0.03
    )


def parts(result):
    return result._parts.target


def test_missing_counts_have_gradients():
    y = np.abs(np.round(GAPPY))
    result = fit(bnnz.MLP((), likelihood=bnnz.Counts(overdispersed=False)), X, y, backend=MAP)
    assert np.isfinite(result.score(X, y)["log_density"])


def test_a_gap_that_no_site_sees_is_refused():
    def model(x, y):
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("y", dist.Normal(a), obs=y.astype(int))

    with pytest.raises(ValueError, match="3 missing values"):
        prepare(model, X, GAPPY, None)


def effects(x, y=None, mix=lambda z: z):
    a = numpyro.sample("a", dist.Normal())
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(a * x + mix(z)), obs=y)


def test_a_latent_for_each_row_is_drawn_afresh_for_new_rows():
    result = fit(effects, X, Y, backend=MAP)
    a, z = result.draws["a"][0], result.draws["z"][0]
    np.testing.assert_allclose(result.predict(X).mean, a * X + z, atol=1e-4)
    for prediction, x in [
        (result.predict(X[:3]), X[:3]),
        (result.predict(X + 1), X + 1),
        (result.predict(X, fresh=["z"]), X),
    ]:  # of 8,000 draws
        np.testing.assert_allclose(prediction.mean, a * x, atol=4 * 2 / 8000**0.5)
        np.testing.assert_allclose(prediction.std, 5**0.5, rtol=4 / 16000**0.5)
    with pytest.warns(UserWarning, match="y differs from the training y"):
        result.score(X, Y + 1)


def test_latents_that_tie_the_rows_warn():
    result = fit(lambda x, y=None: effects(x, y, jnp.cumsum), X, Y, backend=MAP)
    with pytest.warns(UserWarning, match="start afresh"):
        result.predict(X[:3] + 0.1)


def test_a_new_group_draws_from_the_population():
    def groups(x, y=None):
        mean = numpyro.sample("mean", dist.Normal())
        a = numpyro.sample("a", dist.Normal(mean, 2).expand([2]))
        numpyro.sample("y", dist.Normal(a[x]), obs=y)

    result = fit(groups, CODES, Y, backend=MAP)
    draws = result.predict([0, 0, 1], fresh="a").sample(4000)
    expected = 4 * np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]]) + np.eye(3)
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.55)  # four errors
    with pytest.raises(ValueError, match="latent sites are"):
        result.predict([0], fresh=["b"])


def test_a_fresh_latent_comes_from_the_prior_as_it_was_tempered():
    backend = bnnz.HMC(num_draws=200, num_warmup=200)
    result = fit(effects, X, Y, backend=backend, temperature=0.25)
    # z has the variance 4 T, and the noise 1.
    np.testing.assert_allclose(result.predict([0.0]).std, 2**0.5, rtol=4 / 16000**0.5)


def hurdle(x, y=None):
    y = y or {"any": None, "size": None}
    a = numpyro.sample("a", dist.Normal())
    numpyro.sample("any", dist.Bernoulli(0.5 + 0 * x), obs=y["any"])
    with numpyro.handlers.mask(mask=y["any"] != 0):
        numpyro.sample("size", dist.Normal(a * x), obs=y["size"])


def test_a_mask_that_rests_on_another_site_holds_in_scores():
    y = {"any": CODES, "size": np.where(CODES, Y, -99)}
    result, (a,) = fit(hurdle, X, y, backend=MAP), ridge(X[1::2], Y[1::2])
    expected = stats.norm.logpdf(Y, a * X)[1:4:2].mean()
    found = result.score(X[:4], {key: part[:4] for key, part in y.items()}, site="size")
    assert found["log_density"] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="pass all of y"):
        result.score(X, y["size"], site="size")


def test_an_obs_mask_of_y_holds_for_new_rows():
    def model(x, y=None):
        mean, seen = x * numpyro.sample("a", dist.Normal()), None if y is None else y != -99
        numpyro.sample("y", dist.Normal(mean), obs=y, obs_mask=seen)

    result = fit(model, X, y := np.where(CODES, Y, -99), backend=MAP)
    assert result.score(X[::-1], y[::-1]) == pytest.approx(result.score(X, y), rel=1e-5)
