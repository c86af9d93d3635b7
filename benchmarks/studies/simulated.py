"""Calibration above 100 dimensions, where references are few.

Data that are simulated from a model come with one exact posterior draw: the parameters that made
them. Reverse annealing from it bounds log Z from above, and assumes nothing.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro import handlers

import bnnz
from bnnz._backends.evidence.bidirectional import annealed_both_ways
from bnnz._backends.evidence.pilot import for_tempering
from bnnz._diagnostics import work
from bnnz._running.driver import drive
from bnnz._running.preparation import prepare
from bnnz._target.target import positions_of
from studies import problems
from studies.hard import boston_runs
from studies.records import Row, collect
from studies.verdicts import scored, summary
from tests.problems import Conjugate, paper_network

NETWORKS = ["8/tanh/layer", "8/relu/input", "6 6/tanh/layer", "16/relu/layer", "50/tanh/layer"]
CONJUGATE = ["156", "756"]
NUM_ROWS, NUM_DATA_SETS = 40, 2
NUM_SEEDS = dict.fromkeys(NETWORKS, 4) | dict.fromkeys(CONJUGATE, 5)
NUM_CHAINS, TARGET_ESS = 64, 0.999  # of a reference


def large(folder: Path) -> None:
    """Default SMC above 100 dimensions: on simulated data, and in the runs of the study "hard"."""
    jobs = [
        {"problem": name, "data_set": number}
        for number in range(NUM_DATA_SETS)
        for name in NETWORKS + (CONJUGATE if number == 0 else [])
    ]
    runs = scored(collect(folder / "large.jsonl", _measure, jobs, cores=1))
    boston = boston_runs(folder).query("dimension > 100")
    runs = pd.concat([runs, boston.assign(problem="Boston " + boston.hidden)], ignore_index=True)
    print(summary(runs, "problem"), summary(runs, lambda _: "all"), sep="\n\n")
    outside = (runs.upper < runs.least) | (runs.lower > runs.most)
    print(f"{outside.sum()} runs' bounds lie wholly outside the rigorous ones.")


def _measure(problem: str, data_set: int) -> list[Row]:
    rigorous: Row = {}
    if problem in CONJUGATE:
        linear = Conjugate(num_weights=int(problem), num_rows=NUM_ROWS, prior_sd=1.0)
        known = problems.Problem(linear.model, (linear.x, linear.y), linear.log_evidence(), 0.0)
    else:
        known, rigorous = simulated(problem, data_set, 100 * NETWORKS.index(problem) + data_set)
    return [problems.solve(known, "SMC", {}, seed) | rigorous for seed in range(NUM_SEEDS[problem])]


def simulated(
    problem: str, data_set: int, seed: int, num_chains: int = NUM_CHAINS
) -> tuple[problems.Problem, Row]:
    """Targets from the network's own prior, with Bennett's estimate and the rigorous bounds."""
    hidden, activation, prior = problem.split("/")
    network = paper_network(hidden, prior, activation)

    def model(x: Any, y: Any = None) -> None:
        """As a user's model, whose y is not standardised."""
        network(x, y)

    x = np.asarray(bnnz.datasets.boston(split=data_set + 1)[0].x)[:NUM_ROWS]
    sites = handlers.trace(handlers.seed(model, jax.random.key(seed))).get_trace(x)
    y = np.asarray(sites["y"]["value"])
    target = for_tempering(prepare(model, x, y, None)[0])
    truth = {s.name: np.asarray(sites[s.name]["value"])[None] for s in target.program.latents}
    starts = np.repeat(positions_of(target, truth), num_chains, axis=0)
    found = drive(annealed_both_ways(target, starts, TARGET_ESS), target, 1000, "", False)
    forward, reverse = found.forward, found.reverse
    estimate, error, _ = work.acceptance_ratio(forward, reverse)
    least, most = work.bounds(forward, reverse)
    return problems.Problem(model, (x, y), estimate, error), {"least": least, "most": most}
