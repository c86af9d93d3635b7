"""The estimators that choose for themselves."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.utils import estimator_checks

import bnnz
from bnnz._results.left_out import leave_out
from bnnz._results.stacking import stacking_weights
from bnnz._studies import auto
from bnnz.sklearn import AutoBNNClassifier, AutoBNNRegressor
from tests.problems import Conjugate, fit

pytestmark = pytest.mark.end_to_end  # each fit compiles two or three networks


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
    # A dozen parameters' worth of doubt, over 150 rows, would cost 0.04 nats a row.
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


def test_too_little_effort_is_flagged_with_its_own_setting():
    x = table(150, 0)[0]
    with pytest.warns(bnnz.SamplingWarning, match="effort=0.04, which takes"):
        AutoBNNRegressor(effort=0.01).fit(x, np.sin(2 * x.prod(axis=1)))
    with pytest.raises(ValueError, match="effort must be positive"):
        AutoBNNRegressor(effort=0).fit(*table(150, 0)[:2])


def test_the_classifier_learns_what_no_linear_model_can():
    x, x_test = table(100, 0)[0], table(500, 1)[0]
    labels, truth = (np.where(rows.prod(axis=1) > 0, "same", "other") for rows in (x, x_test))
    classifier = AutoBNNClassifier().fit(x, labels)
    assert classifier.score(x_test, truth) > 0.9
    assert classifier.result_.weights.idxmin() == "linear"


def test_stacking_prefers_the_model_that_made_the_data():
    problem, backend = Conjugate(), bnnz.MCLMC(num_chains=2)
    priors = [bnnz.NormalPrior(), bnnz.NormalPrior(weight_scale=0.01)]
    results = [fit(bnnz.MLP((), prior=p), problem.x, problem.y, backend=backend) for p in priors]
    weights = stacking_weights(left_out := [leave_out(result) for result in results])
    assert weights[0] > 0.9
    assert weights.sum() == pytest.approx(1)
    np.testing.assert_allclose(stacking_weights(left_out[:1] * 2), 0.5)


@given(st.integers(2, 10**6), st.integers(1, 1000))
def test_the_work_is_at_most_linear_in_the_rows_once_they_are_many(num_rows, num_inputs):
    def work(rows, effort=1):
        found = auto.backend(auto.networks(auto.NOISE)["tanh"], rows, num_inputs, effort)
        if isinstance(found, bnnz.SGHMC):
            return found.num_chains * found.num_cycles * found.cycle_length * found.batch_size
        return found.num_chains * found.num_draws * found.thinning * rows

    assert work(num_rows, 4) == pytest.approx(4 * work(num_rows), rel=0.1)
    assert num_rows < 2001 or work(2 * num_rows) <= 2 * work(num_rows)


def test_minibatches_take_over_for_many_rows(monkeypatch):
    monkeypatch.setattr(auto, "_MOST_WHOLE", 2000)
    result = AutoBNNRegressor(effort=0.1).fit(*table(3000, 0)[:2]).result_
    assert all(isinstance(member.backend, bnnz.SGHMC) for member in result.results.values())
    x, y, truth = table(2000, 1)
    assert result.score(x, y)["log_density"] > truth.logpdf(y).mean() - 0.05


def test_a_constant_y_is_predicted():
    x = table(20, 0)[0]
    mean, sd = AutoBNNRegressor().fit(x, np.full(20, 3.0)).predict(x, return_std=True)
    np.testing.assert_allclose(mean, 3, atol=0.01)
    assert sd.max() < 0.01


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
