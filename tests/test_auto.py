"""The estimators that choose for themselves."""

import copy
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.utils import estimator_checks

import bnnz
from bnnz._studies.automatic import settings
from bnnz.sklearn import AutoBNNClassifier, AutoBNNRegressor

pytestmark = pytest.mark.end_to_end  # each fit takes some seconds


def table(num_rows, seed):
    """A curve in one of two inputs, with noise that grows along it."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.uniform(-2, 2, (num_rows, 2)), columns=["dose", "idle"])
    truth = stats.norm(100 + 10 * np.sin(2 * x["dose"]), np.exp(x["dose"] / 2))
    return x, truth.rvs(random_state=rng), truth


@pytest.fixture(scope="module")
def regressor():
    return AutoBNNRegressor().fit(*table(150, 0)[:2])


def test_the_regressor_finds_the_curve_its_noise_and_the_idle_input(regressor):
    x, y, truth = table(2000, 1)
    scores = regressor.result_.score(x, y)
    # A dozen parameters' worth of uncertainty, over 150 rows, would cost 0.04 nats a row.
    assert scores["log_density"] > truth.logpdf(y).mean() - 0.15
    assert 0.85 < scores["coverage_90"] < 0.95
    assert np.corrcoef(regressor.predict(x, return_std=True)[1], truth.std())[0, 1] > 0.8
    assert regressor.result_.importance()["share"]["dose"] > 0.99


def test_it_is_pickled_and_its_result_is_saved(regressor, tmp_path):
    x = table(2000, 1)[0]
    np.testing.assert_equal(pickle.loads(pickle.dumps(regressor)).predict(x), regressor.predict(x))
    regressor.result_.save(tmp_path / "saved")
    loaded = bnnz.load(tmp_path / "saved").predict(x)
    np.testing.assert_allclose((loaded.mean, loaded.std), regressor.predict(x, return_std=True))
    assert repr(bnnz.load(tmp_path / "saved").diagnose()) == repr(regressor.result_.diagnose())


def test_a_run_that_is_too_short_is_flagged_and_its_remedy_works():
    x = table(150, 0)[0]
    y, model = np.sin(2 * x["dose"]) + x["idle"], AutoBNNRegressor(effort=0.002)
    with pytest.warns(bnnz.SamplingWarning, match="Set warm_start=True and effort=1, and fit"):
        model.fit(x, y)
    assert not model.result_.diagnose().predictions_settled
    assert model.set_params(warm_start=True, effort=1).fit(x, y).score(x, y) > 0.99
    with pytest.raises(ValueError, match="effort must be positive"):
        AutoBNNRegressor(effort=0).fit(x, y)


def test_a_warm_start_continues_the_chains_of_the_same_table_alone(regressor):
    x, y, _ = table(150, 0)
    warm, cold = copy.copy(regressor).set_params(warm_start=True), AutoBNNRegressor()
    for model in (warm, cold):
        model.set_params(effort=0.002)
    with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
        assert warm.fit(x, y).score(x, y) > 0.9 > cold.fit(x, y).score(x, y)
        np.testing.assert_array_equal(warm.fit(x, -y).predict(x), cold.fit(x, -y).predict(x))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, rng: np.exp(0.5 * x + rng.normal(size=len(x))),
        lambda x, rng: x + rng.normal(size=len(x)) + 10 * (rng.random(len(x)) < 0.2),
        lambda x, rng: (rng.random(len(x)) < 0.2) * rng.gamma(2, 3 * np.exp(x / 2)),
    ],
    ids=["log-normal", "a fifth raised", "mostly zero"],
)
def test_predict_is_the_mean_whatever_the_shape_of_y(draw):
    rng = np.random.default_rng(0)
    x, x_test = rng.normal(size=(300, 1)), rng.normal(size=(20_000, 1))
    y, y_test = draw(x[:, 0], rng), draw(x_test[:, 0], rng)
    model = AutoBNNRegressor().fit(x, y)
    assert model.predict(x).mean() == pytest.approx(y.mean(), abs=2 * stats.sem(y))
    assert model.score(x_test, y_test) > 0
    assert model.result_.score(x_test, y_test)["coverage_90"] > 0.86
    assert y.min() < 0 or model.predict_interval(x)[0].min() >= 0


def test_copies_of_a_rare_class_of_noise_teach_nothing():
    x, labels = table(150, 0)[0], np.arange(150) % 10 == 0
    rows = np.r_[np.arange(150), np.tile(np.flatnonzero(labels), 4)]
    with pytest.warns(UserWarning, match="60 rows are exact copies"):
        model = AutoBNNClassifier().fit(x.to_numpy()[rows], labels[rows])
    chances = model.predict_proba(table(500, 1)[0].to_numpy())[:, 1]
    assert np.abs(chances - 0.1).max() < 0.15


def test_sample_weights_shift_the_prediction():
    x, _, _ = table(150, 0)
    y = np.random.default_rng(0).normal(5.0 * (x.index % 2))
    model = AutoBNNRegressor().fit(x, y, sample_weight=1 + 3 * (x.index % 2))
    assert model.predict(x).mean() == pytest.approx(4, abs=0.4)


def test_the_classifier_learns_what_no_linear_model_can():
    x, x_test = table(100, 0)[0], table(500, 1)[0]
    labels, truth = (np.where(rows.prod(axis=1) > 0, "same", "other") for rows in (x, x_test))
    classifier = AutoBNNClassifier().fit(x, labels)
    assert classifier.score(x_test, truth) > 0.9


def test_a_long_table_is_piloted_on_some_of_its_rows(monkeypatch):
    monkeypatch.setattr(settings, "_FEWEST_PILOT_ROWS", 100)
    result = AutoBNNRegressor(effort=0.3).fit(*table(3000, 0)[:2]).result_
    x, y, truth = table(2000, 1)
    assert result.score(x, y)["log_density"] > truth.logpdf(y).mean() - 0.05


def test_a_constant_target_is_predicted_and_leaves_another_alone():
    x, y, _ = table(150, 0)
    model = AutoBNNRegressor().fit(x, np.c_[y, np.full(150, 3e-6)])
    mean, sd = model.predict(x, return_std=True)
    np.testing.assert_allclose(mean[:, 1], 3e-6, rtol=1e-9)
    assert sd[:, 1].max() < 1e-15
    assert np.mean((mean[:, 0] - y) ** 2) < 0.05 * y.var()


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("estimator", [AutoBNNRegressor(), AutoBNNClassifier()], ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_methods_subset_invariance,
        estimator_checks.check_methods_sample_order_invariance,
    ],
)
def test_a_rows_prediction_does_not_depend_on_the_others(estimator, check):
    """The rest of scikit-learn's checks compile for many shapes, and are among the slow tests."""
    check(type(estimator).__name__, estimator)
