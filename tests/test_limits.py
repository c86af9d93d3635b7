"""What could never fit in memory is refused at once."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import bnnz
from bnnz._backends.base import require_target
from bnnz._core import jax_settings, memory
from bnnz._running.job import make_job
from bnnz._running.preparation import prepare
from bnnz._target.padding import padded
from tests.problems import Conjugate, fit

PROBLEM = Conjugate()
UNDER_A_CAP = """
import resource, bnnz, numpy as np
resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2)
x = np.arange(20.0)
for hidden, backend in [
    ((), bnnz.Nested(num_live=10**9)),
    ((), bnnz.SMC(num_particles=10**9)),
    ((10**6,), "hmc"),
    ((70_000,), "hmc"),
]:
    try:
        bnnz.fit(bnnz.MLP(hidden), x, x, backend=backend, progress=False)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the process's addresses")
def test_under_a_cap_the_need_and_the_setting_are_named():
    lines = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP], text=True).splitlines()
    settings = [
        "num_live",
        "num_particles",
        *["num_draws, num_chains or the size of the model"] * 2,
    ]
    assert [line.partition(" Lower ")[2] for line in lines] == [f"{name}." for name in settings]
    assert lines[-1].startswith("This needs about 10 GB of memory, and there are")


@pytest.mark.parametrize(
    ("backend", "setting"),
    [
        (bnnz.Nested(num_replicates=10**9), "num_replicates"),
        (bnnz.Nested(num_live=10**7, num_replicates=2), "num_live"),
        (bnnz.SMC(num_replicates=10**9), "num_replicates"),
        (bnnz.PolyChord(num_repeats=10**12), "num_repeats"),
        (bnnz.HMC(num_draws=10**12), "num_draws"),
        (bnnz.HMC(num_warmup=10**12), "num_warmup"),
        (bnnz.SGHMC(num_chains=10**10), "num_chains"),
        (bnnz.SGHMC(num_burn_in=10**12), "num_burn_in"),
    ],
)
def test_each_setting_that_takes_memory(backend, setting, compilations):
    padded(make_job(**PROBLEM.job(backend)).target)  # which compiles one evaluation of the model
    compilations.clear()
    with pytest.raises(ValueError, match=f"GB of memory.*Lower.*{setting}"):
        PROBLEM.fit(backend)
    with pytest.raises(ValueError, match="GB of memory"):
        bnnz.fit_many({0: PROBLEM.job(backend)})
    assert not compilations


def test_large_models_and_other_calls():
    x = np.arange(20.0)
    with pytest.raises(ValueError, match="Lower the size of the model"):
        fit(bnnz.MLP((10**6, 10**6)), x, x, backend="map")
    with pytest.raises(ValueError, match="dense_mass=False"):
        fit(bnnz.MLP((10**6,)), x, x, backend=bnnz.HMC(num_draws=1, dense_mass=True))
    with pytest.raises(ValueError, match="Lower num_draws"):
        bnnz.prior_predictive(PROBLEM.model, PROBLEM.x, num_draws=10**12)
    result = PROBLEM.fit("smc")
    with pytest.raises(ValueError, match=r"Lower n\."):
        result.predict(PROBLEM.x).sample(10**12)
    with pytest.raises(ValueError, match="Lower num_chains"):
        bnnz.bracket_evidence(result, PROBLEM.x, PROBLEM.y, num_chains=10**12)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "500000000"}),
        ("0::/job/step", {"job/memory.max": "500000000", "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc\n3:cpu:/", {"memory/memory.limit_in_bytes": "500000000"}),
    ],
    ids=["container", "batch job", "version 1"],
)
def test_a_containers_limit_counts(membership, files, monkeypatch, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    with pytest.raises(ValueError, match=r"there are 0\.5\. Lower num_draws"):
        PROBLEM.fit(bnnz.HMC(num_draws=10**7))


def test_a_devices_memory_limits_the_work_but_not_the_draws(monkeypatch):
    gpu = SimpleNamespace(platform="cpu", memory_stats=lambda: {"bytes_limit": 10**8})
    monkeypatch.setattr(jax_settings, "device", lambda: gpu)
    x = np.arange(40_000.0)
    target, _ = prepare(bnnz.MLP((10**4,)), x, x, None)
    with pytest.raises(
        ValueError, match=r"on the device, and there are 0\.1\. Lower the number of"
    ):
        require_target(bnnz.HMC(num_draws=10), target)
    memory.require_memory({"num_draws": 10**9}, {"the number of rows": 10**6})
