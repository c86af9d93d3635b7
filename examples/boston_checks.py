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
from boston.command import add_priors, make_parser
from boston.fits import DATA, Fits, heaviest, job, run_fits
from boston.measurements import failed_checks
from boston.networks import SPLITS

# A bracket starts from a run's own draws, so it cannot see what a hierarchical run has missed.
BRACKETED = ["(2, 2, 2, 2)", "(4, 4, 4, 4)", "r (8)"]
# The network, the live points and the seed. The paper had 1,000 live points, which take 2 hours.
# benchmarks/evidence.py has eight runs of lh sv (2).
POLYCHORD_RUNS = [
    ("sh sv (2)", 100, 0),
    ("ih sv (2)", 100, 0),
    ("ih sv (2)", 100, 1),
    ("ih sv (2)", 1000, 0),
]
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
    """The paper's sampler."""
    split = POLYCHORD_SPLIT
    jobs = {
        ("polychord", name, live, seed): job(name, split, bnnz.PolyChord(num_live=live), seed)
        for name, live, seed in POLYCHORD_RUNS
        if name in fits.names
    }
    return [
        {
            **_ours(fits, name, split),
            "num_live": live,
            "seed": seed,
            "polychord": result.log_evidence,
            "error": result.log_evidence_error,
            "failed_checks": failed_checks(result),
        }
        for (_, name, live, seed), result in bnnz.fit_many(jobs, directory=directory).items()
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
    add_priors(parser)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the tables name the failed checks

    def show(name: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            tables.update(table := pd.DataFrame(rows).round(2), name, arguments.output)
            print(table.to_string(index=False), flush=True)

    fits = run_fits(arguments.priors, directory=arguments.directory)
    names = [name for name in BRACKETED if name in fits.names]
    show("boston_brackets", [row for name in names for row in brackets(fits, name)])
    if importlib.util.find_spec("pypolychord"):
        show("boston_polychord", polychord(fits, arguments.directory))


if __name__ == "__main__":
    main()
