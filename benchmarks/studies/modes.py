"""Narrow networks, whose best modes annealing can miss."""

import warnings
from pathlib import Path

import numpy as np

import bnnz
from studies.records import Row, collect, timed

CASES = [(backend, split, 0) for backend in ("smc", "nested") for split in range(1, 11)]
CASES += [("smc", 4, 83)]


def modes(folder: Path) -> None:
    """Two hidden units on Boston housing: a run's own log Z, and that with the modes it missed."""
    jobs = [{"backend": name, "split": split, "zero_columns": n} for name, split, n in CASES]
    table = collect(folder / "modes.jsonl", _measure, jobs, cores=1).drop(columns="seconds")
    print(table.round(2).to_csv(index=False))


def _measure(backend: str, split: int, zero_columns: int) -> list[Row]:
    def work() -> Row:
        (x, y), _ = bnnz.datasets.boston(split=split)
        x = np.pad(x, ((0, 0), (0, zero_columns)))
        with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
            result = bnnz.fit(bnnz.MLP((2,)), x, y, backend=backend, seed=1, progress=False)
        checks = result.diagnose().table
        return {
            "own": result.diagnostics.get("annealed_log_evidence", result.log_evidence),
            "log_evidence": result.log_evidence,
            "error": result.log_evidence_error,
            "failed": " ".join(checks.check[~checks.ok]),
        }

    return [timed(work)]
