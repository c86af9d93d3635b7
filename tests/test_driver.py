"""Threads, seeds, progress, interrupts, and what importing and fitting leave alone."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import bnnz
from bnnz._backends.evidence.nested.replicates import Replicates
from bnnz._running import driver
from tests.problems import Conjugate, assert_identical, fit
from tests.quick import QUICK

PROBLEM = Conjugate()
SMALL = [bnnz.Nested(num_live=101), bnnz.SMC(num_particles=256)]


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("backend", ["hmc", "sghmc", "map"])
def test_a_chain_is_the_same_with_a_bar_and_in_silence(backend, capsys):
    silent = PROBLEM.fit(QUICK[backend])
    assert capsys.readouterr() == ("", "")
    assert_identical(PROBLEM.fit(QUICK[backend], progress=True), silent)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("backend", SMALL, ids=str)
def test_the_seed_alone_fixes_the_result(backend, monkeypatch, capsys):
    first = PROBLEM.fit(backend, seed=3)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(driver, "num_cores", lambda: 1)
    second = PROBLEM.fit(backend, seed=3, progress=True)
    assert "100%" in (bar := capsys.readouterr().err)
    assert "left" in bar
    assert first.log_evidence == second.log_evidence != PROBLEM.fit(backend, seed=4).log_evidence
    np.testing.assert_array_equal(first.draws["w"], second.draws["w"])


@pytest.mark.parametrize("backend", SMALL, ids=str)
def test_new_data_and_seeds_compile_nothing(backend, compilations):
    PROBLEM.fit(backend).score(PROBLEM.test_x, PROBLEM.test_y)
    compilations.clear()
    result = fit(PROBLEM.model, PROBLEM.x[::-1], PROBLEM.y[::-1] + 0.1, backend=backend, seed=1)
    result.score(PROBLEM.test_x + 1, PROBLEM.test_y)
    assert not compilations


def test_the_cores_are_those_that_joblib_allows(monkeypatch):
    """joblib reads a container's quota, and this variable stands for one."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert driver.num_cores() == 1


def test_the_compilation_counter_counts(compilations):
    Conjugate(num_rows=7).fit(SMALL[0])
    assert compilations


def test_replicates_run_side_by_side(monkeypatch):
    """Each replicate's third step waits for the other's, which only two threads can satisfy."""
    meeting, advance = threading.Barrier(2, timeout=60), Replicates.advance

    def meet_and_advance(self, state):
        if len(state.dead) == 2:
            meeting.wait()
        return advance(self, state)

    monkeypatch.setattr(Replicates, "advance", meet_and_advance)
    monkeypatch.setattr(driver, "num_cores", lambda: 2)
    PROBLEM.fit(SMALL[0])
    assert not meeting.broken


ENDLESS = """
import bnnz, signal
from bnnz._backends.evidence.nested.replicates import Replicates as Sampler

signal.signal(signal.SIGINT, signal.default_int_handler)
advance = Sampler.advance

def stand_still(self, state):
    advance(self, state)
    print("running", flush=True)
    return state

Sampler.advance = stand_still
try:
    bnnz.fit(bnnz.MLP((), prior=bnnz.NormalPrior()), [1.0, 2, 4], [1.0, 3, 2], progress=False)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_a_run_that_would_never_end():
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert "running" in child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert "interrupted" in child.communicate(timeout=60)[0]
        finally:
            child.kill()


def test_import_changes_no_settings():
    script = """
import sys, jax, pandas
before = dict(jax.config.values), pandas.get_option("plotting.backend")
import bnnz
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert pandas.get_option("plotting.backend") == before[1]
jax.config.update("jax_num_cpu_devices", 3)  # an error once the backend has started
assert not {"anesthetic", "arviz", "flax", "matplotlib.pyplot", "sklearn"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
