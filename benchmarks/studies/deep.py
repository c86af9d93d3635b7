"""The two deep networks at the paper's sizes, on random data: a step's cost, and peak memory."""

import functools
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import optax

import bnnz
from bnnz._backends import batches
from bnnz._networks import layers
from bnnz._running.preparation import prepare

_ROUNDS, _BLOCKS = 3, 8


class Case(NamedTuple):
    network: Any
    module: Any  # the same layers, in plain Flax
    num_train: int
    num_test: int
    batch_size: int
    optax_steps: int  # in a round

    def data(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        if isinstance(self.network, bnnz.ResNet):
            return rng.random((count, 32, 32, 3), np.float32), rng.integers(10, size=count)
        return rng.integers(20_000, size=(count, 100)), rng.integers(2, size=count)

    def sghmc(self, **changes: Any) -> bnnz.SGHMC:
        paper = {"integrator": "euler", "learning_rate": 0.1, "momentum_decay": 0.9}
        return bnnz.SGHMC(
            **paper, batch_size=self.batch_size, num_annealing=0, num_chains=1, **changes
        )


CASES = {
    "ResNet-20": Case(
        bnnz.ResNet(augment=True), layers.ResNet(3, 16, "batch", 0.0, 10), 50_000, 10_000, 128, 10
    ),
    "CNN-LSTM": Case(
        bnnz.CNNLSTM(), layers.CNNLSTM(20_000, 128, 64, 5, 4, 70, 0.0, 2), 20_000, 25_000, 32, 200
    ),
}


def optax_round(case: Case, x: np.ndarray, y: np.ndarray) -> Callable[[], int]:
    """The usual loop: one jitted step for each batch. In a jitted loop, convolutions crawl."""
    optimiser, rng = optax.sgd(0.01, momentum=0.9), np.random.default_rng(0)
    rest = jax.jit(case.module.init, static_argnums=2)(jax.random.key(0), x[:1], False)
    params = rest.pop("params")

    def loss(params: Any, rest: Any, x: jax.Array, y: jax.Array) -> Any:
        logits, rest = case.module.apply({"params": params, **rest}, x, True, mutable=list(rest))
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), rest

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: Any, x: jax.Array, y: jax.Array) -> Any:
        params, rest, state = carry
        gradient, rest = jax.grad(loss, has_aux=True)(params, rest, x, y)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(params, updates), rest, state

    carry = params, rest, optimiser.init(params)

    def run() -> int:
        nonlocal carry
        for rows in rng.integers(len(x), size=(case.optax_steps, case.batch_size)):
            carry = step(carry, x[rows], y[rows])
        jax.block_until_ready(carry)
        return case.optax_steps

    return run


def sghmc_round(case: Case, x: np.ndarray, y: np.ndarray) -> Callable[[], int]:
    """One stretch as `fit` runs it, with its augmentation, noise and check of stability."""
    settings = case.sghmc(cycle_length=10_000, num_burn_in=1, preconditioner="none")
    sampler = settings._prepare(prepare(case.network, x, y, None)[0])
    # In the first sampling cycle, where the noise is at its full strength.
    state = sampler.start(0, jax.random.key(0))._replace(step=10_000)

    def run() -> int:
        return jax.block_until_ready(sampler.advance(state)).step - state.step

    return run


def steps() -> None:
    print(f"\nOne step at the paper's sizes, median of {_ROUNDS} alternating rounds")
    for name, case in CASES.items():
        data = case.data(case.num_train)
        runs = [make(case, *data) for make in (optax_round, sghmc_round)]
        rounds = [[_seconds_per_step(run) for run in runs] for _ in range(1 + _ROUNDS)]
        plain, ours = 1e3 * np.median(rounds[1:], axis=0)
        print(f"  {name:10} Optax {plain:.1f} ms, SGHMC {ours:.1f} ms: {ours / plain:.2f} of Optax")


def memory() -> None:
    print("\nPeak memory of a short fit on all the rows, and of its test scores")
    for name in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(f"  {name:10} {fresh.submit(_peak_gb, name).result():.2f} GB", flush=True)


def _seconds_per_step(run: Callable[[], int]) -> float:
    start = time.perf_counter()
    count = run()
    return (time.perf_counter() - start) / count


def _peak_gb(name: str) -> float:
    case = CASES[name]
    train, test = case.data(case.num_train), case.data(case.num_test)
    backend = case.sghmc(cycle_length=10, num_burn_in=1, num_cycles=1, preconditioner="adaptive")
    full_pass = batches.full_pass  # each block's memory is freed, so the first few stand for all
    with (
        mock.patch.object(batches, "full_pass", lambda *given: full_pass(*given)[:_BLOCKS]),
        warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning),
    ):
        bnnz.fit(case.network, *train, backend=backend, progress=False).score(*test)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
