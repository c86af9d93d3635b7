"""Ranking by evidence, and its plots."""

import matplotlib.figure
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import bnnz
from bnnz._backends.evidence.modes.estimation import ModeStage
from bnnz._diagnostics import ranking
from bnnz._diagnostics.report import Check
from bnnz._studies import refinement
from tests.problems import Conjugate, LogValue, assert_evidence

PROBLEM = Conjugate()
TEST = (PROBLEM.test_x, PROBLEM.test_y)
pytestmark = pytest.mark.usefixtures("runs")


def rival(prior_sd):
    """Another prior for the same data."""
    problem = Conjugate()
    problem.prior_sd = prior_sd
    return problem


RIVALS = {"narrow": rival(0.2), "right": rival(2.0), "wide": rival(10.0)}
MODELS = {name: problem.model for name, problem in RIVALS.items()}


def compare(models=MODELS, **options):
    options = {"x": PROBLEM.x, "y": PROBLEM.y, "backend": "smc", "progress": False} | options
    return bnnz.compare(models, **options)


def impossible(x, y=None):
    numpyro.sample("y", LogValue(numpyro.sample("w", dist.Normal()) - np.inf), obs=y)


def needs_y(x, y=None):
    mean = numpyro.sample("w", dist.Normal())
    numpyro.sample("y", dist.Normal(mean).expand(y.shape), obs=y)


@pytest.fixture
def comparison():
    return compare(test=TEST)


def test_table(comparison):
    table = comparison.table
    exact = pd.Series({name: problem.log_evidence() for name, problem in RIVALS.items()})
    assert list(table.index) == list(exact.sort_values(ascending=False).index)
    exact = exact[table.index]
    assert (abs(table["log_evidence"] - exact) < 3 * table["log_evidence_error"]).all()
    weights = pd.Series(special.softmax(exact), exact.index)
    assert (abs(table["weight"] - weights) < 3 * table["weight_error"]).all()
    assert table["probability_best"].tolist() == [1, 0, 0]
    assert table["ok"].all()
    assert not table["within_noise"].any()
    assert table.loc["wide", "mse"] == RIVALS["wide"].fit("smc").score(*TEST)["mse"]
    assert comparison.diagnose().ok
    assert "'right' leads 'wide' by" in repr(comparison)
    assert "<table" in comparison._repr_html_()
    ensemble = comparison.ensemble()
    np.testing.assert_allclose(ensemble.weights[table.index], table["weight"])
    assert comparison.ensemble(weights="equal").weights.tolist() == [1 / 3] * 3


def test_the_bounds_are_shown_and_can_leave_a_ranking_open(comparison):
    table = comparison.table
    assert tuple(table.loc["wide", ["lower_bound", "upper_bound"]]) == (
        comparison.results["wide"].log_evidence_bounds
    )
    assert "upper_bound" in repr(comparison)
    values, errors = np.array([0.0, -1.0, -9.0]), np.full(3, 0.1)
    assert ranking.check_ranking("abc", values, errors, np.array([values - 0.2, values + 0.2])).ok
    check = ranking.check_ranking("abc", values, errors, np.array([values - 0.2, [0.2, -0.8, 1.0]]))
    assert not check.ok
    assert "bounds cannot settle the ranking: 'a' leads 'c'" in check.finding


