"""Time and error of bnnz and of other libraries."""

import importlib.util
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from bnnz._running.preparation import prepare
from studies import peers, problems
from studies.records import Row, collect, timed

PROBLEM = problems.network("2", "tanh", "layer")
LIVE, SEEDS = {"num_live": 100}, list(range(8))
PEERS = {
    "dynesty": peers.dynesty_static,
    "blackjax.nss": peers.blackjax_nss,
    "BlackJAX SMC": peers.blackjax_smc,
}


def own_model(x: jax.Array, y: jax.Array | None = None) -> None:
    """The same network as a user would write it, with the rows first."""

    def normal(name: str, shape: tuple[int, ...], rate: float = 1.0) -> jax.Array:
        scale = numpyro.sample(f"{name}_precision", dist.Exponential(rate)) ** -0.5
        return numpyro.sample(name, dist.Normal(0, scale).expand(shape).to_event(len(shape)))

    hidden = jax.nn.tanh(x @ normal("w1", (x.shape[1], 2)) + normal("b1", (2,)))
    mean = hidden @ normal("w2", (2,), rate=0.5) + normal("b2", ())
    noise = numpyro.sample("noise_precision", dist.Exponential(1.0)) ** -0.5
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def speed(folder: Path) -> None:
    """The 36-dimensional network. Each run has one core, and is timed by the CPU time it uses."""
    slow = [("PolyChord", "pypolychord"), ("dynesty", "dynesty")]
    jobs: list[Row] = [
        {"sampler": name, "settings": LIVE, "seeds": [seed]}
        for seed in SEEDS
        for name, module in slow
        if importlib.util.find_spec(module)
    ]
    # Seed 0 runs twice, and the difference is the compilation.
    jobs += [
        {"sampler": name, "settings": settings, "seeds": [0, *range(count)]}
        for name, settings, count in [
            ("blackjax.nss", LIVE, 8),
            ("Nested", LIVE, 40),
            ("SMC", {}, 12),
            ("SMC, own model", {}, 8),
            ("BlackJAX SMC", {"num_particles": 1024, "target_ess": 0.98, "num_leapfrog": 20}, 8),
            ("BlackJAX SMC", {"num_particles": 128, "target_ess": 0.98, "num_leapfrog": 40}, 16),
        ]
    ]
    runs = collect(folder / "speed.jsonl", measure, jobs, cores=1)
    runs["settings"] = runs.settings.map(lambda settings: str([*settings.values()]))
    table = runs.groupby(["sampler", "settings"], sort=False).apply(_summary)
    table["times_smc"] = table.time_x_mse / table.time_x_mse["SMC"].iloc[0]
    nested = table.loc["Nested"].iloc[0]
    table["time_over_nested"] = table.seconds / nested.seconds
    table["with_compilation"] = (table.seconds + table.compilation) / (
        nested.seconds + nested.compilation
    )
    print(table.round(3).to_string())


def measure(sampler: str, settings: Row, seeds: list[int]) -> list[Row]:
    if sampler in PEERS:
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # it slows single calls
        run = PEERS[sampler](prepare(PROBLEM.model, *PROBLEM.data, False)[0], **settings)
        names = ("log_evidence", "error")
        return [timed(lambda s=s: dict(zip(names, run(s), strict=True), seed=s)) for s in seeds]
    backend, _, own = sampler.partition(", ")
    problem = PROBLEM._replace(model=own_model) if own else PROBLEM
    return [problems.solve(problem, backend, settings, seed) for seed in seeds]


def _summary(runs: pd.DataFrame) -> pd.Series:
    first = runs.cpu_seconds[runs.seed == 0]
    runs = runs.drop_duplicates("seed", keep="last")
    miss, seconds = runs.log_evidence - PROBLEM.log_evidence, runs.cpu_seconds.mean()
    return pd.Series(
        {
            "runs": len(runs),
            "seconds": seconds,
            "compilation": first.iloc[0] - first.iloc[-1],
            "mean_miss": miss.mean(),
            "its_error": miss.sem(),
            "rms_miss": np.sqrt(np.mean(miss**2)),
            "quoted_error": runs.error.mean(),
            "time_x_mse": seconds * np.mean(miss**2),
        }
    )
