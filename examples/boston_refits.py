"""Refit, at SMC's default effort, the Boston study's flagged or imprecise hierarchical fits.

Run boston_study.py first. Stop this at any time, and run it again to resume.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

import bnnz
import boston_study
from boston import tables
from boston.command import make_parser
from boston.fits import job
from boston.measurements import describe
from boston.networks import ENSEMBLES, NETWORKS

MOST_ERROR = 1.0  # nats
FIRST_SEED = 200  # a new seed, since a run that is picked for its result is no longer unbiased


def due(runs: pd.DataFrame) -> pd.DataFrame:
    """The rows to refit, the smallest networks first. No fit is repeated twice.

    Networks with several layers of two units are left out, since no effort reaches their evidence.
    """
    names = [
        name
        for name, network in NETWORKS.items()
        if not network.is_easy and network.hidden[:2] != (2, 2)
    ]
    rows = runs[(runs["kind"] == "network") & runs["name"].isin(names)]
    is_poor = rows["failed_checks"].notna() | (rows["log_evidence_error"] > MOST_ERROR)
    return rows[is_poor & rows["survey_log_evidence"].isna()].sort_values("dimension")


def refit(row: pd.Series, directory: Path) -> dict[str, object]:
    """The columns that a new fit changes in this row."""
    name, split = row["name"], row["split"]
    jobs = {("full effort", name, split): job(name, split, bnnz.SMC(), FIRST_SEED + split)}
    results = bnnz.fit_many(jobs, directory=directory)
    (key,) = jobs
    return describe(results[key], split) | {
        "survey_log_evidence": row["log_evidence"],
        "seconds": row["seconds"] + results.seconds[key],
    }


def with_refit(runs: pd.DataFrame, index: int, columns: dict[str, object]) -> pd.DataFrame:
    """The table with one network's row changed, and the evidence of each ensemble that holds it.

    An ensemble's test losses stay those of the first fits.
    """
    runs = runs.copy()
    for column, value in columns.items():
        runs.loc[index, column] = np.nan if value == "" else value
    own = runs[runs["split"] == runs.loc[index, "split"]]
    networks = own[own["kind"] == "network"].set_index("name")
    for place, name in own.loc[own["kind"] == "ensemble", "name"].items():
        if runs.loc[index, "name"] in ENSEMBLES[name]:
            members = networks.loc[ENSEMBLES[name]]
            values = members["log_evidence"].to_numpy()
            runs.loc[place, "log_evidence"] = logsumexp(values) - np.log(len(values))
            errors = softmax(values) * members["log_evidence_error"]
            runs.loc[place, "log_evidence_error"] = np.linalg.norm(errors)
    return runs


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the table names the failed checks
    runs = tables.read("boston_runs", arguments.output)
    for index, row in due(runs).iterrows():
        runs = with_refit(runs, index, refit(row, arguments.directory))
        tables.write(runs, "boston_runs", arguments.output)
    boston_study.report(arguments.output)


if __name__ == "__main__":
    main()
