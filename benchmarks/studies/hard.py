"""The networks on which other libraries fail."""

from pathlib import Path

import pandas as pd

from studies import problems
from studies.records import Row, collect
from studies.verdicts import scored, summary

SEEDS = {"2": 5, "8": 5, "4 4": 5, "50": 5, "4 4 4 4": 1}  # by the hidden layers
NESTED = [("8", {}, 2), ("4 4", {}, 2), ("50", {"num_live": 200}, 1)]  # with settings, and seeds


def hard(folder: Path) -> None:
    """Default SMC on Boston housing, under the layer prior. Each run has one core, and compiles."""
    runs = boston_runs(folder)
    columns = ["hidden", "seed", "log_evidence", "error", "lower", "upper", "cpu_seconds", "failed"]
    print(runs[columns].round(2).to_string(), end="\n\n")
    print(summary(runs, "hidden"))


def nested(folder: Path) -> None:
    """Nested sampling on the same networks. The widest gets a fifth of the default live points."""
    jobs = [
        {"hidden": name, "seed": seed, "backend": "Nested", **settings}
        for name, settings, count in NESTED
        for seed in range(count)
    ]
    runs = scored(collect(folder / "nested.jsonl", _measure, jobs, cores=1))
    print(runs[["hidden", "seed", "miss", "error", "cpu_seconds", "failed"]].round(2).to_string())


def boston_runs(folder: Path) -> pd.DataFrame:
    jobs = [
        {"hidden": name, "seed": seed} for seed in range(5) for name in SEEDS if seed < SEEDS[name]
    ]
    return scored(collect(folder / "hard.jsonl", _measure, jobs, cores=1))


def _measure(hidden: str, seed: int, backend: str = "SMC", **settings: int) -> list[Row]:
    return [problems.solve(problems.network(hidden, "tanh", "layer"), backend, settings, seed)]
