"""Real processes: workers, kills, a Dask cluster, and two callers on one directory."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import bnnz
from bnnz._core import archive
from bnnz._running import checkpoint, driver
from bnnz._running.packing import unpack
from bnnz._running.pool import scheduler
from tests.problems import Conjugate, assert_identical, fit, fit_many

pytestmark = pytest.mark.end_to_end

PROBLEM = Conjugate()
QUICK = bnnz.MAP(num_steps=3000)
LONG = bnnz.MAP(num_steps=3_000_000)  # some seconds, with little to compile
JOBS = {seed: PROBLEM.job(QUICK, seed=seed) for seed in range(4)}
PRELUDE = """
import os, sys, bnnz
from tests.test_processes import *
checkpoint._INTERVAL, driver.num_cores = 0.1, lambda: 2
"""


@functools.cache
def long_result(seed):
    return PROBLEM.fit(LONG, seed=seed)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(driver, "num_cores", lambda: 2)


@contextlib.contextmanager
def script(text, folder):
    """Run a file with no main guard, in `folder`."""
    path = folder / f"script{len(list(folder.glob('*.py')))}.py"
    path.write_text(PRELUDE + text)
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    with subprocess.Popen([sys.executable, path], stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def rounds_in(path):
    """The states in a checkpoint: those of the finished rounds, and then the current one's."""
    try:
        return [
            unpack(packed, ["bnnz", "optax"])
            for packed in archive.read(path, "bnnz checkpoint", 1)["rounds"]
        ]
    except FileNotFoundError:
        return [()]


def under_way(folder):
    return [path for path in folder.rglob("*.checkpoint") if any(rounds_in(path)[-1])]


def test_kill_9_in_mid_run_then_an_identical_result(tmp_path):
    backend, path = bnnz.SMC(num_particles=64, target_ess=0.9999), tmp_path / "run.checkpoint"
    with script(f"PROBLEM.fit(bnnz.{backend}, checkpoint='run.checkpoint')", tmp_path) as process:
        wait_for(lambda: len(rounds := rounds_in(path)) == 2 and all(rounds[1] or [None]))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert len(rounds_in(path)) == 2
    assert_identical(PROBLEM.fit(backend, checkpoint=path), PROBLEM.fit(backend))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "ctrl-c"])
def test_a_stopped_study_leaves_no_worker_and_resumes(stop, tmp_path, runs):
    text = """
signal.signal(signal.SIGINT, signal.default_int_handler)
endless = bnnz.MAP(num_steps=10**9)
jobs = {0: JOBS[0], 1: PROBLEM.job(endless), 2: PROBLEM.job(endless, seed=1)}
fit_many(jobs, directory="runs")
"""
    with script(text, tmp_path) as process:
        wait_for(lambda: list(tmp_path.glob("runs/*.bnnz")) and len(under_way(tmp_path)) == 2)
        workers = psutil.Process(process.pid).children()
        process.send_signal(stop)
        process.wait(60)
    assert len(workers) == 2
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))
    assert_identical(fit_many({0: JOBS[0]}, directory=tmp_path / "runs")[0], fit(**JOBS[0]))
    assert not runs
    assert len(under_way(tmp_path)) == 2


def test_a_killed_worker_is_replaced_and_its_job_resumes(tmp_path):
    home = os.getpid()

    def eager(x, y=None):
        if os.getpid() != home:
            checkpoint._INTERVAL = 0.05
        PROBLEM.model(x, y)

    jobs = {seed: PROBLEM.job(LONG, model=eager, seed=seed) for seed in range(2)}
    before = psutil.Process().children()
    with ThreadPoolExecutor(1) as caller:
        study = caller.submit(fit_many, jobs, directory=tmp_path)
        wait_for(lambda: under_way(tmp_path))
        for worker in set(psutil.Process().children()) - set(before):
            worker.kill()
        assert not study.done()
        for seed in jobs:
            assert_identical(study.result()[seed], long_result(seed))
    assert psutil.Process().children() == before


def test_a_job_that_kills_its_workers_loses_no_other():
    home = os.getpid()

    def deadly(x, y=None):
        if os.getpid() != home:
            os.kill(os.getpid(), signal.SIGKILL)
        PROBLEM.model(x, y)

    with pytest.warns(bnnz.SamplingWarning, match="'deadly'.*ended with status -9"):
        results = fit_many({"deadly": PROBLEM.job(QUICK, model=deadly), **JOBS})
    for name, keywords in JOBS.items():
        assert_identical(results[name], fit(**keywords))


def by_name(x, y=None):
    """A worker imports this function, and with it the module's own `PROBLEM`."""
    PROBLEM.model(x, y)


