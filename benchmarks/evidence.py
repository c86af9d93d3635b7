"""Measure the evidence backends: their speed, their verdicts and how they scale.

docs/reference/benchmarks.md has the method and the current figures. Rows are kept in a folder as
they come, so run the same command again to resume, and delete the folder to start afresh. It needs
Linux.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the tests hold the known answers

import jax
from studies import hard, modes, scaling, simulated, speed, verdicts

STUDIES = {
    "speed": speed.speed,
    "hard": hard.hard,
    "nested": hard.nested,
    "modes": modes.modes,
    "calibration": verdicts.calibration,
    "large": simulated.large,
    "low_effort": verdicts.low_effort,
    "scaling": scaling.scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}, {len(os.sched_getaffinity(0))} cores")
    for name in arguments.only:
        print(f"\n{name}: {STUDIES[name].__doc__}", flush=True)
        STUDIES[name](arguments.folder)


if __name__ == "__main__":
    main()
