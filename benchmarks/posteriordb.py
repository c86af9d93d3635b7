"""Default HMC and SMC against the reference draws of posteriordb (Magnusson et al. 2024).

A run is right if every mean is within 0.1 reference sd, and every sd within 15%. It resumes.
"""

import argparse
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from studies.posteriors import POSTERIORS
from studies.records import Row, collect, timed

import bnnz

_MEAN, _SD, _SEEDS = 0.1, 0.15, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path, help="a clone of stan-dev/posteriordb")
    parser.add_argument("--records", type=Path, default=Path("build/benchmarks/posteriordb.jsonl"))
    parser.add_argument("--only", nargs="+", choices=POSTERIORS, default=list(POSTERIORS))
    arguments = parser.parse_args()
    folder = next(arguments.database.glob("posterior_database"), arguments.database)
    if not (folder / "reference_posteriors").is_dir():
        parser.error(f"{arguments.database} holds no posterior_database/reference_posteriors")
    jobs = [
        {"folder": str(folder), "name": name, "backend": backend}
        for name in arguments.only
        for backend in ("hmc", "smc")[: 1 + POSTERIORS[name].is_proper]
    ]
    runs = collect(arguments.records, _measure, jobs, cores=1)
    runs["right"] = (runs.mean_off <= _MEAN) & (runs.sd_off <= _SD)
    runs["flagged"] = runs.failed.map(bool)
    runs["silent"] = ~runs.right & ~runs.flagged
    columns = {name: (name, "sum") for name in ("right", "flagged", "silent")}
    columns |= {name: (name, "max") for name in ("mean_off", "sd_off")}
    table = runs.groupby(["name", "backend"], sort=False).agg(
        **columns, cpu_seconds=("cpu_seconds", "median")
    )
    print(table.round(3).to_string())
    print(f"Right: {runs.right.sum()} of {len(runs)}. Wrong and not flagged: {runs.silent.sum()}.")
    print("Failed checks:", runs.failed.explode().value_counts().to_dict())


def _measure(folder: str, name: str, backend: str) -> list[Row]:
    posterior = POSTERIORS[name]
    data = _read(Path(folder, "data/data", posterior.source.partition("-")[0]))
    chains = _read(Path(folder, "reference_posteriors/draws/draws", posterior.source))
    reference = pd.concat(map(pd.DataFrame, chains))
    x, y = posterior.data({key: np.asarray(value) for key, value in data.items()})

    def run(seed: int) -> Row:
        with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
            result = bnnz.fit(posterior.model, x, y, backend=backend, seed=seed, progress=False)
        draws = pd.DataFrame({column: _entry(result.draws, column) for column in reference})
        checks = result.diagnose().table
        return {
            "seed": seed,
            "mean_off": ((draws.mean() - reference.mean()) / reference.std()).abs().max(),
            "sd_off": (draws.std() / reference.std() - 1).abs().max(),
            "failed": checks.check[~checks.ok].tolist(),
        }

    return [timed(lambda seed=seed: run(seed)) for seed in range(_SEEDS)]


def _entry(draws: dict[str, np.ndarray], column: str) -> np.ndarray:
    """Stan counts from 1, as in beta[1]."""
    site, _, index = column.rstrip("]").partition("[")
    return (draws[site][:, int(index) - 1] if index else draws[site]).astype(float)


def _read(stem: Path) -> Any:
    with zipfile.ZipFile(f"{stem}.json.zip") as archive:
        return json.loads(archive.read(f"{stem.name}.json"))


if __name__ == "__main__":
    main()
