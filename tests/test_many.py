"""`fit_many` within one process. test_processes.py has real workers."""

import os
import pickle
import shutil
import weakref
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bnnz
from bnnz._running import directory, job
from bnnz._running.pool import scheduler
from bnnz._running.pool.pools import Pool
from bnnz._running.pool.worker import Reply
from tests.problems import Conjugate, assert_identical, fit, fit_many

PROBLEM = Conjugate()
QUICK = bnnz.MAP(num_steps=3000)
DIVERGES = bnnz.MAP(optimizer="sgd", learning_rate=100.0)
JOBS = {seed: PROBLEM.job(QUICK, seed=seed) for seed in (2, 0, 1)}
pytestmark = pytest.mark.usefixtures("runs")


@pytest.mark.parametrize("stored", [False, True])
def test_each_result_is_that_of_fit(stored, tmp_path, capsys):
    jobs = JOBS | {"cold": PROBLEM.job("smc", temperature=0.5, standardize=True, progress=True)}
    results = fit_many(jobs, directory=tmp_path / "new" if stored else None)
    assert capsys.readouterr() == ("", "")
    assert list(results) == list(results.seconds) == [2, 0, 1, "cold"]
    assert not results.failures
    for name, keywords in jobs.items():
        assert_identical(results[name], fit(**keywords))
    assert_identical(pickle.loads(pickle.dumps(results))[0], results[0])
    assert not fit_many({})


def test_jobs_with_equal_inputs_hold_them_once(runs):
    copied, whitened = JOBS[0] | {"x": PROBLEM.x.copy()}, JOBS[0] | {"standardize": True}
    fit_many({"first": JOBS[1], "copied": copied, "whitened": whitened})
    inputs = {(run.seed, run.encoding.x.scale is None): run.target.x for run in runs}
    assert inputs[1, True] is inputs[0, True]
    assert not np.array_equal(inputs[0, True], inputs[0, False])


def test_finished_jobs_are_never_redone_and_load_lazily(runs, tmp_path, monkeypatch):
    first = fit_many(JOBS, directory=tmp_path)
    loaded, read = [], directory.storage.read_run
    monkeypatch.setattr(
        directory.storage, "read_run", lambda path: loaded.append(path) or read(path)
    )
    second = fit_many(JOBS | {7: PROBLEM.job(QUICK, seed=7)}, directory=str(tmp_path))
    assert [run.seed for run in runs] == [2, 0, 1, 7]
    assert second.seconds[1] == first.seconds[1]
    assert 1 in second
    assert "4 finished" in repr(second)
    assert not loaded
    result = second[1]
    assert second[1] is result
    assert (len(loaded), result.seed) == (1, 1)
    reference = weakref.ref(result)
    del result
    assert reference() is None
    assert not list(tmp_path.rglob("*.checkpoint"))
    files = [bnnz.load(path, model=PROBLEM.model) for path in tmp_path.glob("*.bnnz")]
    assert sorted(result.seed for result in files) == [0, 1, 2, 7]


def test_another_job_of_the_same_name_is_refused(runs, tmp_path):
    fit_many(JOBS, directory=tmp_path)
    for change, message in [
        ({"seed": 5}, "seed was 1, and is now 5"),
        ({"y": PROBLEM.y + 1}, "y differs"),
        ({"model": Conjugate(prior_sd=2.0001).model}, "code or captured values"),
    ]:
        with pytest.raises(ValueError, match=f"Job 1: .*another job of this name: .*{message}"):
            fit_many({"new": JOBS[0], 1: JOBS[1] | change}, directory=tmp_path)
    assert len(runs) == 3