@pytest.mark.parametrize("backend", [bnnz.SMC(num_particles=128), bnnz.Nested(num_live=100)])
def test_a_time_limit_goes_to_the_contenders(backend, runs, tmp_path):
    close = rival(3.5)
    assert 0.5 < PROBLEM.log_evidence() - close.log_evidence() < 1.5
    models = {"narrow": MODELS["narrow"], "close": close.model, "right": PROBLEM.model}
    with pytest.warns(bnnz.SamplingWarning, match="give compare a time_limit"):
        rough = compare(models, backend=backend, time_limit=1e-3).table
    assert rough["effort"].tolist() == [1, 1, 1]

    options = {"backend": backend, "time_limit": 1e6, "directory": tmp_path}
    settled = compare(models, **options)
    table = settled.table
    assert list(table.index) == ["right", "close", "narrow"]
    assert table.loc["narrow", "log_evidence"] == rough.loc["narrow", "log_evidence"]
    assert table["effort"].iloc[0] == table["effort"].iloc[1] > table["effort"].iloc[2] == 1
    assert (table["seed"] != 0).tolist() == [True, True, False]
    # The row is that of one fresh run, with nothing kept from the runs that made it a contender.
    best = settled.results["right"]
    assert_evidence(best, PROBLEM.log_evidence())
    assert best.log_evidence == table["log_evidence"].iloc[0]
    theirs = [job for job in runs if job.target.program.model == PROBLEM.model]
    again = theirs[-1].backend
    assert best.log_evidence == PROBLEM.fit(again, seed=best.seed).log_evidence
    runs.clear()
    for time_limit in (1e6, 1e-3):  # what is stored takes no time
        repeated = compare(models, **options | {"time_limit": time_limit}).table
        assert repeated["log_evidence"].equals(table["log_evidence"])
    assert not runs


def test_a_refuted_run_is_not_fitted_again_until_its_flag_goes(monkeypatch):
    failing = [Check("modes", False, 1.0, "It missed a mode.", "")]
    monkeypatch.setattr(ModeStage, "_check", lambda *_: failing[0])
    with pytest.warns(bnnz.SamplingWarning, match="missed a mode"):
        table = compare({"a": PROBLEM.model, "b": PROBLEM.model}, time_limit=1e6).table
    assert table["effort"].tolist() == [1, 1]


def test_equal_models_are_given_up_on(monkeypatch):
    monkeypatch.setattr(refinement, "_MOST_DOUBLINGS", 2)
    with pytest.warns(bnnz.SamplingWarning, match="within noise"):
        table = compare({"a": PROBLEM.model, "b": PROBLEM.model}, time_limit=1e6).table
    assert table["effort"].tolist() == [4, 4]
    with pytest.raises(ValueError, match="time_limit must be positive"):
        compare(time_limit=0)


def test_a_ranking_within_noise_says_so():
    assert abs(rival(2.01).log_evidence() - PROBLEM.log_evidence()) < 0.01
    with pytest.warns(bnnz.SamplingWarning, match="within noise.*target_error"):
        close = compare(MODELS | {"twin": rival(2.01).model})
    assert close.table["within_noise"].tolist() == [True, True, False, False]
    assert close.table["probability_best"].iloc[1] > 0.02
    assert not close.diagnose().ok
    assert "within noise" in repr(close)


def test_the_weights_errors_are_those_of_the_logistic_of_a_normal():
    found = ranking.model_weights(np.array([1.0, 0.0]), np.array([1.2, 1.6]))
    first, second = (
        integrate.quad(lambda d, k=k: special.expit(d) ** k * stats.norm.pdf(d, 1, 2), -20, 20)[0]
        for k in (1, 2)
    )
    np.testing.assert_allclose(found["weight_error"], (second - first**2) ** 0.5, atol=0.01)
    assert found["probability_best"][0] == pytest.approx(stats.norm.cdf(0.5), abs=0.015)


@given(st.lists(st.tuples(st.floats(-1e4, 1e4), st.floats(0, 5)), min_size=1, max_size=8))
def test_weights_and_probabilities_sum_to_one(rows):
    values, errors = np.array(sorted(rows, reverse=True)).T
    found = ranking.model_weights(values, errors)
    np.testing.assert_allclose([found["weight"].sum(), found["probability_best"].sum()], 1)
    assert (found["weight_error"] <= 0.5 + 1e-9).all()
    assert found["within_noise"][0] != ranking.check_ranking(rows, values, errors).ok


def test_a_distant_but_uncertain_rival_is_noticed():
    check = ranking.check_ranking("abc", np.array([0, -1.0, -2.0]), np.array([0.1, 0.1, 3.0]))
    assert not check.ok
    assert "'a' leads 'c' by 2.00 ± 3.00" in check.finding


