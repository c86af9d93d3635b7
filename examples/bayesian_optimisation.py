"""Minimise three test functions by Thompson sampling from a network, and by a Gaussian process.

Stop it at any time, and run it again to resume. docs/reference/benchmarks.md has the findings.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import bnnz

NUM_FIRST, NUM_ADDED, NUM_SEEDS = 10, 30, 10
NUM_STARTS, NUM_DESCENT_STEPS, NUM_CANDIDATES = 32, 100, 1000
NETWORK = bnnz.MLP((16, 16), likelihood=bnnz.Regression(noise_rate=1e-4))  # there is no noise
REFIT = bnnz.MCLMC(num_chains=4, num_draws=25, thinning=40)


def branin(x: np.ndarray) -> np.ndarray:
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(x: np.ndarray) -> np.ndarray:
    widths = np.array([[3, 10, 30], [0.1, 10, 35]] * 2)
    centres = [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
    squares = np.sum(widths * (x[:, None] - np.array(centres) / 1e4) ** 2, axis=2)
    return -np.exp(-squares) @ [1.0, 1.2, 3.0, 3.2]


def ackley(x: np.ndarray) -> np.ndarray:
    z = 15 * x - 5  # so that the minimum is not at the centre
    bowl, ripples = np.sqrt(np.mean(z**2, axis=1)), np.mean(np.cos(2 * np.pi * z), axis=1)
    return 20 + np.e - 20 * np.exp(-0.2 * bowl) - np.exp(ripples)


class Problem(NamedTuple):
    """A function on the unit cube, and its least value."""

    function: Callable[[np.ndarray], np.ndarray]
    dimension: int
    minimum: float


PROBLEMS = {
    "Branin": Problem(branin, 2, 0.397887),
    "Hartmann": Problem(hartmann, 3, -3.86278),
    "Ackley": Problem(ackley, 5, 0.0),
}


@jax.jit
def minimiser(function: Any, starts: jax.Array) -> jax.Array:
    """The lowest point that Adam reaches from any start. `function` has one draw."""
    adam = optax.adam(optax.linear_schedule(0.05, 0.0, NUM_DESCENT_STEPS))

    def step(_: int, state: Any) -> Any:
        x, moments = state
        change, moments = adam.update(jax.grad(lambda x: function(x).sum())(x), moments)
        return jnp.clip(x + change, 0, 1), moments

    ends, _ = jax.lax.fori_loop(0, NUM_DESCENT_STEPS, step, (starts, adam.init(starts)))
    return ends[jnp.argmin(function(ends)[0])]


def by_network(x: np.ndarray, y: np.ndarray, rng: np.random.Generator, last: Any) -> Any:
    """Refit from the last result, pick one draw, and minimise its function by its gradient."""
    seed = int(rng.integers(2**31))
    result = bnnz.fit(NETWORK, x, y, backend=REFIT, start=last, seed=seed, progress=False)
    draw = result.function(draws=rng.integers(len(result.draws["bias_1"])))
    return minimiser(draw, rng.random((NUM_STARTS, x.shape[1]))), result


def by_process(x: np.ndarray, y: np.ndarray, rng: np.random.Generator, _: Any) -> Any:
    """Thompson sampling among candidates, of which half lie near the best point so far."""
    kernel = kernels.ConstantKernel() * kernels.Matern([0.5] * x.shape[1], (0.03, 10), nu=2.5)
    process = GaussianProcessRegressor(kernel, alpha=1e-6, normalize_y=True).fit(x, y)
    candidates = rng.random((NUM_CANDIDATES, x.shape[1]))
    candidates[::2] = np.clip(rng.normal(x[y.argmin()], 0.05, candidates[::2].shape), 0, 1)
    mean, covariance = process.predict(candidates, return_cov=True)
    covariance += 1e-8 * y.var() * np.eye(NUM_CANDIDATES)
    return candidates[rng.multivariate_normal(mean, covariance, method="cholesky").argmin()], None


def at_random(x: np.ndarray, y: np.ndarray, rng: np.random.Generator, _: Any) -> Any:
    return rng.random(x.shape[1]), None


METHODS = {"network": by_network, "Gaussian process": by_process, "random": at_random}


def regret(problem: Problem, method: Callable[..., Any], seed: int) -> float:
    """The best value found, less the minimum. All methods share their first points."""
    x = stats.qmc.LatinHypercube(problem.dimension, rng=seed).random(NUM_FIRST)
    rng, last = np.random.default_rng([seed, 1]), None
    for _ in range(NUM_ADDED):
        point, last = method(x, problem.function(x), rng, last)
        x = np.vstack([x, point])
    return float(problem.function(x).min() - problem.minimum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="optimisation.csv", type=Path)
    path = parser.parse_args().output
    warnings.simplefilter("ignore")  # such short chains often fail their checks
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    cases = [(p, m, seed) for p in PROBLEMS for m in METHODS for seed in range(NUM_SEEDS)]
    for problem, method, seed in cases[len(rows) :]:
        start = time.process_time()
        found = regret(PROBLEMS[problem], METHODS[method], seed)
        seconds = round(time.process_time() - start, 1)
        rows.append(dict(problem=problem, method=method, seed=seed, regret=found, seconds=seconds))
        pd.DataFrame(rows).to_csv(path, index=False, float_format="%.4g")
    by_case = pd.DataFrame(rows).groupby(["problem", "method"], sort=False)
    print(by_case[["regret", "seconds"]].quantile([0.25, 0.5, 0.75]).unstack().round(3))


if __name__ == "__main__":
    main()
