"""Robust scaling, ramps, the skip connection, and one precision for each column."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import stats

import bnnz
from bnnz._running.job import make_job
from bnnz._tables.features import Features
from tests.problems import assert_evidence, fit

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": RNG.lognormal(0, 2, 120),
        "kind": pd.Categorical(RNG.choice(list("abc"), 120)),
        "idle": RNG.normal(size=120),
    }
)
Y = 3.0 * (TABLE["size"] > 1) + (TABLE["kind"] == "a") + 0.1 * RNG.normal(size=120)
NETWORK = bnnz.MLP((2,), prior=bnnz.HierarchicalPrior("column"), skip=True, robust=True, ramps=4)


def features_of(values, num_ramps=0):
    values = values[:, None]
    return Features.learn(values, np.ones(1, bool), True, num_ramps).of(values, 0 * values)


@given(st.integers(0, 1000), st.sampled_from([1e-12, 1.0, 1e12]), st.integers(0, 8))
def test_features_are_monotone_bounded_and_free_of_units(seed, unit, num_ramps):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.standard_cauchy(50) ** rng.integers(1, 3))
    found = features_of(values, num_ramps)
    assert np.all(np.diff(found, axis=0) >= 0) and np.abs(found).max() < 5
    np.testing.assert_allclose(features_of(unit * values, num_ramps), found, atol=1e-9)


def test_a_log_normal_column_loses_its_skew():
    assert abs(stats.skew(features_of(TABLE["size"].to_numpy())[:, 0])) < 0.5


@pytest.fixture(scope="module")
def result():
    return fit(NETWORK, TABLE, Y, backend=bnnz.MCLMC(num_chains=4, num_draws=50, thinning=50))


def test_dummies_share_a_precision_and_ramps_have_their_own(result):
    assert result.draws["weight_1"].shape[1:] == (2, 1 + 3 + 1 + 4 + 4)
    ax = bnnz.plot.relevance(result, ax=Figure().subplots())
    names = {label.get_text() for label in ax.get_yticklabels()}
    assert names == {"size", "kind", "idle", "size (ramps)", "idle (ramps)"}


def test_a_network_with_features_is_used_as_any_other(result, tmp_path):
    assert result.score(TABLE, Y)["mse"] < 0.1 * Y.var()
    assert list(result.importance().index) == ["size", "kind", "idle"]
    assert result.to_arviz(predictive=False).posterior["input"][5] == "size (ramp 1)"
    result.save(tmp_path / "fit")
    loaded = bnnz.load(tmp_path / "fit", model=NETWORK)
    np.testing.assert_array_equal(loaded.predict(TABLE).mean, result.predict(TABLE).mean)
    with pytest.warns(UserWarning, match="'idle' of x, a value lies outside the training range"):
        result.predict(TABLE.assign(idle=1e4))


def test_ramps_have_the_exact_evidence_of_a_linear_model_and_win_where_y_jumps():
    fixed = {"prior": bnnz.NormalPrior(), "likelihood": bnnz.Regression(noise_scale=0.3)}
    networks = {n: bnnz.MLP((), robust=True, ramps=n, **fixed) for n in (0, 4)}
    results = {n: fit(network, TABLE, Y, backend="smc") for n, network in networks.items()}
    target = make_job(networks[4], TABLE, Y).target
    inputs = np.asarray(target.x, float)[:, 5:]
    exact = stats.multivariate_normal(cov=inputs @ inputs.T + 1 + 0.09 * np.eye(len(Y)))
    assert_evidence(results[4], exact.logpdf(target.y) - len(Y) * np.log(Y.std(ddof=0)))
    assert bnnz.Ensemble(results).weights[4] > 0.99


def test_a_skip_connection_adds_a_linear_function_to_the_mean_alone():
    network = bnnz.MLP((2,), skip=True, likelihood=bnnz.Regression(heteroscedastic=True))
    target = make_job(network, TABLE[["size", "idle"]], Y).target
    values = target.values(np.random.default_rng(0).normal(size=target.dimension))
    with_skip, without = (
        target.sites_at(values | {"skip_weight": k * values["skip_weight"]})["y"]["fn"]
        for k in (1, 0)
    )
    linear = target.x @ values["skip_weight"][0]
    np.testing.assert_allclose(with_skip.mean - without.mean, linear, atol=1e-5)
    np.testing.assert_array_equal(with_skip.variance, without.variance)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="linear already"):
        bnnz.MLP((), skip=True)
    with pytest.raises(ValueError, match="the whole model"):
        NETWORK.outputs(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="groups has 2 entries, but the network has 5 inputs"):
        fit(bnnz.MLP((), prior=bnnz.HierarchicalPrior("column", groups=(0, 1))), TABLE, Y)
