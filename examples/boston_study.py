"""The study of Javid et al. (2020): 49 networks on 10 splits of Boston housing.

Stop it at any time, and run it again to resume. docs/boston.md describes it, and its findings.
"""

import warnings
from pathlib import Path

import bnnz
from boston import figures, tables
from boston.claims import claims
from boston.command import add_priors, make_parser
from boston.fits import run_fits
from boston.measurements import measure

TABLES = (tables.networks, tables.scales, tables.ensembles, tables.baselines)


def main() -> None:
    parser = make_parser(__doc__)
    add_priors(parser)
    parser.add_argument("--scheduler", help="the address of a Dask cluster to run the fits on")
    arguments = parser.parse_args()
    executor = None
    if arguments.scheduler:
        from distributed import Client

        executor = Client(arguments.scheduler)
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the tables count the flagged runs

    fits = run_fits(arguments.priors, directory=arguments.directory, executor=executor)
    print("Scoring the networks and ensembles, for a few minutes.", flush=True)
    tables.update(measure(fits), "boston_runs", arguments.output)
    report(arguments.output)
    if "single" in arguments.priors:
        figures.draw_posterior(fits.best("sh sv (2)", 7), arguments.output)


def report(folder: Path) -> None:
    """Make the tables and their pictures from the measurements in `folder`."""
    runs = tables.read("boston_runs", folder)
    for number, make in enumerate(TABLES, start=1):
        tables.write(make(runs), f"boston_table{number}", folder)
    tables.write(verdicts := claims(runs), "boston_claims", folder)
    figures.draw_networks(tables.read("boston_table1", folder), folder)
    print(verdicts.round(3).to_string(index=False))
    print(f"The tables and figures are in {folder}.")


if __name__ == "__main__":
    main()
