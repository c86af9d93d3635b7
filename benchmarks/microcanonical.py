"""`MCLMC`'s bias, its verdict, and its time against the rows.

docs/reference/benchmarks.md has the method and the current figures. Rows are kept as they come: run
it again to resume.
"""

import resource
import warnings
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import make_friedman1
from studies.records import Row, run_studies, timed
from studies.regressors import TANH_NETWORK

import bnnz
from bnnz.sklearn import AutoBNNRegressor


def bias(dimension: int, energy_variance: float) -> list[Row]:
    """The posterior sd over the exact one, along the axes of a linear model with related inputs."""

    def linear(x: jax.Array, y: Any = None) -> None:
        w = numpyro.sample("w", dist.Normal().expand([dimension]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)

    rng = np.random.default_rng(0)
    x = (
        rng.normal(size=(2 * dimension, dimension)) + rng.normal(size=(2 * dimension, 1))
    ) / dimension**0.5
    y = x @ rng.normal(size=dimension) + 0.5 * rng.normal(size=len(x))
    backend = bnnz.MCLMC(
        num_draws=500, thinning=100, num_warmup=10_000, energy_variance=energy_variance
    )
    result = bnnz.fit(linear, x, y, backend=backend, progress=False)
    precisions, axes = np.linalg.eigh(4 * x.T @ x + np.eye(dimension))
    sds = (result.draws["w"] @ axes).std(axis=0) * precisions**0.5
    exact = np.sqrt(np.sum((x @ axes) ** 2 / precisions, axis=1))
    return [
        {
            "stiffest_axis": sds[-1],
            "median_axis": np.median(sds),
            "epistemic_std": np.mean(result.predict(x).epistemic_std / exact),
            "passed": result.diagnose().ok,
        }
    ]


def settling(table: str) -> list[Row]:
    """The verdict on runs of several lengths, and what each loses to the longest on new rows."""
    (x, y), test = bnnz.datasets.boston(split=7) if table == "boston" else _friedman(500)
    network, rows = TANH_NETWORK, []
    for num_steps in (50_000, 10_000, 2000, 400, 100):
        backend = bnnz.MCLMC(num_draws=25, thinning=num_steps // 50, energy_variance=3e-4)
        result = bnnz.fit(network, x, y, backend=backend, progress=False)
        score, checks = result.score(*test)["log_density"], result.diagnose().table
        failed = " ".join(checks.query("not ok")["check"])
        rows.append({"num_steps": num_steps, "log_density": score, "failed": failed})
        rows[-1] |= {n: v for n, v in result.diagnostics.items() if n.startswith(("gap_", "conf"))}
    return [row | {"loss": rows[0]["log_density"] - row["log_density"]} for row in rows]


def rows(num_rows: int) -> list[Row]:
    """`AutoBNNRegressor()` on Friedman's function, where the truth scores -1.419."""
    train, test = _friedman(num_rows)

    def work() -> Row:
        result = AutoBNNRegressor().fit(*train).result_
        return result.score(*test) | {"passed": result.diagnose().predictions_settled}

    return [timed(work) | {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}]


def _friedman(num_rows: int) -> list[Any]:
    return [make_friedman1(n, noise=1, random_state=s) for s, n in enumerate((num_rows, 5000))]


STUDIES: dict[str, list[Row]] = {
    "bias": [{"dimension": d, "energy_variance": v} for d in (20, 200) for v in (1e-5, 5e-4, 0.03)],
    "settling": [{"table": table} for table in ("boston", "friedman")],
    "rows": [{"num_rows": n} for n in (100, 1000, 10_000, 100_000)],
}


def _measure(study: str, **job: Any) -> list[Row]:
    warnings.simplefilter("ignore")  # the verdicts are recorded
    return globals()[study](**job)


if __name__ == "__main__":
    run_studies(__doc__, STUDIES, _measure, "microcanonical.jsonl")
