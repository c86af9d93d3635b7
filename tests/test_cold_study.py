"""The cold-posterior study's script, in miniature."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import bnnz
import cold_fashion
import cold_posterior
from bnnz._running.pool import worker
from boston.tables import RESULTS
from cold import runs as cold_runs
from cold.experiments import EXPERIMENTS
from cold.presets import PRESETS
from tests.quick import shrink

SMALL = PRESETS["small"]
BRIEF = {"num_train": 16, "num_test": 16, "batch_size": 8, "num_burn_in": 1, "num_draws": 2}
BRIEF |= {"epochs_per_cycle": 1, "temperatures": (1, 0.1), "seeds": (0,), "shrink": 1}
RESNET = SMALL.cifar10.but(**BRIEF).with_network(width=2)
LSTM = SMALL.imdb.but(**BRIEF).with_network(num_words=9, embedding_size=2, lstm_size=2)
TINY = SMALL._replace(
    cifar10=RESNET,
    imdb=LSTM,
    hypotheses=RESNET,
    cold=0.1,
    batch_sizes=(8, 16),
    most_draws=2,
    num_teachers=1,
)
ROWS = {"cifar10": 3, "imdb": 3, "simulation": 4, "bias": 12, "batches": 4, "draws": 4}
ROWS |= {"likelihood": 4, "priors": 12, "starts": 2}


@pytest.fixture
def study(tmp_path, monkeypatch, runs):
    rng, y = np.random.default_rng(0), np.arange(16) % 2
    data = {"cifar10": rng.random((16, 8, 8, 3)), "imdb": rng.integers(9, size=(16, 12))}
    monkeypatch.setattr(cold_runs, "_subsets", lambda name, *_: ((data[name], y),) * 2)
    yield cold_runs.Study(tmp_path / "fits")
    pyplot.close("all")


def run(name, study):
    assert not cold_posterior.run([name], study, TINY, study.directory.parent)
    table = pd.read_csv(study.directory.parent / f"cold_{name}.csv")
    assert len(table) == ROWS[name]
    assert np.isfinite(table["cross_entropy"]).all()
    assert (study.directory.parent / f"cold_{name}.png").exists()


@pytest.mark.end_to_end
def test_experiments_share_their_runs(study, runs):
    run("cifar10", study)
    assert len(runs) == 3
    run("starts", study)  # of whose three runs, only that from a draw is new
    assert len(runs) == 4
    assert runs[-1].target.start


@pytest.mark.end_to_end
@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_the_fashion_study_has_the_columns_of_its_stored_table(study, monkeypatch, runs):
    shrink(monkeypatch.setattr)
    monkeypatch.setattr(cold_fashion, "PRIORS", {"He": cold_fashion.HE})
    data = np.random.default_rng(0).random((1024, 4)), np.arange(1024) % 3
    table = cold_fashion.tabulate(study, data, data)
    assert [bool(job.target.start) for job in runs] == [False] * 5 + [True] * 10 + [False] * 4
    stored = pd.read_csv(RESULTS / "cold_fashion.csv")
    assert [*table] == [*stored] == [*pd.read_csv(RESULTS / "cold_cifar10.csv"), "prior"]
    assert list(table["backend"]) == ["SGHMC"] * 5 + ["MAP"] * 4 + ["MAP ensemble"]
    assert np.isfinite(table["cross_entropy"]).all()
    assert len(cold_fashion.draw(table).axes[0].lines) == 2


def test_a_failed_fit_stops_no_later_experiment(study, monkeypatch):
    monkeypatch.setattr(worker, "run", lambda job, **options: 1 / 0)
    assert cold_posterior.run(["starts", "imdb"], study, TINY, study.directory.parent)
    table = pd.read_csv(study.directory.parent / "cold_imdb.csv")
    assert list(table["failed"]) == ["no result"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment(name, study, monkeypatch):
    if name == "bias":
        shrink(monkeypatch.setattr)
    run(name, study)


def test_the_paper_preset_has_the_papers_settings():
    for problem, epochs, first in zip(PRESETS["paper"], (1500, 500), (150, 50), strict=False):
        sampler = problem.sghmc()
        cycle = sampler.cycle_length * sampler.batch_size / problem.num_train
        assert cycle * sampler.num_burn_in == pytest.approx(first, abs=0.01)
        assert cycle * (sampler.num_burn_in + sampler.num_cycles) == pytest.approx(epochs, abs=0.1)
        assert (sampler.learning_rate, problem.network.prior) == (0.1, bnnz.NormalPrior())
