"""The estimators keep scikit-learn's contract, and give what `fit` gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from sklearn.utils.validation import check_is_fitted

import bnnz
from bnnz.sklearn import AutoBNNClassifier, AutoBNNRegressor, BNNClassifier, BNNRegressor
from tests.problems import Conjugate, assert_identical, fit
from tests.quick import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")  # the runs are short

PROBLEM = Conjugate()
X = pd.DataFrame(PROBLEM.x, columns=["a", "b", "c"])
LABELS = np.where(PROBLEM.y > 0, "up", "down")
# Each shape of data in the checks compiles, so they get the network that compiles soonest.
CHEAP = {"hidden": (), "prior": bnnz.NormalPrior(), "backend": bnnz.MAP(num_steps=500)}


@parametrize_with_checks([BNNRegressor(**CHEAP), BNNClassifier(**CHEAP)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [BNNRegressor(), BNNClassifier(), AutoBNNRegressor(), AutoBNNClassifier()],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": "Copied rows are used once."
    },
)
def test_estimator_checks_at_the_defaults(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("BNNRegressor", BNNRegressor(**CHEAP))


def test_the_regressor_is_fit_and_predict():
    regressor = bnnz.sklearn.BNNRegressor((2,), backend=QUICK["sghmc"], random_state=3)
    regressor = pickle.loads(pickle.dumps(regressor.fit(X, PROBLEM.y)))
    result = fit(bnnz.MLP((2,)), X, PROBLEM.y, backend=QUICK["sghmc"], seed=3)
    assert_identical(regressor.result_, result)
    expected = result.predict(X)
    np.testing.assert_equal(regressor.predict(X, return_std=True), (expected.mean, expected.std))
    np.testing.assert_equal(regressor.predict_interval(X, 0.5), expected.interval(0.5))
    np.testing.assert_equal(regressor.result_.predict(X[["c", "b", "a"]]).mean, expected.mean)


def test_the_classifier_gives_labels_probabilities_and_their_spread():
    classifier = BNNClassifier((), backend="smc").fit(X, LABELS)
    mean, sd = classifier.predict_proba(X, return_std=True)
    lower, upper = classifier.predict_interval(X, 0.999)
    assert classifier.classes_.tolist() == ["down", "up"]
    assert classifier.score(X, LABELS) == np.mean((mean[:, 1] > 0.5) == (LABELS == "up")) > 0.8
    assert ((lower - 1e-4 <= mean) & (mean <= upper + 1e-4)).all()
    np.testing.assert_allclose(sd, classifier.result_.predict(X).epistemic_std)
    assert classifier.result_.log_evidence > len(X) * np.log(0.5)


def test_pipelines_cross_validation_and_searches():
    pipeline = make_pipeline(StandardScaler(), BNNRegressor(**CHEAP))
    assert cross_val_score(pipeline, X, PROBLEM.y, cv=2).min() > 0.5
    priors = [bnnz.NormalPrior(weight_scale=0.01), bnnz.NormalPrior()]
    search = GridSearchCV(pipeline, {"bnnregressor__prior": priors}, cv=2).fit(X, PROBLEM.y)
    assert search.best_params_ == {"bnnregressor__prior": priors[1]}
    assert np.shape(search.best_estimator_.predict(X, return_std=True)) == (2, len(X))


def test_bad_input_names_its_column_and_row():
    with pytest.raises(ValueError, match=r"Column 'b' of x has a missing value \(NaN\) in row 0"):
        BNNRegressor().fit(X.assign(b=np.nan), PROBLEM.y)
    with pytest.raises(ValueError, match="'tanh', 'relu'"):
        BNNClassifier(activation="than").fit(X, LABELS)
    with pytest.raises(ValueError, match="use BNNClassifier"):
        BNNRegressor().fit(X, pd.Series(LABELS))
    with pytest.raises(ValueError, match=r"y has a missing value .* row 0"):
        BNNClassifier().fit(X, pd.Series(LABELS).shift())


@pytest.mark.filterwarnings("error")
def test_data_that_skipped_the_pipeline_warn():
    raw = X.assign(b=100 * X["b"])
    pipeline = make_pipeline(StandardScaler(), BNNRegressor(**CHEAP)).fit(raw, PROBLEM.y)
    pipeline.predict(3 * raw)
    with pytest.warns(UserWarning, match="column 1 of x.* Check its units"):
        pipeline[-1].result_.predict(raw)


def test_targets_are_matched_by_name():
    y = pd.DataFrame({"u": PROBLEM.y, "v": -3 * PROBLEM.y})
    result = BNNRegressor(**CHEAP).fit(X, y).result_
    assert result.score(X, y[["v", "u"]]) == result.score(X, y)


@pytest.mark.parametrize(
    ("estimator", "y"), [(BNNRegressor(**CHEAP), PROBLEM.y), (BNNClassifier(**CHEAP), LABELS)]
)
def test_a_fit_that_raises_leaves_the_estimator_as_it_was(estimator, y):
    bad = X.rename(columns=str.upper).assign(extra=np.nan)
    with pytest.raises(ValueError, match="'extra'"):
        estimator.fit(bad, y)
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)
    before = estimator.fit(X, y).predict(X)
    with pytest.raises(ValueError, match="'extra'"):
        estimator.fit(bad, y)
    np.testing.assert_array_equal(estimator.predict(X), before)
    assert "feature_names_in_" not in vars(estimator.fit(X.to_numpy(), y))
