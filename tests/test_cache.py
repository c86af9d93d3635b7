"""Compiled code: how much of it is kept, and JAX's cache on the disk."""

import dataclasses
import gc
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import bnnz
from bnnz._compile import cache, options
from bnnz._core.child import child_environment
from bnnz._running.preparation import prepare
from tests.problems import Conjugate, assert_identical

QUICK = bnnz.MAP(num_steps=3000)


def live_executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.fixture
def two_programs(monkeypatch):
    """A cache of two programs, in place of the sixteen that would take long to fill."""
    monkeypatch.setattr(cache, "MOST_PROGRAMS", 2)


def test_old_programs_and_their_code_are_let_go(two_programs):
    # The count is of the whole process, so the code of earlier tests must go first.
    cache.clear()
    jax.clear_caches()
    counts, programs = [], []
    for num_rows in range(2, 8):  # too few to be padded
        problem = Conjugate(num_rows=num_rows)
        result = problem.fit(QUICK)
        result.score(problem.x, problem.y)
        counts.append(live_executables())
        programs.append(result._target.program)
    assert len(set(counts[2:])) == 1
    assert list(cache._kept) == programs[-2:]


def test_fewer_large_programs_are_kept():
    @cache.jit()
    def double(program, array):
        return 2 * array

    small = prepare(bnnz.MLP(()), [1.0, 2.0], [1.0, 3.0], None)[0].program
    for size, kept in ((small.num_equations, 16), (40_000, 2), (10**6, 1)):
        for number in range(17):
            program = dataclasses.replace(small, digest=f"{size} {number}", num_equations=size)
            assert double(program, 1) == 2
        assert sum(program.digest.startswith(f"{size} ") for program in cache._kept) == kept


def test_a_result_outlives_its_code(two_programs):
    problem = Conjugate(num_rows=11)
    result = problem.fit(QUICK)
    mean = result.predict(problem.x).mean
    cache.clear()
    np.testing.assert_array_equal(result.predict(problem.x).mean, mean)
    assert_identical(problem.fit(QUICK), result)


def test_one_programs_shapes_are_bounded_too(compilations):
    @cache.jit()
    def total(target, array):
        return array.sum()

    cache.clear()
    options.probe()  # which compiles once itself
    target, before = prepare(bnnz.MLP(()), [1.0, 2.0], [1.0, 3.0], None)[0], live_executables()
    assert [float(total(target, np.ones(size))) for size in range(24)] == list(range(24))
    assert live_executables() - before <= cache.MOST_VARIANTS < 24
    compilations.clear()
    total(target, np.zeros(23))
    assert not compilations


SECOND_PROCESS = """
import jax, bnnz
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
backend = bnnz.SMC(num_particles=32, target_ess=0.5)
result = bnnz.fit(bnnz.MLP(()), [1.0, 2, 4], [1.0, 3, 2], backend=backend, progress=False)
print(result.log_evidence, events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.end_to_end
def test_a_second_process_finds_all_its_code_on_the_disk(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    command = [sys.executable, "-W", "ignore", "-c", SECOND_PROCESS]
    first, second = (
        subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
        for _ in range(2)
    )
    assert int(first[2]) > 0
    assert second == [first[0], str(int(first[1]) + int(first[2])), "0"]


def test_workers_share_the_cache_on_the_disk(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    found = child_environment("cpu")["JAX_COMPILATION_CACHE_DIR"]
    assert found == jax.config.jax_compilation_cache_dir
