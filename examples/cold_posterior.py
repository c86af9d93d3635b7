"""The study of Wenzel et al. (2020): two temperature sweeps, and seven hypotheses.

Stop it at any time, and run it again to resume. docs/cold.md describes it, and its findings.
"""

import argparse
import traceback
import warnings
from pathlib import Path

import bnnz
from cold import figures
from cold.experiments import EXPERIMENTS
from cold.presets import PRESETS, Preset
from cold.runs import Study


def run(names: list[str], study: Study, preset: Preset, output: Path) -> list[str]:
    """Make each experiment's table and figure, and return the names of those that broke off."""
    output.mkdir(parents=True, exist_ok=True)
    broken = []
    for name in names:
        print(f"\n{EXPERIMENTS[name].__doc__}", flush=True)
        try:
            _report(name, study, preset, output)
        except Exception:  # the later experiments have days of work that does not need this one
            traceback.print_exc()
            broken.append(name)
    return broken


def _report(name: str, study: Study, preset: Preset, output: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
        table = EXPERIMENTS[name](study, preset)  # which lists the failed checks
        table.to_csv(output / f"cold_{name}.csv", index=False, float_format="%.4g")
        print(table.to_string(index=False, float_format="%.3g"), flush=True)
        figures.draw(name, table, study, preset).savefig(output / f"cold_{name}.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; default all")
    parser.add_argument("--preset", choices=PRESETS, default="small", help="others need a GPU")
    parser.add_argument("--cifar10", help="the data's path; by default they are downloaded")
    parser.add_argument("--imdb", help="likewise")
    parser.add_argument("--directory", default="cold_runs", type=Path, help="for fits and figures")
    parser.add_argument("--scheduler", help="the address of a Dask cluster to run the fits on")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.experiments if name not in EXPERIMENTS]:
        parser.error(f"{unknown[0]} is none of {', '.join(EXPERIMENTS)}")
    executor = None
    if arguments.scheduler:
        from distributed import Client

        executor = Client(arguments.scheduler)
    folder = arguments.directory / arguments.preset
    study = Study(folder / "fits", arguments.cifar10, arguments.imdb, executor)
    names = arguments.experiments or list(EXPERIMENTS)
    broken = run(names, study, PRESETS[arguments.preset], folder)
    print(f"The tables and figures are in {folder}.")
    if broken:
        raise SystemExit(f"These broke off: {', '.join(broken)}. Run again to retry their fits.")


if __name__ == "__main__":
    main()