def test_results_outlast_an_upgrade(runs, tmp_path, monkeypatch):
    """The digest of a model's code may change with JAX, so then its values are compared."""
    fit_many(JOBS, directory=tmp_path)
    monkeypatch.setitem(job._versions(), "the version of jax", "99")
    monkeypatch.setattr(job, "code_digest", lambda target: "another")
    assert len(fit_many(JOBS, directory=tmp_path)) == len(runs) == 3

    def clamped(x, y=None):
        """The same at the posterior, and another elsewhere."""
        w = numpyro.sample("w", dist.Normal(0, 2.0).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ jnp.clip(w, centre - 1, centre + 1), 0.5), obs=y)

    centre = PROBLEM.posterior()[0]
    for model, part in [
        (Conjugate(prior_sd=3.0).model, "prior"),
        (clamped, "name: its likelihood"),
    ]:
        with pytest.raises(ValueError, match=f"{part} differs"):
            fit_many({1: JOBS[1] | {"model": model}}, directory=tmp_path)


def test_a_model_changed_later_leaves_its_draws_readable(tmp_path):
    problem = Conjugate()
    results = fit_many({0: problem.job(QUICK)}, directory=tmp_path)
    problem.prior_sd = 5.0
    np.testing.assert_equal(results[0]._outcome.points, fit(**JOBS[0])._outcome.points)
    with pytest.raises(ValueError, match="Restore that variable"):
        results[0].predict(PROBLEM.x[:2]).sample(1)


