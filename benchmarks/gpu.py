"""Check every backend against a known answer on this device, and time two jobs that suit a GPU.

It downloads nothing. It also runs on a CPU, where it has nothing to compare SMC with.
"""

import argparse
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the tests hold the known answers

import jax
import numpy as np
from studies import deep, problems
from studies.records import Row, timed

import bnnz
from bnnz._compile.options import on_accelerator
from tests.problems import Conjugate

# In posterior sds: four errors of the 400 draws that SGHMC, the shortest, makes.
MOST_MISS = 0.2


def answers() -> bool:
    """Conjugate regression, whose posterior and evidence are exact."""
    problem, verdicts = Conjugate(num_weights=8), []
    mean, covariance = problem.posterior()
    sd = np.sqrt(np.diag(covariance))
    for backend in ("nested", "smc", "hmc", "mclmc", "sghmc", "map"):
        with warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning):
            row = timed(lambda backend=backend: {"result": problem.fit(backend)})
        result, draws = row["result"], row["result"].draws["w"]
        misses = {"mean": np.abs((draws.mean(axis=0) - mean) / sd).max()}
        if len(draws) > 1:
            misses["sd"] = np.abs(draws.std(axis=0) / sd - 1).max()
        is_right = result.diagnose().ok and max(misses.values()) <= MOST_MISS
        figures = ", ".join(f"{name} off by {miss:.2f}" for name, miss in misses.items())
        if result.log_evidence is not None:
            miss = result.log_evidence - problem.log_evidence()
            is_right &= abs(miss) <= 4 * result.log_evidence_error
            figures += f", log Z by {miss:+.2f} ± {result.log_evidence_error:.2f}"
        print(
            f"  {backend:7} {'right' if is_right else 'WRONG'} {row['seconds']:5.1f} s  {figures}"
        )
        verdicts.append(is_right)
    return all(verdicts)


def resnet() -> bool:
    """An SGHMC step on ResNet-20. The target is 1.1 times Optax's."""
    deep.steps(["ResNet-20"])
    return True


def smc() -> bool:
    """Default SMC on the (50,) network of Boston housing. A GPU gets more particles."""
    runs = {jax.default_backend(): _wide_run()}
    if on_accelerator():
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, _use_cpu) as fresh:
            runs["cpu"] = fresh.submit(_wide_run).result()
    for name, run in runs.items():
        miss, cost = run["log_evidence"] - run["reference"], run["seconds"] * run["error"] ** 2
        print(
            f"  {name:4} {run['seconds']:.0f} s, miss {miss:+.2f} ± {run['error']:.2f}, "
            f"seconds by squared error {cost:.3g}, failed checks {run['failed']}"
        )
    return not any(run["failed"] for run in runs.values())


def _use_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")


def _wide_run() -> Row:
    return problems.solve(problems.network("50", "tanh", "layer"), "SMC", {}, seed=0)


def main() -> None:
    parts = {part.__name__: part for part in (answers, resnet, smc)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    names, wrong = parser.parse_args().only, []
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in names:
        print(f"\n{name}: {parts[name].__doc__}", flush=True)
        wrong += [] if parts[name]() else [name]
    if wrong:
        raise SystemExit(f"These went wrong: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
