"""The one loop that runs every backend: threads, progress and interrupts."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bnnz._backends.base import Outcome, Sampler

_TURN_SECONDS = 0.25  # a lane then yields its thread, so that all lanes advance together
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"


def drive(sampler: Sampler[Any], seed: int, progress: bool) -> Outcome:
    """Run all of a sampler's lanes to their end, and combine them.

    Compiled code releases the interpreter lock, so threads keep every core busy. The calling
    thread only waits, and so sees Ctrl-C at once.
    """
    name = type(sampler.settings).__name__
    # The BLAS library's own threads would spin on the cores that the lanes need.
    with (
        contextlib.closing(sampler),
        threadpool_limits(1, "blas"),
        progress_bar(name, progress) as bar,
    ):
        return sampler.finish(_run_lanes(sampler, seed, bar))


def _run_lanes(sampler: Sampler[Any], seed: int, bar: tqdm) -> list[Any]:
    states: list[Any] = [None] * sampler.num_lanes
    shares = [0.0] * sampler.num_lanes
    x64 = jax.enable_x64.value  # as a context, it does not reach other threads
    stopping = threading.Event()

    def take_turn(lane: int, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        with jax.enable_x64(x64):
            if states[lane] is None:
                states[lane] = sampler.start(lane, jax.random.fold_in(jax.random.key(seed), lane))
            shares[lane] = sampler.progress(states[lane])
            while shares[lane] < 1 and not stopping.is_set():
                states[lane] = sampler.advance(states[lane])
                shares[lane] = sampler.progress(states[lane])
                if time.monotonic() > deadline:
                    break
        return lane

    num_threads = _num_cores() if sampler.target.program.thread_safe else 1
    pool = ThreadPoolExecutor(num_threads, thread_name_prefix="bnnz")
    # The first turn runs alone, or every thread would compile the same code.
    running: set[Future[int]] = {pool.submit(take_turn, 0, 0.0)}
    waiting = deque(range(1, sampler.num_lanes))
    try:
        while running:
            done, running = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
            if done:
                waiting.extend(lane for future in done if shares[lane := future.result()] < 1)
                running |= {pool.submit(take_turn, lane, _TURN_SECONDS) for lane in waiting}
                waiting.clear()
            bar.update(max(0.0, sum(shares) / len(shares) - bar.n))
    finally:
        stopping.set()
        pool.shutdown(wait=False, cancel_futures=True)
        wait([future for future in running if not future.cancelled()], timeout=2)
    return states


def _num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextlib.contextmanager
def progress_bar(name: str, progress: bool) -> Iterator[tqdm]:
    """A plain text bar, which needs no widgets. In a log file it is redrawn only now and then."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with tqdm(
        total=1.0,
        desc=name,
        bar_format=_BAR,
        disable=not progress,
        mininterval=0.2 if watched else 5.0,
        miniters=0,
        smoothing=0.05,
    ) as bar:
        yield bar
