"""Narrow networks, whose best basins annealing can miss."""

import warnings
from pathlib import Path

import bnnz
from studies.records import Row, collect, timed

SEEDS = range(2)
CASES = [((2,), split) for split in range(1, 11)] + [((2, 2), 7)]


def basins(folder: Path) -> None:
    """Default SMC on Boston housing: annealing's own log Z, and that with the basins it missed."""
    jobs = [{"hidden": h, "split": split, "seed": seed} for h, split in CASES for seed in SEEDS]
    print(collect(folder / "basins.jsonl", _measure, jobs, cores=1).round(2).to_string())


def _measure(hidden: tuple[int, ...], split: int, seed: int) -> list[Row]:
    def work() -> Row:
        train, _ = bnnz.datasets.boston(split=split)
        with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
            result = bnnz.fit(bnnz.MLP(hidden), *train, backend="smc", seed=seed, progress=False)
        checks = result.diagnose().table
        return {
            "annealed": result.diagnostics.get("annealed_log_evidence", result.log_evidence),
            "log_evidence": result.log_evidence,
            "error": result.log_evidence_error,
            "failed": checks.check[~checks.ok].tolist(),
        }

    return [timed(work)]
