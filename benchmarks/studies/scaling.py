"""Time and memory against the size of the problem, and the length of the run."""

import resource
from pathlib import Path

import numpy as np
from scipy import stats

from studies import problems
from studies.records import Row, collect
from studies.simulated import simulated
from tests.problems import Conjugate

SIZES = [(253, 14), (2500, 14), (25_000, 14), (253, 150), (253, 500), (253, 1500)]
# Nested sampling's cost grows faster with the dimension, so it stops earlier.
NESTED, SMC = {"num_live": 100}, {"num_particles": 128, "num_replicates": 4, "target_ess": 0.98}
WIDEST, NETWORK = (20, 10_000), "50 50/tanh/layer"  # under SMC alone
LONGER = [("SMC", SMC | {"target_ess": 0.9998}), ("Nested", NESTED | {"num_moves": 60})]


def scaling(folder: Path) -> None:
    """Conjugate regression, as a user's model. Each run has one core, and compiles."""
    cases = [("SMC", SMC, size) for size in [WIDEST, *SIZES[::-1]]]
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
    network = collect(folder / "scaling.jsonl", _measure_network, [{"network": NETWORK}], cores=1)
    print(network.round(2).T.to_string())


def _measure_network(network: str) -> list[Row]:
    problem, rigorous = simulated(network, 0, seed=0, num_chains=16)
    return [problems.solve(problem, "SMC", {}, seed=0) | rigorous | _peak()]


def _peak() -> Row:
    return {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def _measure(backend: str, settings: Row, rows: int, dimension: int) -> list[Row]:
    regression = Conjugate(num_weights=dimension, num_rows=rows, prior_sd=1.0)
    data = regression.x, regression.y
    if dimension < rows:
        exact = regression.log_evidence()
    else:  # with no matrix of D by D, which would count in the peak
        covariance = regression.x @ regression.x.T + regression.noise_sd**2 * np.eye(rows)
        exact = float(stats.multivariate_normal.logpdf(regression.y, cov=covariance))
    problem = problems.Problem(regression.model, data, exact, 0.0)
    return [problems.solve(problem, backend, settings, seed=0) | _peak()]
