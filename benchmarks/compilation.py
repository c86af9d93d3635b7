"""What JAX's cache on the disk saves a second process, and what many models cost one. For Linux."""

import multiprocessing
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import psutil

import bnnz

_SHORT = {
    "Nested": bnnz.Nested(num_moves=1),
    "SMC": bnnz.SMC(target_ess=0.5),
    "HMC": bnnz.HMC(num_warmup=20, num_draws=20),
    "SGHMC": bnnz.SGHMC(num_cycles=2),
}
_NUM_SHAPES = 100


def main() -> None:
    print("Seconds in XLA, and in lowering to it, for MLP((2,)) in a first and a second process")
    for name in _SHORT:
        with tempfile.TemporaryDirectory() as folder:
            first, second = (_in_new_process(name, folder) for _ in range(2))
        print(f"  {name:7} {first[0]:.1f} + {first[1]:.1f}, then {second[0]:.1f} + {second[1]:.1f}")
    print("One process that fits and predicts with ever new shapes of data")
    warnings.simplefilter("ignore")
    for count in range(1, _NUM_SHAPES + 1):
        x = np.linspace(0, 1, 20 * count).reshape(20, count)
        bnnz.fit(bnnz.MLP(()), x, np.sin(9 * x[:, 0]), backend="map", progress=False).predict(
            x
        ).interval()
        if count in (1, 25, 50, _NUM_SHAPES):
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            print(f"  {count:3}: {psutil.Process().memory_info().rss / 1e6:.0f} MB, {maps} maps")


def _in_new_process(name: str, folder: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_compiling, name, folder).result()


def _compiling(name: str, folder: str) -> tuple[float, float]:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    seconds: Counter[str] = Counter()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration, **_: seconds.update({event.rpartition("/")[2]: duration})
    )
    with warnings.catch_warnings(action="ignore"):
        train, _ = bnnz.datasets.boston(split=7)
        bnnz.fit(bnnz.MLP((2,)), *train, backend=_SHORT[name], progress=False)
    return seconds["backend_compile_duration"], seconds["jaxpr_to_mlir_module_duration"]


if __name__ == "__main__":
    main()
