"""The sweep and its plots."""

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest

import bnnz
from bnnz._running.pool import worker
from tests.problems import Conjugate

PROBLEM = Conjugate()
TEST = (PROBLEM.test_x, PROBLEM.test_y)


def sweep(**options):
    options = {"temperatures": [1, 0.1], "test": TEST, "progress": False} | options
    return bnnz.sweep(PROBLEM.model, PROBLEM.x, PROBLEM.y, **options)


def new_axes():
    return matplotlib.figure.Figure().subplots()


pytestmark = pytest.mark.usefixtures("runs")


@pytest.fixture(scope="module")
def table():
    """Made by worker processes, unlike the other tests' tables."""
    return sweep(tempering="likelihood", backends=["nested", "hmc", "sghmc", "map"], seeds=[0, 1])


def test_table(table):
    assert table.groupby("backend").size().to_dict() == {
        "nested": 4,
        "hmc": 4,
        "sghmc": 4,
        "map": 2,
    }
    assert table["ok"].all()
    assert (table["seconds"] > 0).all()
    assert table.query("backend == 'map'")["temperature"].isna().all()
    for row in table.query("backend == 'nested'").itertuples():
        exact = PROBLEM.log_evidence(likelihood=row.temperature)
        assert row.log_evidence == pytest.approx(exact, abs=3 * row.log_evidence_error)
    cold = table.query("backend == 'sghmc' and temperature == 0.1 and seed == 1").iloc[0]
    alone = PROBLEM.fit("sghmc", temperature=bnnz.Temperature(likelihood=0.1), seed=1)
    assert cold["mse"] == alone.score(*TEST)["mse"]
    assert cold["kinetic_temperature"] == alone.diagnostics["kinetic_temperature"]


@pytest.mark.parametrize(
    ("tempering", "expected"),
    [("likelihood", [(0.1, 1)]), ("full", [(0.1, 0.1), (1, 1)]), ("prior", [(1, 0.1), (1, 1)])],
)
def test_one_nested_run_serves_where_it_can(tempering, expected, runs):
    assert len(sweep(tempering=tempering, backends=["nested"])) == 2
    assert [(s.target.likelihood_temperature, s.target.prior_temperature) for s in runs] == expected


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize(
    "backend",
    [
        bnnz.Nested(num_live=16, num_moves=1, num_steps=2),
        bnnz.SMC(num_particles=32, target_ess=0.5, num_leapfrog=3),
        bnnz.HMC(num_chains=2, num_draws=20, num_warmup=20),
        bnnz.SGHMC(num_chains=2, num_cycles=4, cycle_length=20, batch_size=10),
    ],
    ids=lambda backend: type(backend).__name__,
)
def test_ten_temperatures_by_five_seeds_compile_once(backend, compilations):
    sweep(temperatures=[0.5], backends=[backend])
    compilations.clear()
    assert len(sweep(temperatures=np.logspace(-2, 0, 10), backends=[backend], seeds=range(5))) == 50
    assert not compilations


def test_failures_are_kept_marked_and_warned_of_once():
    backends = {
        "hot": bnnz.SGHMC(learning_rate=100.0, num_cycles=5),
        "broken": bnnz.MAP(optimizer="sgd", learning_rate=100.0),
        "fine": "hmc",
    }
    with pytest.warns(bnnz.SamplingWarning, match="3 of 5 runs failed") as caught:
        table = sweep(backends=backends)
    assert len([w for w in caught if w.category is bnnz.SamplingWarning]) == 1
    assert table["ok"].tolist() == [False, False, False, True, True]
    assert table["warning"][:3].str.contains("Lower learning_rate").all()
    crosses = bnnz.plot.sweep(table, ax=new_axes()).lines[-1]
    assert (crosses.get_label(), list(crosses.get_xdata())) == ("failed a check", [0.1, 1.0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperatures": [1, 0]}, "temperature must be positive"),
        ({"temperatures": []}, "one or more"),
        ({"temperatures": 0.5}, "must be a list"),
        ({"seeds": [0, 0]}, "each once"),
        ({"tempering": "both"}, "'full', 'likelihood', 'prior'"),
        ({"backends": "hmc"}, "must be a list"),
        ({"backends": ["hmc", "sgmc"]}, "'sghmc'"),
        ({"backends": ["hmc", bnnz.HMC(num_draws=9)]}, "Name them in a dict"),
        ({"backends": ["hmc", bnnz.SGHMC(batch_size=999)]}, "batch_size"),
        ({"test": (TEST[0][:, :2], TEST[1])}, "rows of shape"),
        ({"test": TEST[0]}, "pair"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, message, runs):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**options)
    assert not runs


def test_an_error_that_ends_every_run_is_raised(monkeypatch):
    monkeypatch.setattr(worker, "run", lambda job, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep()


def test_a_directory_resumes_and_grows(runs, tmp_path):
    options = {"backends": [bnnz.Nested(num_live=400)], "directory": tmp_path}
    first = sweep(**options)
    more = sweep(temperatures=[0.1, 0.5, 1], **options)
    assert [job.target.prior_temperature for job in runs] == [0.1, 1, 0.5]
    pd.testing.assert_frame_equal(more.drop(1).reset_index(drop=True), first)
    with pytest.raises(ValueError, match="num_live was 400, and is now the default"):
        sweep(backends=["nested"], directory=tmp_path)


def test_sweep_plot(table):
    ax = new_axes()
    assert bnnz.plot.sweep(table, ax=ax) is ax
    lines = {line.get_label(): line for line in ax.lines}
    assert list(lines) == ["nested", "hmc", "sghmc", "MAP"]
    means = table.query("backend == 'hmc'").groupby("temperature")["log_density"].mean()
    np.testing.assert_allclose(lines["hmc"].get_ydata(), means)
    assert len(ax.collections) == 3
    assert (ax.get_xlabel(), ax.get_xscale()) == ("Likelihood temperature", "log")
    with pytest.raises(ValueError, match="'mse'"):
        bnnz.plot.sweep(table, score="rmse")


def test_thermometer_plot():
    result = PROBLEM.fit("sghmc", temperature=0.1)
    ax = bnnz.plot.thermometers(result, ax=new_axes())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["w", "overall"]
    assert np.mean(ax.lines[0].get_xdata()) == pytest.approx(
        result.diagnostics["kinetic_temperature"] / 0.1
    )
    assert not bnnz.plot.thermometers(PROBLEM.fit("hmc"), ax=new_axes()).patches
    with pytest.raises(ValueError, match="'sghmc' or 'hmc'"):
        bnnz.plot.thermometers(PROBLEM.fit("map"))
