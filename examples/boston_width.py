"""Evidence and test loss against width, beyond the 8 units at which Javid et al. (2020) stop.

Stop it at any time, and run it again to resume. docs/boston.md has its findings.
"""

import warnings
from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import bnnz
from boston import tables
from boston.command import make_parser
from boston.fits import DATA
from boston.measurements import failed_checks

SPLITS, WIDTHS = (1, 6, 7), (2, 4, 8, 20, 50)


def measure(directory: str) -> pd.DataFrame:
    """One tanh layer under the layer prior, by default SMC."""
    jobs = {
        ("width", width, split): dict(
            model=bnnz.MLP((width,)), x=x, y=y, backend="smc", seed=100 + split
        )
        for split in SPLITS
        for x, y in [DATA[split][0]]
        for width in WIDTHS
    }
    rows = []
    for (_, width, split), result in bnnz.fit_many(jobs, directory=directory).items():
        scores = result.score(*DATA[split][1])
        rows.append(
            {
                "split": split,
                "width": width,
                "log_evidence": result.log_evidence,
                "log_evidence_error": result.log_evidence_error,
                "test_mse": scores["mse"],
                "test_log_density": scores["log_density"],
                "failed_checks": failed_checks(result),
            }
        )
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame, folder: Path) -> None:
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for (split, rows), style in zip(table.groupby("split"), ("o-", "s--", "^-."), strict=True):
        below = rows["log_evidence"] - rows["log_evidence"].max()
        errors = 2 * rows["log_evidence_error"]
        left.errorbar(rows["width"], below, errors, fmt=style, label=f"Split {split}")
        right.plot(rows["width"], rows["test_mse"], style)
    for ax, label in ((left, "Log evidence, from the split's best"), (right, "Test MSE")):
        ax.set(xscale="log", xlabel="Hidden units", ylabel=label)
        ax.set_xticks(WIDTHS, map(str, WIDTHS))
        ax.minorticks_off()
    left.legend()
    figure.savefig(folder / "boston_width.png", dpi=90)


def main() -> None:
    parser = make_parser(__doc__)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the table names the failed checks
    table = measure(arguments.directory).round(3)
    tables.write(table, "boston_width", arguments.output)
    draw(table, arguments.output)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
