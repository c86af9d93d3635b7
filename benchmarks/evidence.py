"""Time the evidence backends beside PolyChord and blackjax.nss, in one run.

The problem is the (2,) layer-prior network on split 7 of Boston housing: 36 dimensions. Every
nested sampler gets the same likelihood, the same number of live points and the same cores.
PolyChord is left out if it is not installed. docs/benchmarks.md has the current figures.
"""

import argparse
import importlib.util
import math
import os
import time
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import numpy as np
import pandas as pd

import bnnz
from bnnz._backends.nested_run import TOLERANCE
from bnnz._backends.population import draw_prior
from bnnz._diagnostics.contours import Contours
from bnnz._running.preparation import prepare

REFERENCE, REFERENCE_ERROR = -142.22, 0.07  # by forward and reverse annealing
NETWORK = bnnz.MLP((2,), prior=bnnz.HierarchicalPrior("layer"))
TRAIN, _ = bnnz.datasets.boston(split=7)

Run = Callable[[int], tuple[Any, Any]]  # from a seed to log Z and its quoted error


def with_bnnz(backend: Any) -> Run:
    def run(seed: int) -> tuple[Any, Any]:
        result = bnnz.fit(NETWORK, *TRAIN, backend=backend, seed=seed, progress=False)
        return result.log_evidence, result.log_evidence_error

    return run


def with_blackjax(num_live: int) -> Run:
    """blackjax.nss at 5D steps, with the batch size, stopping rule and quadrature of `Nested`."""
    target, _ = prepare(NETWORK, *TRAIN, standardize=False)
    batch = num_live // 4
    algorithm = blackjax.nss(
        lambda position: target.densities(position)[0],
        lambda position: target.densities(position)[1],
        num_inner_steps=5 * target.dimension,
        num_delete=batch,
    )
    # Like bnnz's own loops, it runs several times faster without YNNPACK.
    step = jax.jit(algorithm.step, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})

    def run(seed: int) -> tuple[float, float]:
        key = jax.random.key(seed)
        state = jax.jit(algorithm.init)(draw_prior(target, key, num_live)[0].position)
        parts = []
        while not state.integrator.logZ_live - state.integrator.logZ < math.log(TOLERANCE):
            key, subkey = jax.random.split(key)
            state, info = step(subkey, state)
            parts.append(info.particles)
        parts.append(state.particles)
        death = np.concatenate([part.loglikelihood for part in parts], dtype=float)
        birth = np.concatenate([part.loglikelihood_birth for part in parts], dtype=float)
        order = np.argsort(death)
        contours = Contours(death[order], np.where(np.isfinite(birth), birth, np.nan)[order])
        return contours.integrate()[0], contours.error()

    return run


def measure(name: str, run: Run, seed: int) -> dict[str, Any]:
    before, start = os.times(), time.perf_counter()
    log_evidence, error = run(seed)
    seconds, after = time.perf_counter() - start, os.times()
    row = {
        "sampler": name,
        "seed": seed,
        "seconds": seconds,
        "cpu_seconds": sum(after[:4]) - sum(before[:4]),
        "log_evidence": log_evidence,
        "error": error,
        "errors_off": (log_evidence - REFERENCE) / math.hypot(error, REFERENCE_ERROR),
    }
    print(*(f"{v:.2f}" if isinstance(v, float) else v for v in row.values()), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", type=int, default=250, help="live points (default 250)")
    parser.add_argument("--seeds", type=int, default=4, help="runs of each bnnz backend")
    arguments = parser.parse_args()
    samplers: dict[str, tuple[Run, int]] = {
        "Nested": (with_bnnz(bnnz.Nested(num_live=arguments.live)), arguments.seeds),
        "SMC": (with_bnnz(bnnz.SMC()), arguments.seeds),
        "blackjax.nss": (with_blackjax(arguments.live), 1),
    }
    if importlib.util.find_spec("pypolychord"):
        samplers["PolyChord"] = (with_bnnz(bnnz.PolyChord(num_live=arguments.live)), 1)
    else:
        print("PolyChord is not installed, and is left out.")

    print(f"JAX {jax.__version__}, {os.cpu_count()} cores, {arguments.live} live points")
    rows = []
    for name, (run, num_seeds) in samplers.items():
        jax.clear_caches()  # so that each sampler's seed 0 pays for all of its compilation
        rows += [measure(name, run, seed) for seed in range(num_seeds)]
    table = pd.DataFrame(rows)
    print("\nSeed 0 includes compilation.", table.round(2).to_string(index=False), sep="\n")

    times = table.set_index(["sampler", "seed"])[["seconds", "cpu_seconds"]]
    nested = times.loc["Nested"]
    for peer in list(samplers)[2:]:
        for label, ours in (("first run", nested.loc[0]), ("later runs", nested[1:].mean())):
            wall, cpu = times.loc[peer, 0] / ours
            print(
                f"{peer} / Nested, {label}: {wall:.1f} times the time, {cpu:.1f} times the CPU time"
            )


if __name__ == "__main__":
    main()
