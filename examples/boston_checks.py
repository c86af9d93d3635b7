"""Second opinions on some rows of the Boston study that differ from the paper's.

Run boston_study.py first. PolyChord's part is left out unless pypolychord is installed.
"""

import importlib.util
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

import bnnz
from boston import tables
from boston.command import make_parser
from boston.fits import DATA, Fits, heaviest, job, run_fits
from boston.measurements import failed_checks
from boston.networks import SPLITS

BRACKETED = [
    "(2, 2, 2, 2)",
    "(4, 4, 4, 4)",
    "r (8)",
    "sh sv (2)",
    "lh sv (2)",
    "ih sv (2)",
    "sh sv (2, 2)",
    "ih sv (4)",
    "lh sv (8)",
]
POLYCHORD_RUNS = {"sh sv (2)": 1, "ih sv (2)": 2}  # benchmarks/evidence.py has eight of lh sv (2)
POLYCHORD_SPLIT = 7


def brackets(fits: Fits, name: str) -> list[dict[str, Any]]:
    """Bound a row's heaviest splits. `row_upper` is its log mean Z with those at their bounds."""
    rows, bounds = [], {split: fits.best(name, split).log_evidence for split in SPLITS}
    for split in heaviest(fits.survey, name):
        result = fits.best(name, split)
        bracket = bnnz.bracket_evidence(result, *DATA[split][0], num_chains=128, target_ess=0.995)
        bounds[split] = bracket.upper
        figures = {part: getattr(bracket, part) for part in ("lower", "estimate", "error", "upper")}
        rows.append(
            {**_ours(fits, name, split), **figures, "failed_checks": failed_checks(bracket)}
        )
    row_upper = logsumexp(list(bounds.values())) - np.log(len(bounds))
    return [row | {"row_upper": row_upper} for row in rows]


def polychord(fits: Fits, directory: str) -> list[dict[str, Any]]:
    """The paper's sampler, with a tenth of its live points."""
    backend, split = bnnz.PolyChord(num_live=100), POLYCHORD_SPLIT
    jobs = {
        ("polychord", name, seed): job(name, split, backend, seed)
        for name, count in POLYCHORD_RUNS.items()
        for seed in range(count)
    }
    return [
        {
            **_ours(fits, name, split),
            "seed": seed,
            "polychord": result.log_evidence,
            "error": result.log_evidence_error,
            "failed_checks": failed_checks(result),
        }
        for (_, name, seed), result in bnnz.fit_many(jobs, directory=directory).items()
    ]


def _ours(fits: Fits, name: str, split: int) -> dict[str, Any]:
    result = fits.best(name, split)
    return {
        "name": name,
        "split": split,
        "smc": result.log_evidence,
        "smc_error": result.log_evidence_error,
    }


def main() -> None:
    parser = make_parser(__doc__)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the tables name the failed checks

    def show(name: str, rows: list[dict[str, Any]]) -> None:
        tables.write(table := pd.DataFrame(rows).round(2), name, arguments.output)
        print(table.to_string(index=False), flush=True)

    fits = run_fits(directory=arguments.directory)
    show("boston_brackets", [row for name in BRACKETED for row in brackets(fits, name)])
    if importlib.util.find_spec("pypolychord"):
        show("boston_polychord", polychord(fits, arguments.directory))


if __name__ == "__main__":
    main()
