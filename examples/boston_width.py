"""Evidence against width, beyond the 8 units at which Javid et al. (2020) stop.

Stop it at any time, and run it again to resume. docs/boston.md has its findings.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

import bnnz
from boston import tables
from boston.command import make_parser
from boston.fits import DATA
from boston.measurements import failed_checks

SPLITS, WIDEST, CHECKED = (1, 6, 7), 32, (2, 4, 8, 20, 32)


def measure(split: int, directory: Path) -> pd.DataFrame:
    """One tanh layer under the layer prior: every width from one run, and some by separate runs."""
    (x, y), test = DATA[split]
    directory.mkdir(parents=True, exist_ok=True)
    checkpoint = directory / f"widths_{split}"
    widths = bnnz.compare_widths(bnnz.MLP((WIDEST,)), x, y, seed=split, checkpoint=checkpoint)
    table = widths.table[["log_evidence", "log_evidence_error", "seconds"]].sort_index()
    table["failed_checks"] = [failed_checks(widths.results[width]) for width in table.index]
    for width in CHECKED:
        checkpoint, network = directory / f"width_{width}_{split}", bnnz.MLP((width,))
        apart = bnnz.fit(network, x, y, backend="smc", seed=100 + split, checkpoint=checkpoint)
        table.loc[width, "test_mse"] = widths.results[width].score(*test)["mse"]
        table.loc[width, "separate_log_evidence"] = apart.log_evidence
        table.loc[width, "separate_error"] = apart.log_evidence_error
        table.loc[width, "separate_failed_checks"] = failed_checks(apart)
    return table.reset_index().assign(split=split)


def draw(table: pd.DataFrame, folder: Path) -> None:
    splits = table.set_index("width").groupby("split")
    figure = pyplot.figure(figsize=(2 + 3.5 * len(splits), 3.4), layout="constrained")
    for (split, rows), ax in zip(splits, np.ravel(figure.subplots(1, len(splits))), strict=True):
        bnnz.plot.widths(rows.assign(ok=rows["failed_checks"].fillna("") == ""), ax=ax)
        apart = rows["separate_log_evidence"], 2 * rows["separate_error"]
        ax.errorbar(rows.index, *apart, fmt="s", color="C1", markersize=4, label="separate runs")
        best = rows["log_evidence"].max()
        ax.set(title=f"Split {split}", ylim=(best - 16, best + 2))
        ax.legend(loc="lower right")
    figure.savefig(folder / "boston_width.png", dpi=90)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--splits", nargs="+", type=int, default=SPLITS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the table names the failed checks
    table = pd.concat(
        [measure(split, Path(arguments.directory)) for split in arguments.splits]
    ).round(3)
    tables.write(table, "boston_width", arguments.output)
    draw(table, arguments.output)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
