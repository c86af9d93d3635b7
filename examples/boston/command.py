"""The arguments that the study's scripts share."""

import argparse
from pathlib import Path

from boston.tables import RESULTS


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--directory", default="boston_runs", help="where the fits are kept")
    parser.add_argument("--output", default=RESULTS, type=Path, help="for the tables")
    return parser
