"""Time and memory against the size of the problem, and the length of the run."""

import resource
from pathlib import Path

from studies import problems
from studies.records import Row, collect
from tests.problems import Conjugate

SIZES = [(253, 14), (2500, 14), (25_000, 14), (253, 150), (253, 500), (253, 1500)]
# Nested sampling's cost grows faster with the dimension, so it stops earlier.
NESTED, SMC = {"num_live": 100}, {"num_particles": 128, "num_replicates": 4}
LONGER = [("SMC", SMC | {"target_ess": 0.9998}), ("Nested", NESTED | {"num_moves": 60})]


def scaling(folder: Path) -> None:
    """Conjugate regression, as a user's model. Each run has one core, and compiles."""
    cases = [("SMC", SMC, size) for size in SIZES[::-1]]
    cases += [("Nested", NESTED, size) for size in SIZES[-3::-1]]
    cases += [(backend, settings, SIZES[0]) for backend, settings in LONGER]
    jobs = [
        {"backend": backend, "settings": settings, "rows": rows, "dimension": dimension}
        for backend, settings, (rows, dimension) in cases
    ]
    runs = collect(folder / "scaling.jsonl", _measure, jobs, cores=1)
    runs["miss"] = runs.log_evidence - runs.reference
    columns = [*jobs[0], "cpu_seconds", "peak_gb", "miss", "error", "failed"]
    print(runs[columns].round(2).to_string())


def _measure(backend: str, settings: Row, rows: int, dimension: int) -> list[Row]:
    regression = Conjugate(num_weights=dimension, num_rows=rows, prior_sd=1.0)
    data = regression.x, regression.y
    problem = problems.Problem(regression.model, data, regression.log_evidence(), 0.0)
    row = problems.solve(problem, backend, settings, seed=0)
    return [row | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}]