def test_a_model_with_no_result_comes_last():
    with pytest.warns(bnnz.SamplingWarning, match="1 of 3 fits gave no result"):
        found = compare({"none": impossible, ("a", 1): MODELS["wide"], 2: MODELS["right"]})
    assert list(found.table.index) == [2, ("a", 1), "none"]
    assert found.table["ok"].tolist() == [True, True, False]
    assert "likelihood is zero" in found.table.loc["none", "warning"]
    assert found.table["weight"].sum() == pytest.approx(1)
    assert list(found.ensemble().weights.index) == [("a", 1), 2]
    assert found.ensemble(prior={"none": 1, ("a", 1): 1, 2: 0}).weights.tolist() == [1, 0]
    assert "1 with no result" in bnnz.plot.dimension(
        found, ax=matplotlib.figure.Figure().subplots()
    ).get_title("right")
    with pytest.raises(bnnz.SamplingError, match="No model gave a result"):
        compare({"none": impossible})


def test_a_directory_resumes_and_grows(runs, tmp_path):
    first = compare({"wide": MODELS["wide"]}, directory=tmp_path)
    assert "only model" in repr(first)
    second = compare(directory=tmp_path, test=TEST)
    assert len(runs) == 3
    assert second.table.loc["wide", "seconds"] == first.table.loc["wide", "seconds"]


CLASSIFIER = bnnz.MLP((), likelihood=bnnz.Classification())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": list(MODELS.values())}, "dict of models by name"),
        ({"models": {}}, "empty"),
        ({"models": MODELS | {"a": "tanh"}}, "Job 'a'"),
        ({"backend": "hmc"}, "HMC gives no evidence"),
        ({"test": TEST[0]}, "pair"),
        ({"test": (TEST[0][:, :2], TEST[1])}, "rows of shape"),
        ({"models": MODELS | {"a": needs_y}, "test": TEST}, "shape"),
        ({"models": {"a": bnnz.MLP(()), "b": CLASSIFIER}, "y": PROBLEM.y > 0}, "treat y different"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, message, runs):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        compare(**options)
    assert not runs


def test_plots_of_a_comparison(comparison):
    table, (left, right) = comparison.table, matplotlib.figure.Figure().subplots(1, 2)
    assert bnnz.plot.evidence(comparison, ax=left) is left
    np.testing.assert_array_equal(left.lines[0].get_xydata(), table[["mse", "log_evidence"]])
    assert [text.get_text() for text in left.texts] == list(table.index)
    assert (left.get_xlabel(), left.get_ylabel()) == ("Test mean squared error", "Log evidence")

    marked = table.assign(ok=[True, False, True], kind=list("aab"))
    bnnz.plot.dimension(marked, score="mse", by="kind", ax=right)
    assert [text.get_text() for text in right.get_legend().texts] == ["a", "b", "failed a check"]
    assert right.lines[1].get_xydata().tolist() == [[3, table["mse"].iloc[1]]]
    drawn = bnnz.plot.evidence(table.drop(columns="mse")).lines[0].get_xydata()
    np.testing.assert_allclose(drawn, table[["dimension", "log_evidence"]])
    with pytest.raises(ValueError, match="different temperatures"):
        bnnz.plot.evidence(table.assign(temperature=[1, 2, 3]))
    with pytest.raises(TypeError, match="compare returned"):
        bnnz.plot.dimension(comparison.results)


def test_corner_plot_shows_draws_and_not_weighted_points():
    result, axes = PROBLEM.fit("nested"), matplotlib.figure.Figure().subplots(3, 3)
    assert (bnnz.plot.corner(result, axes=axes) == axes).all()
    assert [ax.get_xlabel() for ax in axes[2]] == ["w[0]", "w[1]", "w[2]"]
    np.testing.assert_array_equal(axes[2, 0].lines[0].get_xydata(), result.draws["w"][:, ::2])
    assert not axes[0, 1].get_visible()
    few = bnnz.plot.corner(
        result, ["total", "w[ 2]"], axes=matplotlib.figure.Figure().subplots(2, 2)
    )
    assert (few[1, 0].get_xlabel(), few[1, 0].get_ylabel()) == ("total", "w[2]")
    for names, message in [(["v"], "sites are"), (["w[3]"], r"shape \(3,\)"), ("w", "3 by 3")]:
        with pytest.raises(ValueError, match=message):
            bnnz.plot.corner(result, names, axes=few)
