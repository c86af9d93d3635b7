"""The arguments that the study's scripts share."""

import argparse
from pathlib import Path

from boston.networks import PRIORS
from boston.tables import RESULTS


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--directory", default="boston_runs", help="where the fits are kept")
    parser.add_argument("--output", default=RESULTS, type=Path, help="for the tables")
    return parser


def add_priors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--priors",
        nargs="+",
        choices=PRIORS,
        default=PRIORS,
        help="fit only the networks with these priors, and keep the tables' other rows",
    )
