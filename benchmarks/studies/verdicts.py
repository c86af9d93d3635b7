"""Whether passed runs are right, and wrong runs are flagged."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from studies import problems
from studies.records import Row, collect

LINEAR = ["linear/fixed", "linear/single", "linear/layer"]
NETWORKS = ["2/tanh/single", "2/tanh/layer", "2/tanh/input", "4/tanh/fixed", "4/relu/fixed"]
LOW_EFFORT_PROBLEMS = ["linear/layer", "2/tanh/layer", "2/tanh/input", "4/relu/fixed"]
LOW_EFFORT = {
    "Nested": [
        {"num_moves": 1, "num_steps": 1},
        {"num_moves": 1, "num_steps": 4},
        {"num_moves": 3, "num_steps": 3},
        {"num_moves": 5, "moves": "slice"},
        {"num_live": 16},
    ],
    "SMC": [
        {"num_leapfrog": 1, "target_ess": 0.3},
        {"num_leapfrog": 2, "target_ess": 0.8},
        {"target_ess": 0.1},
        {"num_particles": 16},
        {"num_particles": 16, "target_ess": 0.5},
    ],
}


def calibration(folder: Path) -> None:
    """Default runs of both backends on every reference problem up to 61 dimensions."""
    jobs = [
        {"problem": name, "backend": backend, "variants": [{}], "seeds": list(range(count))}
        for backend in ("SMC", "Nested")
        for name in NETWORKS + LINEAR
        for count in [{"SMC": (7, 10), "Nested": (3, 7)}[backend][name in LINEAR]]
    ]
    runs = scored(collect(folder / "calibration.jsonl", _measure, jobs, cores=1))
    for keys in (["problem", "backend"], "backend", lambda _: "all"):
        print(summary(runs, keys), end="\n\n")
    spent = runs.groupby(["problem", "backend"])[["search_seconds", "cpu_seconds"]].sum()
    shares = spent.search_seconds / (spent.cpu_seconds - spent.search_seconds)
    overall = runs.search_seconds.sum() / (runs.cpu_seconds - runs.search_seconds).sum()
    print(
        f"The search adds {overall:.1%} in all; at most {shares.max():.1%}, on {shares.idxmax()}."
    )
    print("Failed checks:", runs.failed.explode().value_counts().to_dict())


def low_effort(folder: Path) -> None:
    """Runs with too few moves, live points or particles, and the checks that catch them."""
    jobs = [
        {"problem": name, "backend": backend, "variants": variants, "seeds": [0, 1]}
        for name in LOW_EFFORT_PROBLEMS
        for backend, variants in LOW_EFFORT.items()
    ]
    runs = scored(collect(folder / "low_effort.jsonl", _measure, jobs, cores=1))
    runs["wrong"] = runs.errors_off.abs() > 3
    runs["caught"] = runs.wrong & runs.flagged
    by_variant = runs.groupby(["backend", "settings"], sort=False)
    print(by_variant[["flagged", "wrong", "caught"]].sum().assign(runs=by_variant.size()))
    print(f"Flagged {runs.caught.sum()} of {runs.wrong.sum()} wrong runs, among {len(runs)}.")
    failed = runs.failed[runs.wrong]
    catches = {
        "catches": failed.explode().value_counts(),
        "alone": failed[failed.map(len) == 1].explode().value_counts(),
    }
    print(pd.DataFrame(catches).fillna(0).astype(int))


def _measure(problem: str, backend: str, variants: list[Row], seeds: list[int]) -> list[Row]:
    return [
        {"settings": str(settings)}
        | problems.solve(problems.named(problem, seed), backend, settings, seed)
        for settings in variants
        for seed in seeds
    ]


def scored(runs: pd.DataFrame) -> pd.DataFrame:
    """With each run's miss, in nats and in combined errors, and whether it failed a check."""
    miss = runs.log_evidence - runs.reference
    errors_off = miss / np.hypot(runs.error, runs.reference_error)
    return runs.assign(miss=miss, errors_off=errors_off, flagged=runs.failed.map(bool))


def summary(runs: pd.DataFrame, keys: Any) -> str:
    """A table of scored runs, by these columns."""
    passed = runs.errors_off.abs().where(~runs.flagged)
    slack, bounds = 2 * runs.reference_error, runs[["lower", "upper"]].astype(float)
    runs = runs.assign(
        passed_off=passed,
        passed_within_2=(passed <= 2).where(~runs.flagged).astype(float),
        bounded=(bounds.lower - slack <= runs.reference) & (runs.reference <= bounds.upper + slack),
        width=bounds.upper - bounds.lower,
    )
    table = runs.groupby(keys, sort=False).agg(
        runs=("seed", "size"),
        dimension=("dimension", "max"),
        flagged=("flagged", "sum"),
        passed_within_2=("passed_within_2", "mean"),
        most_off=("passed_off", "max"),
        mean_miss=("miss", "mean"),
        rms_miss=("miss", lambda miss: np.sqrt(np.mean(miss**2))),
        mean_error=("error", "mean"),
        bounded=("bounded", "sum"),
        width=("width", "mean"),
        cpu_seconds=("cpu_seconds", "median"),
        most_seconds=("cpu_seconds", "max"),
    )
    return table.round(2).to_string()
