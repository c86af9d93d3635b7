"""The path that an accelerator takes, on the CPU."""

import dataclasses
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import bnnz
from bnnz._backends.chains import groups
from bnnz._backends.chains.sghmc import run
from bnnz._backends.kernels import population
from bnnz._compile import cache, lockstep, options
from bnnz._compile.cache import jit
from bnnz._running import driver
from bnnz._running.preparation import prepare
from tests.problems import Conjugate, assert_evidence, fit
from tests.quick import QUICK

PROBLEM = Conjugate()
TARGET = prepare(PROBLEM.model, PROBLEM.x, PROBLEM.y, None)[0]


@pytest.fixture
def joined(monkeypatch):
    """The size of each vectorised call."""
    sizes, call = [], lockstep._Team.call

    def record(team, kind, vectorised, arguments):
        return call(
            team, kind, lambda calls: sizes.append(len(calls)) or vectorised(calls), arguments
        )

    monkeypatch.setattr(lockstep._Team, "call", record)
    for module in (driver, run, groups):
        monkeypatch.setattr(module, "on_accelerator", lambda: True)
    return sizes


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        (bnnz.Nested(num_live=400, num_replicates=4), 4),
        (bnnz.SMC(num_particles=256), 8),
        (bnnz.HMC(num_warmup=300, num_draws=300), 4),
        (bnnz.SGHMC(cycle_length=110), 4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_replicates_run_as_one_program(backend, size, joined):
    result = PROBLEM.fit(backend)
    assert size in joined
    mean, covariance = PROBLEM.posterior()
    sd, draws = np.diag(covariance) ** 0.5, result.draws["w"]
    # Four errors of the 200 independent draws that each has at least.
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=4 / 200**0.5)
    np.testing.assert_allclose(draws.std(axis=0) / sd, 1, atol=4 / 400**0.5)
    if result.log_evidence is not None:
        assert_evidence(result, PROBLEM.log_evidence())


@jit("power")
def scaled(target, power, factor):
    return factor * target.y[:2] ** power / target.likelihood_temperature


def test_tasks_whose_calls_differ_each_get_their_own_answers(joined):
    answers = {}

    def task(number):
        target = dataclasses.replace(TARGET, likelihood_temperature=number + 1.0)
        answers[number] = [scaled(target, 1 + number % 2, float(i)) for i in range(number)]

    lockstep.together([lambda number=number: task(number) for number in range(4)])
    for number, found in answers.items():
        exact = np.arange(number)[:, None] * PROBLEM.y[:2] ** (1 + number % 2) / (number + 1)
        np.testing.assert_allclose(np.reshape(found, (-1, 2)), exact, rtol=1e-6)
    assert joined == [4] * 5  # both powers twice, and then the last task alone


def test_an_error_reaches_the_caller_and_leaves_no_task_waiting():
    tasks = [lambda: scaled(TARGET, 1, np.ones(3)), lambda: scaled(TARGET, 1, 1.0), lambda: 1 / 0]
    with pytest.raises(TypeError, match="incompatible shapes"):
        lockstep.together(tasks)


def test_a_block_of_a_wide_network_fits_in_memory(monkeypatch):
    monkeypatch.setattr(population, "on_accelerator", lambda: True)
    target = prepare(bnnz.MLP((50,)), np.ones((10_000, 13)), np.arange(10_000.0), None)[0]
    assert 8 * population.block_bytes(target) < 1e9


@pytest.mark.parametrize("is_precise", [True, False])
def test_only_descent_leaves_the_precision_of_products_to_the_user(is_precise):
    target = TARGET if is_precise else TARGET.for_descent()
    assert ("HIGHEST" in str(jax.make_jaxpr(target.densities)(np.zeros(3)))) == is_precise


def test_a_replicate_that_leaves_serves_the_others_in_their_precision():
    add, answers = jit()(lambda target, a: a + 1e-10), []
    with jax.enable_x64(True):
        lockstep.together(
            [lambda: answers.append(add(TARGET, np.ones(1))), lambda: time.sleep(0.2)]
        )
    assert np.asarray(answers[0]) > 1


@pytest.mark.slow
def test_basins_are_weighed_in_lockstep(joined):
    train, _ = bnnz.datasets.boston(split=4)
    backend = bnnz.SMC(num_particles=64, num_replicates=4, target_ess=0.98)
    result = bnnz.fit(bnnz.MLP((2,)), *train, backend=backend, progress=False)
    assert_evidence(result, -175.25, 0.05)
    assert max(joined) > 8  # the climbers' blocks


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("nested", "reflective_moves"),
        ("smc", "_integrate"),
        ("hmc", "_walk"),
        ("sghmc", "simulate"),
        ("mclmc", "iterate"),
        ("map", "_descend"),
    ],
)
def test_all_that_a_backend_compiles_lowers_for_cuda(name, step, monkeypatch):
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
