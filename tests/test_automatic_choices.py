"""What the automatic estimators decide without sampling: rows, likelihood, effort and verdict."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bnnz
from bnnz._backends.base import Outcome
from bnnz._backends.chains.excursions import without_excursions
from bnnz._results.mixture import Summary
from bnnz._running.job import make_job
from bnnz._studies.automatic import settings, targets, verdict
from bnnz._studies.automatic.held_out import HeldOut
from bnnz._studies.automatic.rows import read_rows
from bnnz._studies.automatic.stacking import member_weights, stacking_weights
from bnnz._studies.folds import make_folds
from bnnz._tables.copies import original_rows
from bnnz.sklearn import AutoBNNClassifier, AutoBNNRegressor

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(400, 2)), RNG.normal(size=400)
ROWS = np.arange(400)


def test_copies_are_named_and_used_once():
    with pytest.warns(UserWarning, match="400 rows are exact copies.*row 400 of row 0"):
        rows = read_rows(np.tile(X, (2, 1)), np.tile(NOISE, 2), None, False)
    np.testing.assert_array_equal(rows.x.numbers, X)
    np.testing.assert_array_equal(rows.weights, 1)


AGES = RNG.integers(20, 60, 400)


@pytest.mark.parametrize(
    ("x", "y"),
    [(ROWS % 5, (ROWS % 5) ** 2), (np.c_[AGES, AGES**2, np.log(AGES)], NOISE + AGES / 20 > 3)],
    ids=["discrete", "by chance"],
)
def test_rows_that_repeat_naturally_are_no_copies(x, y):
    np.testing.assert_array_equal(original_rows(x, y), ROWS)


@pytest.mark.parametrize("x", [X, ROWS % 4], ids=["distinct x", "replicated x"])
def test_a_few_copies_are_found(x):
    rows = np.r_[ROWS, 3, 7]
    np.testing.assert_array_equal(original_rows(x[rows], NOISE[rows]), rows)


def test_copies_of_a_rare_class_are_found():
    rows = np.r_[ROWS, np.tile(ROWS[NOISE > 1.5], 4)]
    np.testing.assert_array_equal(original_rows(X[rows], NOISE[rows] > 1.5), rows)


def test_copies_share_a_fold():
    x, y = np.repeat(X[:40], 3, axis=0), np.repeat(NOISE[:40], 3)
    folds = make_folds(make_job(bnnz.MLP(()), x, y), x, y, 5)
    assert [len(set(fold.test[1])) for fold in folds] == [8] * 5


def test_weights_are_relative_unless_they_are_a_frequency_table():
    weights = 1 + ROWS % 3
    small, large = (read_rows(X, NOISE, unit * weights, False).weights for unit in (0.01, 1000))
    np.testing.assert_allclose(small, large)
    assert small.sum() == pytest.approx(weights.sum() ** 2 / np.sum(weights**2))
    counted = read_rows([[0], [0], [1], [1], [2]], [0, 1, 0, 1, 1], [90, 10, 30, 70, 0], True)
    assert (counted.weights.sum(), counted.y.sum()) == (200, 80)


@pytest.mark.parametrize(
    ("y", "log", "point_mass"),
    [
        (X[:, 0] + NOISE, False, None),
        (100 + X[:, 0] + NOISE, False, None),
        (np.exp(X[:, 0] + NOISE), True, None),
        (1e8 + np.exp(X[:, 0] + NOISE), False, None),
        (np.exp(X[:, 0] + NOISE) * (ROWS % 2), True, 0),
        (np.minimum(X[:, 0] + NOISE, 1), False, 1),
        (np.round(5 + X[:, 0]), False, None),
        (np.full(400, 3e-6), False, 3e-6),
    ],
    ids=[
        "normal",
        "positive",
        "log-normal",
        "far from zero",
        "zero-heavy",
        "capped",
        "rating",
        "constant",
    ],
)
def test_the_likelihood_suits_the_target_and_keeps_its_mean(y, log, point_mass):
    spread, likelihood = targets.prepared(y[:, None], X, ROWS)
    assert likelihood == bnnz.MixtureDensity(log=log, point_mass=point_mass)
    assert spread.mean() == pytest.approx(y.mean(), rel=1e-12)
    assert len(set(spread[y != point_mass])) == np.sum(y != point_mass)


def test_stacking_finds_the_weights_that_made_the_data():
    y = np.random.default_rng(0).normal(4.0 * (np.arange(4000) % 4 == 0))
    log_densities = np.array([stats.norm(mean).logpdf(y) for mean in (0, 4, 20)])
    np.testing.assert_allclose(
        stacking_weights(log_densities, y * 0 + 1), [0.75, 0.25, 0], atol=0.01
    )


@given(st.integers(50, 10**6), st.integers(700, 50_000))
def test_the_work_grows_smoothly_and_no_faster_than_the_rows(num_rows, dimension):
    def work(rows, effort=1):
        pilot = settings.pilot_run(rows, dimension, effort), settings.num_pilot_rows(rows)
        runs = pilot, (settings.final_run(rows, dimension, effort, 1.0), rows)
        return sum((run.num_warmup + run.num_draws * run.thinning) * own for run, own in runs)

    assert work(num_rows) < work(2 * num_rows) <= 2.02 * work(num_rows)
    assert work(num_rows, 4) == pytest.approx(4 * work(num_rows), rel=0.1)


def failures(summary, y, drift=0.0):
    log_likelihoods = np.linspace(0, 2 * drift, 50) + 0.01 * NOISE.reshape(8, 50)
    found = verdict.checks(log_likelihoods, HeldOut(summary, y, np.ones(400)), X, 1.0)
    return [check.name for check in found if not check.ok]


@pytest.mark.parametrize(
    ("slope", "sd", "drift", "expected"),
    [
        (2, 1, 0, []),
        (2, 1, 0.5, ["predictions"]),
        (2, 0.3, 0, ["coverage"]),
        (0, 3, 0, ["accuracy"]),
    ],
)
def test_each_fault_of_a_regression_fails_its_own_check(slope, sd, drift, expected):
    y, forecast = 2 * X[:, 0] + NOISE, stats.norm(slope * X[:, 0], sd)
    summary = Summary(forecast.logpdf(y), forecast.mean(), forecast.cdf(y), forecast.cdf(y))
    assert failures(summary, y, drift) == expected


@pytest.mark.parametrize(("power", "expected"), [(1, []), (6, ["confidence"])])
def test_overconfident_classes_are_flagged(power, expected):
    chance = stats.norm.cdf(power * 0.7 * X[:, 0])
    summary = Summary(None, np.c_[1 - chance, chance])
    found = failures(summary, (0.7 * X[:, 0] + NOISE > 0).astype(int))
    assert [name for name in found if name != "accuracy"] == expected


@pytest.mark.parametrize(
    ("estimator", "x", "y", "what"),
    [
        (AutoBNNRegressor(), np.zeros((2_000_001, 1)), np.zeros(2_000_001), "2,000,001 rows"),
        (AutoBNNRegressor(), np.zeros((3, 2001)), np.zeros(3), "2,001 columns"),
        (AutoBNNRegressor(), np.zeros((3, 1)), np.zeros((3, 101)), "101 targets"),
        (AutoBNNClassifier(), np.zeros((3003, 1)), np.arange(3003) // 3, "1,001 classes"),
        (
            AutoBNNRegressor(),
            pd.DataFrame({name: np.arange(1800) // 2 for name in "abcdef"}, dtype="category"),
            np.zeros(1800),
            "5,400 inputs",
        ),
    ],
    ids=["rows", "columns", "targets", "classes", "levels"],
)
def test_a_table_past_a_limit_is_refused(estimator, x, y, what):
    with pytest.raises(ValueError, match=what):
        estimator.fit(x, y)


def test_a_few_wild_means_fail_the_check_and_lose_a_member_its_weight():
    y, forecast = 2 * X[:, 0] + NOISE, stats.norm(2 * X[:, 0])
    sound = Summary(forecast.logpdf(y), forecast.mean(), forecast.cdf(y), forecast.cdf(y))
    wild = sound._replace(mean=sound.mean + 1000 * (ROWS < 2))
    assert failures(wild, y) == ["accuracy"]
    assert member_weights([HeldOut(own, y, np.ones(400)) for own in (wild, sound)]).tolist() == [
        0,
        1,
    ]


def test_an_excursion_is_replaced_by_draws_of_its_own_chain():
    log_likelihood = np.r_[np.arange(10), 100 + np.arange(10)] - 500.0 * (np.arange(20) == 13)
    outcome = without_excursions(Outcome({"w": np.arange(20)}, log_likelihood, {}, ()), 2)
    assert outcome.points["w"].tolist() == [*range(13), 10, *range(14, 20)]