def test_models_that_cannot_travel_run_in_the_caller(monkeypatch):
    lock, model = threading.Lock(), PROBLEM.model

    def locked(x, y=None):
        with lock:
            model(x, y)

    monkeypatch.setitem(globals(), "PROBLEM", Conjugate(prior_sd=0.1))
    jobs = {
        "locked": PROBLEM.job(QUICK, model=locked),
        "changed": PROBLEM.job(QUICK, model=by_name),
    }
    for name, result in fit_many(jobs).items():
        assert_identical(result, fit(**jobs[name]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forking_process_pool_does_not_deadlock():
    expected = {name: fit(**keywords) for name, keywords in JOBS.items()}
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = fit_many(JOBS, executor=pool)
    for name, result in expected.items():
        assert_identical(results[name], result)


def test_two_processes_share_a_directory(tmp_path):
    """Each waits for the other to be at work, and the model is the script's own."""
    text = """
from bnnz._running.pool import worker
driver.num_cores, run = lambda: 1, worker.run

def announce(job, **options):
    print(job.seed, flush=True)
    Path(f"{os.getpid()}.began").touch()
    wait_for(lambda: len(list(Path().glob("*.began"))) == 2)
    return run(job, **options)

worker.run = announce
results = fit_many({seed: PROBLEM.job(QUICK, seed=seed) for seed in range(30)}, directory="runs")
assert [result.seed for result in results.values()] == list(range(30))
"""
    with script(text, tmp_path) as first, script(text, tmp_path) as second:
        shares = [process.communicate(timeout=180)[0].split() for process in (first, second)]
    assert first.returncode == second.returncode == 0
    assert all(shares)
    assert sorted(map(int, shares[0] + shares[1])) == list(range(30))
    for path in tmp_path.glob("runs/*.bnnz"):
        result = bnnz.load(path, model=PROBLEM.model)
        assert_identical(result, PROBLEM.fit(QUICK, seed=result.seed))


def test_a_script_with_no_guard_and_a_model_of_its_own(tmp_path):
    text = """
import numpyro, numpyro.distributions as dist
print("begun")
scale = 3.0

def model(x, y=None):
    print("traced")
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, scale))), obs=y)

from bnnz._running.pool import worker
worker.run = None  # so this process cannot run a job
jobs = {y: dict(model=model, x=[0.0], y=[y], backend="map") for y in (1.0, 2.0)}
print(*(f"{result.draws['m'][0]:.3f}" for result in fit_many(jobs).values()))
"""
    with script(text, tmp_path) as process:
        lines = process.communicate(timeout=180)[0].splitlines()
    assert (lines.count("begun"), lines[-1]) == (1, "0.900 1.800")


def hide_the_disk():
    """Make a worker blind to the caller's directory, and note each job that it begins."""
    from bnnz._running.pool import worker

    run, exists = worker.run, Path.exists
    Path.exists = lambda path, **options: (
        ".unfinished" not in path.parts and exists(path, **options)
    )

    def note(job, **options):
        import distributed

        distributed.get_worker().log_event("begun", (os.getpid(), job.seed, bool(job.checkpoint)))
        return run(job, **options)

    worker.run = note


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    from distributed import Client, LocalCluster

    jobs = {seed: PROBLEM.job(LONG, seed=seed) for seed in range(3)}
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, local_directory=tmp_path / "dask", **options) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as caller,
    ):
        client.run(hide_the_disk)
        study = caller.submit(fit_many, jobs, directory=tmp_path / "runs", executor=client)
        victim, seed, _ = wait_for(lambda: client.get_events("begun"))[0][1]
        os.kill(victim, signal.SIGKILL)
        assert not list(tmp_path.glob(f"runs/{seed}_*.bnnz"))
        results = study.result(300)
        assert not any(event[2] for _, event in client.get_events("begun"))
    for seed in jobs:
        assert_identical(results[seed], long_result(seed))


@pytest.mark.parametrize("kind", ["dask", "threads"])
def test_ctrl_c_stops_the_jobs_of_an_executor(kind, tmp_path, monkeypatch):
    """The one worker can take the next job only once it has given up the endless one."""
    from distributed import Client

    def press_ctrl_c(*_):
        wait_for(lambda: under_way(tmp_path))
        raise KeyboardInterrupt

    local = {"processes": False, "n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    local |= {"protocol": "tcp://", "host": "127.0.0.1"}
    with Client(**local) if kind == "dask" else ThreadPoolExecutor(1) as executor:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(scheduler._Scheduler, "_drain", press_ctrl_c)
            endless = PROBLEM.job(bnnz.MAP(num_steps=10**9))
            fit_many({"endless": endless}, directory=tmp_path, executor=executor)
        assert executor.submit(abs, -1).result(timeout=60) == 1
        assert_identical(fit_many({0: JOBS[0]}, executor=executor)[0], fit(**JOBS[0]))