def test_a_directory_that_has_moved_says_so(tmp_path):
    results = fit_many({"a": JOBS[0]}, directory=tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(FileNotFoundError, match=r"job 'a' .*old.* moved or deleted"):
        results["a"]


def test_a_replaced_file_does_not_pass_for_the_old_result(tmp_path):
    old = fit_many({"a": JOBS[0]}, directory=tmp_path)
    next(tmp_path.glob("*.bnnz")).unlink()
    fit_many({"a": JOBS[1]}, directory=tmp_path)
    with pytest.raises(ValueError, match="seed was 1"):
        old["a"]


def test_an_unusable_checkpoint_of_the_directorys_own_is_replaced(tmp_path):
    folder = directory.Directory(tmp_path)
    folder.create()
    folder.checkpoint(0, job.make_job(**JOBS[0])).write_text("damaged")
    assert_identical(fit_many(JOBS, directory=tmp_path)[0], fit(**JOBS[0]))
    assert not list(tmp_path.rglob("*.checkpoint"))


@pytest.mark.filterwarnings("error:Job")
def test_a_changed_job_says_that_it_starts_again(tmp_path):
    folder = directory.Directory(tmp_path)
    folder.create()
    old = folder.checkpoint("a", job.make_job(**JOBS[0]))
    fit(**JOBS[0], checkpoint=old)
    content = old.read_bytes()
    with pytest.warns(UserWarning, match="Job 'a' starts again") as caught:
        new = folder.checkpoint("a", job.make_job(**JOBS[1]))
    assert caught[0].filename == __file__
    fit(**JOBS[1], checkpoint=new)
    assert folder.checkpoint("a", job.make_job(**JOBS[0])).read_bytes() == content
    with pytest.warns(UserWarning, match="Job 'a' starts again"):
        assert fit_many({"a": JOBS[2]}, directory=tmp_path)["a"].seed == 2


@pytest.mark.parametrize("threads", [False, True])
def test_a_failure_loses_no_other_job_and_is_tried_again(threads, runs, tmp_path):
    jobs = {"bad": PROBLEM.job(DIVERGES), **JOBS, "rough": PROBLEM.job(bnnz.MAP(num_steps=2))}
    for _ in range(2):
        with ThreadPoolExecutor(2) as pool, pytest.warns(bnnz.SamplingWarning) as caught:
            results = fit_many(jobs, directory=tmp_path, executor=pool if threads else None)
        assert "1 of 5 fits gave no result: 'bad'" in str(caught[0].message)
        assert "1 of 5 fits failed their own checks: 'rough'" in str(caught[0].message)
        assert list(results) == [2, 0, 1, "rough"]
        assert isinstance(results.failures["bad"], bnnz.SamplingError)
        with pytest.raises(KeyError, match="Lower learning_rate"):
            results["bad"]
    assert len(runs) == 6


def test_a_full_disk_loses_no_result(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(directory.filelock.FileLock, "acquire", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        results = fit_many(JOBS, directory=tmp_path)
    assert [result.seed for result in results.values()] == [2, 0, 1]


def test_an_executor_that_breaks_loses_no_finished_job():
    class Breaks(Executor):
        submitted = 0

        def submit(self, function, *arguments):
            self.submitted += 1
            if self.submitted == 3:
                raise RuntimeError("shut down")
            future = Future()
            future.set_result(function(*arguments)) if self.submitted == 1 else future.cancel()
            return future

    with pytest.warns(bnnz.SamplingWarning, match="2 of 3 fits gave no result"):
        assert list(fit_many(JOBS, executor=Breaks())) == [2]


def test_jaxs_settings_reach_the_worker():
    with ThreadPoolExecutor(1) as pool, jax.enable_x64(True):
        assert fit_many({0: JOBS[0]}, executor=pool)[0].draws["w"].dtype == np.float64


SETS = [frozenset([number]) for number in range(3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": [JOBS[0]]}, "dict of fit's keywords by name"),
        ({"jobs": JOBS | {"a": (PROBLEM.model, 1, 2)}}, "Job 'a': .*with model, x and y"),
        ({"jobs": JOBS | {"a": {"model": PROBLEM.model}}}, "Job 'a': missing .*'x'"),
        ({"jobs": JOBS | {"a": PROBLEM.job("map", sed=1)}}, "Job 'a': .*'sed'.*seed"),
        ({"jobs": JOBS | {"a": PROBLEM.job("map", y=PROBLEM.y * np.nan)}}, "Job 'a': y"),
        ({"jobs": JOBS | {"a": PROBLEM.job(bnnz.MAP(batch_size=99))}}, "Job 'a': batch_size"),
        ({"jobs": JOBS | {object(): JOBS[0]}}, "name must be text"),
        (
            {"jobs": {0: JOBS[0] | {"x": pd.DataFrame(PROBLEM.x, None, SETS)}}},
            "cannot be saved",
        ),
        ({"jobs": {k: JOBS[k] | {"checkpoint": "same"} for k in JOBS}}, "also that of job 2"),
        ({"executor": 4}, "executor must be"),
        ({"executor": ThreadPoolExecutor}, "executor must be"),
        ({"directory": 4}, "directory must be"),
        ({"directory": __file__}, "is a file"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, message, runs, tmp_path):
    with pytest.raises((TypeError, ValueError, NotADirectoryError), match=message):
        fit_many(**{"jobs": JOBS, "directory": tmp_path} | options)
    assert not runs


def test_odd_names_get_separate_files_inside_the_directory(tmp_path):
    names = ["a/b", "a b", "../up", "..", "/root", "", "é", "e\u0301", "E", "e", "nul", "x" * 999]
    names += ["x" * 1000, "1", 1, (1,), ("a", "b"), "\0*?", "\ud800", "网络"]
    jobs = {name: PROBLEM.job(QUICK, seed=seed) for seed, name in enumerate(names)}
    results = fit_many(jobs, directory=tmp_path / "runs")
    assert [results[name].seed for name in names] == list(range(len(names)))
    assert os.listdir(tmp_path) == ["runs"]
    assert len({path.name.lower() for path in (tmp_path / "runs").glob("*.bnnz")}) == len(names)


@given(st.lists(st.text() | st.integers() | st.tuples(st.text(), st.integers()), unique=True))
def test_file_names_are_safe_and_distinct(names):
    stems = {directory._stem(name) for name in names}
    assert len(stems) == len(names)
    assert all(
        stem.isascii() and stem.replace("-", "").replace("_", "").isalnum() for stem in stems
    )


def test_a_directory_of_the_first_format_resumes(runs):
    """The files' names and descriptions must mean the same to every later release."""
    x = np.arange(12.0).reshape(6, 2) ** 0.5
    keywords = {"model": bnnz.MLP((2,)), "x": x, "y": x[:, 0] ** 2, "backend": QUICK, "seed": 1}
    folder = os.path.join(os.path.dirname(__file__), "data", "directory_1")
    assert fit_many({("Net", 1): keywords}, directory=folder)["Net", 1].dimension == 14
    assert not runs


def test_a_directory_of_the_second_format_resumes_your_own_model(runs):
    folder = os.path.join(os.path.dirname(__file__), "data", "directory_2")
    assert fit_many({"own": JOBS[1]}, directory=folder)["own"].dimension == 3
    assert not runs


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 4), st.randoms())
def test_a_worker_leaves_a_shape_only_when_it_is_used_up(shapes, num_workers, random):
    waiting, history, running = dict(enumerate(shapes)), {}, []

    class Simulated(Pool):
        def slots(self):
            return list(range(num_workers))

        def submit(self, slot, name, witness):
            last = history.get(slot)
            assert shapes[name] == last or last not in waiting.values()
            unclaimed = set(waiting.values()) - set(history.values())
            assert shapes[name] in (last, *unclaimed) or not unclaimed
            history[slot] = waiting.pop(name)
            running.append((slot, future := Future()))
            return future

        def reply(self, future):
            return Reply(bnnz.SamplingError("over"), worker=str(future.result()))

    def finish_one(timeout):
        slot, future = running.pop(random.randrange(len(running)))
        future.set_result(slot)
        return slot

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_shape", shapes.__getitem__)
        schedule = scheduler._Scheduler({name: name for name in waiting}, None, Simulated())
        schedule.done = type("Queue", (), {"get": staticmethod(finish_one), "put": id})()
        ends = [(ended.name, str(ended.error)) for ended in schedule.run()]
    assert sorted(ends) == [(name, "over") for name in range(len(shapes))]


def test_a_directory_holds_large_data_once_and_a_saved_file_is_whole(runs, tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 40))
    job = {"model": bnnz.MLP(()), "x": x, "y": x[:, 0] + x[:, 1] ** 2, "backend": "map"}
    results = fit_many({seed: job | {"seed": seed} for seed in range(3)}, directory=tmp_path / "a")
    folder = (tmp_path / "a").rename(tmp_path / "b")
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 1.4 * x.size * 4
    (loaded := bnnz.load(first := min(folder.glob("*.bnnz")))).save(tmp_path / "whole")
    shutil.rmtree(folder / "data")
    assert_identical(bnnz.load(tmp_path / "whole"), loaded)
    assert list(results) == [0, 1, 2]
    with pytest.raises(FileNotFoundError, match="Copy the folder 'data'"):
        bnnz.load(first)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 1000)])
def test_the_same_call_restores_shared_data(damage, runs, tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 40))
    jobs = {0: {"model": bnnz.MLP(()), "x": x, "y": x[:, 0] + x[:, 1] ** 2, "backend": "map"}}
    result = fit_many(jobs, directory=tmp_path)[0]
    damage(*(tmp_path / "data").iterdir())
    fit_many(jobs, directory=tmp_path)
    assert_identical(bnnz.load(*tmp_path.glob("*.bnnz")), result)
    assert len(runs) == 1


def test_a_new_job_restores_shared_data_that_were_cut_short(runs, tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 40))
    job = {"model": bnnz.MLP(()), "x": x, "y": x[:, 0] + x[:, 1] ** 2, "backend": "map"}
    fit_many({"first": job}, directory=tmp_path)
    (data,) = (tmp_path / "data").iterdir()
    data.write_bytes(data.read_bytes()[:1000])
    second = fit_many({"second": job}, directory=tmp_path)["second"]
    for path in tmp_path.glob("*.bnnz"):
        assert_identical(bnnz.load(path), second)
    bnnz.load(path).save(path)
    with pytest.raises(ValueError, match="written by `save`"):
        fit_many({"first": job, "second": job}, directory=tmp_path)
