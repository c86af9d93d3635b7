"""The network on which the other libraries fail."""

from pathlib import Path

from studies import problems
from studies.records import Row, collect

SETTINGS = {"num_particles": 512, "target_error": 0.1, "time_limit": 110}


def hard(folder: Path) -> None:
    """The 88-dimensional network by SMC with a time limit, on all cores, with compilation."""
    jobs = [{"settings": SETTINGS, "seed": seed} for seed in range(5)]
    runs = collect(folder / "hard.jsonl", _measure, jobs)
    runs["miss"] = runs.log_evidence - runs.reference
    print(runs[["seed", "seconds", "log_evidence", "error", "miss", "failed"]].round(2).to_string())
    good = (runs.miss.abs() <= 1) & (runs.seconds < 120)
    print(f"Within 1 nat in under 2 minutes: {good.sum()} of {len(runs)}")


def _measure(settings: Row, seed: int) -> list[Row]:
    return [problems.solve(problems.network("4 4", "tanh", "layer"), "SMC", settings, seed)]
