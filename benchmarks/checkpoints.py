"""What a checkpoint costs each JAX backend. docs/reference/benchmarks.md has the figures."""

import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import pandas as pd

import bnnz
from bnnz._running.checkpoint import Checkpoint

BACKENDS = {
    "Nested": bnnz.Nested(num_live=500),
    "SMC": bnnz.SMC(),
    "HMC": bnnz.HMC(),
    "SGHMC": bnnz.SGHMC(),
    "MAP": bnnz.MAP(num_steps=400_000),
}
TRAIN, _ = bnnz.datasets.boston(split=7)


def run(backend: object, path: Path | None) -> float:
    start = time.perf_counter()
    bnnz.fit(bnnz.MLP((2,)), *TRAIN, backend=backend, checkpoint=path, progress=False)
    return time.perf_counter() - start


def measure(backend: object, folder: Path) -> dict[str, float]:
    """Once compiled: without, with, with and without a checkpoint, so that a drift cancels."""
    writes, write = [], Checkpoint._write

    def timed_write(self: Checkpoint, states: object) -> None:
        start = time.thread_time()
        write(self, states)
        writes.append(time.thread_time() - start)

    run(backend, None)
    with mock.patch.object(Checkpoint, "_write", timed_write):
        seconds = [run(backend, path) for path in (None, folder / "a", folder / "b", None)]
    plain, kept = seconds[0] + seconds[3], seconds[1] + seconds[2]
    return {
        "seconds": plain / 2,
        "with / without": kept / plain,
        "writes": len(writes) / 2,
        "writing / seconds": sum(writes) / kept,
        "MB": (folder / "a").stat().st_size / 1e6,
    }


def main() -> None:
    warnings.simplefilter("ignore", bnnz.SamplingWarning)
    rows = {}
    for name, backend in BACKENDS.items():
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(backend, Path(folder))
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
