"""A Python process that calls functions for its parent, and ends when its parent does.

The pools of `multiprocessing` either fork, which deadlocks JAX, or import the main script again,
which needs a guard. Those of loky outlive a killed parent, and go on fitting. This file is also
the child's script, and imports nothing from bnnz.
"""

import _thread
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

_GRACE = 5.0  # seconds in which to write a checkpoint and clean up
_CACHE = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")


class ChildDiedError(RuntimeError):
    """The process ended before it answered."""


def child_environment(platforms: str) -> dict[str, str]:
    """The variables with which another Python imports what this one does, and shares its cache."""
    import jax  # only in the parent

    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    cache = {
        name.upper(): str(value)
        for name in _CACHE
        if (value := jax.config.values[name]) is not None
    }
    return {**os.environ, **cache, "PYTHONPATH": paths, "JAX_PLATFORMS": platforms}


class Child:
    """The parent's end. `platforms` are those that its JAX may use."""

    def __init__(self, platforms: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=child_environment(platforms),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self._requests: Any = self._process.stdin
        self._answers: Any = self._process.stdout
        self._turn = threading.Lock()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` in the child. The function must be importable."""
        try:
            with self._turn:
                pickle.dump((function, arguments), self._requests)
                self._requests.flush()
                return pickle.load(self._answers)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.dismiss()
            raise ChildDiedError(
                f"The worker's process ended with status {self.wait()}. If that is -9, it may have "
                "run out of memory."
            ) from None

    def dismiss(self) -> None:
        """Tell the child to stop."""
        with contextlib.suppress(OSError):
            self._requests.close()

    def wait(self) -> int:
        """The exit status of a dismissed child."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2 * _GRACE)
        self._process.kill()
        self._answers.close()
        return self._process.wait()


def _serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a model prints must not pass for an answer
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                waiting.put(pickle.load(requests))
        except (EOFError, pickle.UnpicklingError):
            pass
        except BaseException:
            traceback.print_exc()
        _thread.interrupt_main()
        waiting.put((time.sleep, (0,)))  # an idle main thread must wake to see the interrupt
        time.sleep(_GRACE)
        os._exit(1)

    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=listen, daemon=True).start()
        while True:
            function, arguments = waiting.get()
            pickle.dump(function(*arguments), answers)
            answers.flush()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
