"""The one loop that runs every backend: threads, progress, checkpoints and interrupts."""

import contextlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import joblib
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bnnz._backends.base import Answer, Round, Rounds
from bnnz._core import jax_settings
from bnnz._running.checkpoint import Record
from bnnz._target.target import Target

_TURN_SECONDS = 0.25  # a replicate then yields its thread, so that all replicates advance together
_STOP_SECONDS = 0.5  # between checks of the `stop` event, each of which is a message on a cluster
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"


def drive(
    rounds: Rounds[Answer],
    target: Target,
    seed: int,
    name: str,
    progress: bool,
    record: Record | None = None,
    num_threads: int | None = None,
    stop: Any = None,
    notice: Callable[[float], None] = lambda share: None,
) -> Answer:
    """Run each round's replicates to completion, and return the run's answer.

    Compiled code releases the interpreter lock, so threads keep every core busy. The calling thread
    only waits, so it sees Ctrl-C at once. In a worker, the event `stop` takes the place of Ctrl-C.
    `notice` is called on the calling thread with the fraction of the run that is done.
    """
    num_threads = (num_threads or num_cores()) if target.program.thread_safe else 1
    record = record or Record()
    states: Any = None
    num_started = 0
    # The BLAS library's own threads would spin on the cores that the replicates need.
    with (
        contextlib.closing(rounds),
        threadpool_limits(1, "blas"),
        progress_bar(name, progress) as bar,
    ):
        share = 0.0

        def report(done: float) -> None:
            """Report the fraction of the current round that is done. A hidden bar counts none."""
            reached = share + (1 - share) * current.span * done
            bar.update(max(0.0, reached - bar.n))
            notice(reached)

        while True:
            try:
                current = rounds.send(states)
            except StopIteration as end:
                record.end_run()
                bar.update(1 - bar.n)
                return end.value
            numbers = range(num_started, num_started := num_started + current.num_replicates)
            keys = [jax.random.fold_in(jax.random.key(seed), number) for number in numbers]
            if (states := record.finished_round()) is None:
                states = _run_round(current, keys, num_threads, report, record, stop)
                record.end_round(states)
            share += (1 - share) * current.span


def _run_round(
    current: Round[Any],
    keys: list[jax.Array],
    num_threads: int,
    report: Callable[[float], None],
    record: Record,
    stop: Any,
) -> list[Any]:
    """The last states of the replicates that finish by the round's deadline."""
    states = record.unfinished_round(len(keys))
    shares = [0.0 if state is None else current.progress(state) for state in states]
    stopping = threading.Event()

    def is_done(group: range) -> bool:
        return min(shares[replicate] for replicate in group) >= 1

    def store(group: range, new: dict[int, Any]) -> None:
        """In one assignment, so that a checkpoint never holds half of a group's step."""
        states[group.start : group.stop] = [new.get(number, states[number]) for number in group]
        shares[group.start : group.stop] = [current.progress(states[number]) for number in group]

    @jax_settings.applied(jax_settings.current())  # as contexts, they do not reach other threads
    def take_turn(group: range, seconds: float) -> range:
        end = time.monotonic() + seconds
        store(group, {n: current.start(n, keys[n]) for n in group if states[n] is None})
        while not is_done(group) and not stopping.is_set():
            unfinished = [number for number in group if shares[number] < 1]
            advanced = current.advance_group([states[number] for number in unfinished])
            store(group, dict(zip(unfinished, advanced, strict=True)))
            if time.monotonic() > end:
                break
        return group

    # Against a deadline it is better to finish some replicates than to advance them all.
    turn = _TURN_SECONDS if current.deadline == math.inf else math.inf
    pool = ThreadPoolExecutor(num_threads, thread_name_prefix="bnnz")
    # The first turn runs alone, or every thread would compile the same code.
    size = current.group_size
    groups = (range(len(keys))[i : i + size] for i in range(0, len(keys), size))
    waiting = deque(sorted(groups, key=is_done))
    next_look = 0.0
    running: set[Future[range]] = {pool.submit(take_turn, waiting.popleft(), 0.0)}
    try:
        while running and record.now() < current.deadline:
            done, running = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
            if done:
                waiting.extend(group for future in done if not is_done(group := future.result()))
                running |= {pool.submit(take_turn, group, turn) for group in waiting}
                waiting.clear()
            report(sum(shares) / len(shares))
            record.note(states)
            if stop is not None and time.monotonic() > next_look:
                next_look = time.monotonic() + _STOP_SECONDS
                if stop.is_set():
                    raise CancelledError
    except (KeyboardInterrupt, CancelledError):
        stopping.set()
        record.note(states, urgent=True)
        raise
    finally:
        stopping.set()
        pool.shutdown(wait=False, cancel_futures=True)
        # After an error or Ctrl-C nothing follows, so there is no need to wait for the replicates.
        patience = 2 if sys.exception() else None
        wait([future for future in running if not future.cancelled()], patience)
    return [states[replicate] for replicate, share in enumerate(shares) if share >= 1]


def num_cores() -> int:
    """The cores that this process may use, within its affinity and any container's quota."""
    return joblib.cpu_count()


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
