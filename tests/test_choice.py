"""Folds, and the choice of a temperature."""

import matplotlib.figure
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bnnz
from bnnz._running.job import make_job
from bnnz._running.pool import worker
from bnnz._studies.choice import gain_and_error
from bnnz._studies.folds import make_folds
from bnnz._studies.tempered_fits import Scored, pooled
from tests.problems import Conjugate

pytestmark = pytest.mark.usefixtures("runs")

TRUE = Conjugate(num_rows=40)
GROUPS = np.arange(40) % 4
MAP = bnnz.MAP(num_steps=3000)


def narrow(x, y=None):
    """Its prior is a twentieth as wide as the truth, which a cold likelihood overrules."""
    w = numpyro.sample("w", dist.Normal(0, 0.1).expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


def choose(model=TRUE.model, **options):
    options = {"temperatures": [0.1], "folds": GROUPS, "progress": False} | options
    return bnnz.choose_temperature(model, TRUE.x, TRUE.y, **options)


def exact_log_densities(temperature):
    """Of each row under `narrow`, when its group is held out and the likelihood tempered."""
    found = np.zeros(len(GROUPS))
    for held in np.unique(GROUPS)[:, None] == GROUPS:
        x, y, new = TRUE.x[~held], TRUE.y[~held], TRUE.x[held]
        covariance = np.linalg.inv(x.T @ x / (0.25 * temperature) + np.eye(3) / 0.1**2)
        mean = covariance @ x.T @ y / (0.25 * temperature)
        sd = np.sqrt(0.25 + np.sum(new @ covariance * new, axis=1))
        found[held] = stats.norm.logpdf(TRUE.y[held], new @ mean, sd)
    return found


@pytest.mark.parametrize(("backend", "num_runs"), [(bnnz.Nested(num_live=500), 5), ("hmc", 9)])
def test_a_clearly_better_temperature_is_chosen_and_fitted(backend, num_runs, runs):
    choice = choose(narrow, backend=backend, tempering="likelihood")
    assert (choice.temperature, len(runs)) == (0.1, num_runs)
    assert choice.result.temperature == bnnz.Temperature(likelihood=0.1)
    assert [len(job.target.x) for job in runs] == [30] * (num_runs - 1) + [40]
    cold, bayes = exact_log_densities(0.1), exact_log_densities(1)
    table = choice.table.set_index("temperature")
    # A nested run knows a mean to a twentieth of its sd, on which this score is steep at T = 1.
    np.testing.assert_allclose(table["log_density"], [cold.mean(), bayes.mean()], rtol=0.02)
    exact = gain_and_error([(cold - bayes)[group == GROUPS] for group in range(4)])
    np.testing.assert_allclose(
        table.loc[0.1, ["gain", "gain_error"]].to_numpy(float), exact, rtol=0.05
    )
    assert "consider extending the range" in " ".join(repr(choice).split())
    ax = bnnz.plot.sweep(choice, ax=matplotlib.figure.Figure().subplots())
    assert ax.get_ylabel() == "Held-out log density per row"
    assert [line.get_xdata()[0] for line in ax.lines if "chosen" in line.get_label()] == [0.1]


def test_a_true_model_stays_at_1_and_a_directory_resumes(runs, tmp_path):
    options = {"backend": "hmc", "temperatures": [0.1, 3], "directory": tmp_path}
    first = choose(**options)
    assert (first.temperature, list(first.table["temperature"])) == (1, [0.1, 1, 3])
    assert "T = 1 is chosen" in first._repr_html_()
    runs.clear()
    pd.testing.assert_frame_equal(choose(**options).table, first.table)
    assert not runs


def test_a_sweep_pools_its_folds():
    options = {"temperatures": [0.1], "tempering": "likelihood", "progress": False}
    table = bnnz.sweep(narrow, TRUE.x, TRUE.y, folds=GROUPS, backends=["hmc"], **options)
    assert table["log_density"].item() == pytest.approx(exact_log_densities(0.1).mean(), rel=0.02)
    assert table["log_evidence"].isna().all()
    for given_ in ({}, {"folds": 2, "test": (TRUE.x, TRUE.y)}):
        with pytest.raises(TypeError, match="either test"):
            bnnz.sweep(narrow, TRUE.x, TRUE.y, **options, **given_)


@given(st.integers(2, 7), st.integers(0, 3))
def test_folds_hold_each_row_out_once_and_share_the_classes(count, more):
    x = pd.DataFrame({"row": np.arange(14.0 + more)}, index=np.arange(14 + more)[::-1])
    y = pd.Series(["rare", *"ab" * 9][: len(x)], index=x.index)
    job = make_job(bnnz.MLP((), likelihood=bnnz.Classification()), x, y, standardize=False)
    folds = make_folds(job, x, y, count)
    assert sorted(np.concatenate([fold.test[0]["row"] for fold in folds])) == list(x["row"])
    assert len({fold.job.target.program for fold in folds}) == 1
    assert np.ptp([(fold.test[1] == "a").sum() for fold in folds]) <= 1
    for fold in folds:
        assert not set(np.ravel(fold.job.target.x)) & set(fold.test[0]["row"])
        assert list(fold.test[1]) == list(y.iloc[fold.test[0]["row"].astype(int)])


def test_no_fold_trains_without_a_rare_class_that_has_two_rows():
    x, y = np.arange(21.0), list("a" * 10 + "b" * 9 + "cc")
    job = make_job(bnnz.MLP((), likelihood=bnnz.Classification()), x, y)
    for fold in make_folds(job, x, y, 5):
        assert np.sum(fold.job.target.y == 2) == 2 - np.sum(fold.test[1] == "c") > 0


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ([(np.arange(30), np.arange(30, 40))] * 2, "scikit-learn splitter"),
        (np.where(GROUPS == 3, np.nan, GROUPS), "no label for row 3"),
    ],
)
def test_folds_that_are_not_labels_are_refused_in_their_own_words(folds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        choose(folds=folds)


def test_luck_that_a_folds_rows_share_counts_in_the_error():
    assert gain_and_error([np.full(50, 1.0), np.full(50, 0.0)]) == (0.5, 0.5)


def test_a_temperature_whose_fit_fails_is_not_chosen(monkeypatch):
    run = worker.run

    def fail_at(level):
        def failing(job, **options):
            if job.target.likelihood_temperature == level:
                raise bnnz.SamplingError("It diverged.")
            return run(job, **options)

        monkeypatch.setattr(worker, "run", failing)

    fail_at(0.1)
    with pytest.warns(bnnz.SamplingWarning, match=r"T = 0.1.*It diverged"):
        choice = choose(narrow, backend=MAP, tempering="likelihood")
    assert choice.temperature == 1
    fail_at(1)
    with pytest.raises(bnnz.SamplingError, match=r"T = 1 gave no result. It diverged"):
        choose(narrow, backend=MAP, tempering="likelihood")


def test_the_usual_temperatures_leave_out_one_that_the_prior_lacks():
    def heavy(x, y=None):
        numpyro.sample("y", dist.Normal(x[:, 0] * numpyro.sample("w", dist.Cauchy()), 1), obs=y)

    assert choose(heavy, backend=MAP, temperatures=None, folds=2).table["temperature"].max() == 1


def sized(x, y=None):
    with numpyro.plate("rows", 40):
        numpyro.sample("y", dist.Normal(x[:, 0] * numpyro.sample("w", dist.Normal())), obs=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must"),
        ({"folds": 41}, "only 40 rows"),
        ({"folds": 0.2}, "whole number"),
        ({"folds": GROUPS[1:]}, "each of the 40 rows"),
        ({"folds": ["a"] * 40}, "two or more labels"),
        ({"temperatures": [-1]}, "must be positive"),
        ({"tempering": "both"}, "'full'"),
        ({"model": sized}, "any number of rows"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, message, runs):
    with pytest.raises((ValueError, TypeError), match=message):
        choose(**options)
    assert not runs


def test_folds_in_another_order_or_with_nothing_to_score_are_refused():
    x = pd.DataFrame(TRUE.x).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="another order"):
        bnnz.choose_temperature(TRUE.model, x, TRUE.y, folds=pd.Series(GROUPS))

    def masked(x, y=None):
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("y", dist.Normal(w * x[:, 0]).mask(y is None or y > -900), obs=y)

    with pytest.raises(ValueError, match="fold that holds row 2"):
        bnnz.choose_temperature(masked, TRUE.x, np.where(GROUPS == 2, -999, TRUE.y), folds=GROUPS)


def test_calibration_errors_of_opposite_signs_cancel_between_folds():
    row = {"ece": 0.5, "ok": True, "predictions_settled": True, "warning": "", "seconds": 1.0}
    folds = [Scored(row, np.zeros(2), sign * np.eye(10)[5]) for sign in (1, -1)]
    assert pooled(folds)["ece"] == 0
