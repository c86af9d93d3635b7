"""The path that an accelerator takes, on the CPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bnnz
from bnnz._backends.chains.sghmc import run
from bnnz._compile import cache, options
from bnnz._kernels import langevin, population
from bnnz._running.preparation import prepare
from tests.problems import Conjugate, assert_evidence, fit
from tests.quick import QUICK

PROBLEM = Conjugate()
TARGET = prepare(PROBLEM.model, PROBLEM.x, PROBLEM.y, None)[0]


@pytest.fixture
def group_sizes(monkeypatch):
    """Take an accelerator's path, and list the size of each group of replicates."""
    sizes, group_size = [], population.group_size
    monkeypatch.setattr(
        population, "group_size", lambda *a, **k: sizes.append(group_size(*a, **k)) or sizes[-1]
    )
    for module in (population, langevin):
        monkeypatch.setattr(module, "on_accelerator", lambda: True)
    return sizes


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        (bnnz.SMC(num_particles=256), 4),
        (bnnz.HMC(num_warmup=300, num_draws=300), 4),
        (bnnz.SGHMC(cycle_length=110), 4),
        (bnnz.MCLMC(), 8),
    ],
    ids=lambda value: type(value).__name__,
)
def test_replicates_run_as_one_program(backend, size, group_sizes):
    result = PROBLEM.fit(backend)
    assert set(group_sizes) == {size}
    mean, covariance = PROBLEM.posterior()
    sd, draws = np.diag(covariance) ** 0.5, result.draws["w"]
    # Four errors of the 200 independent draws that each has at least.
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=4 / 200**0.5)
    np.testing.assert_allclose(draws.std(axis=0) / sd, 1, atol=4 / 400**0.5)
    if result.log_evidence is not None:
        assert_evidence(result, PROBLEM.log_evidence())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("preconditioner", ["frozen", "directions"])
def test_a_chain_takes_the_same_course_in_a_group_as_alone(preconditioner, request, monkeypatch):
    """One chain repeats a stretch, and so finishes after the others."""
    settings = {"num_cycles": 2, "cycle_length": 30, "num_annealing": 0, "batch_size": 10}
    backend = bnnz.SGHMC(num_chains=3, preconditioner=preconditioner, **settings)
    was_stable = run.SGHMCSampler._was_stable

    def draws():
        seeds = set()

        def fails_once(sampler, target, state, phase):
            seeds.add(state.seed)
            is_chosen = len(seeds) == 3 and state.seed == min(seeds) and state.step == 90
            return not (is_chosen and state.caution == 1) and was_stable(
                sampler, target, state, phase
            )

        monkeypatch.setattr(run.SGHMCSampler, "_was_stable", fails_once)
        result = fit(bnnz.MLP(()), PROBLEM.x, PROBLEM.y, backend=backend)
        assert result.diagnostics["num_divergences"] == 1
        return result.draws["weight_1"]

    alone, sizes = draws(), request.getfixturevalue("group_sizes")
    np.testing.assert_allclose(draws(), alone, atol=1e-3)
    assert set(sizes) == {3}


@given(st.integers(1, 64), st.integers(1, 200))
def test_groups_are_equal_and_leave_work_for_two_cores(count, points_each):
    size = population.group_size(TARGET, count, points_each)
    assert count % size == 0
    assert count // size >= min(count, 2)
    assert size == 1 or size * points_each <= population.block_size(TARGET)


def test_a_block_of_a_wide_network_fits_in_memory(monkeypatch):
    monkeypatch.setattr(population, "on_accelerator", lambda: True)
    target = prepare(bnnz.MLP((50,)), np.ones((10_000, 13)), np.arange(10_000.0), None)[0]
    assert 8 * population.block_bytes(target) < 1e9


@pytest.mark.parametrize("is_precise", [True, False])
def test_only_descent_leaves_the_precision_of_products_to_the_user(is_precise):
    target = TARGET if is_precise else TARGET.for_descent()
    assert ("HIGHEST" in str(jax.make_jaxpr(target.densities)(np.zeros(3)))) == is_precise


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("nested", "reflective_moves"),
        ("smc", "_propose"),
        ("hmc", "_walk"),
        ("sghmc", "simulate"),
        ("mclmc", "iterate"),
        ("map", "_descend"),
    ],
)
def test_all_that_a_backend_compiles_lowers_for_cuda(name, step, monkeypatch, group_sizes):
    calls, find = {}, cache._find

    def recording(program, function, *rest):
        def call(*arguments):
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
                calls.setdefault(function.__name__, (compiled, arguments))
            return compiled(*arguments)

        compiled = find(program, function, *rest)
        return call

    with monkeypatch.context() as patch:
        patch.setattr(cache, "_find", recording)
        fit(bnnz.MLP(()), PROBLEM.x, PROBLEM.y, backend=QUICK[name])
    assert step in calls
    for compiled, arguments in calls.values():
        assert jax.export.export(compiled, platforms=["cuda"])(*arguments).platforms == ("cuda",)


ON_THE_SECOND_DEVICE = """
import concurrent.futures, jax, numpy as np, bnnz
from bnnz._backends.chains import map
seen, advance = set(), map._Optimiser.advance

def watched(self, state):
    state = advance(self, state)
    arrays = [jax.numpy.zeros(()), self.target.x, *jax.tree.leaves(state)]
    seen.update(a.device.id for a in arrays if isinstance(a, jax.Array))
    return state

map._Optimiser.advance, x = watched, np.arange(20.0)
job = {"model": bnnz.MLP(()), "x": x, "y": x % 3, "backend": "map"}
with jax.default_device(jax.devices()[1]), concurrent.futures.ThreadPoolExecutor() as threads:
    bnnz.fit(**job, progress=False)
    bnnz.fit_many({0: job}, executor=threads, progress=False)
print(seen)
"""


def test_the_default_device_reaches_every_thread():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    found = subprocess.check_output([sys.executable, "-c", ON_THE_SECOND_DEVICE], env=environment)
    assert found.strip() == b"{1}"


def test_choosing_the_cpu_on_a_machine_with_a_gpu(monkeypatch):
    gpu, devices = SimpleNamespace(platform="gpu"), jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices() if backend else [gpu])
    assert options.on_accelerator()
    assert options.usable(options.PLAIN_OPTIONS) is None
    for choice in ("cpu", devices()[0]):
        with jax.default_device(choice):
            assert options.usable(options.PLAIN_OPTIONS) == options.PLAIN_OPTIONS
