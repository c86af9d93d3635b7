"""Several replicates' calls of compiled code, as one vectorised call.

One small kernel leaves most of an accelerator idle, and several side by side do not. Each replicate
keeps its own thread and its own Python, and waits at each compiled call until all the others are
waiting too. Those that ask for the same code then get it from one program.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bnnz._core import jax_settings

Arguments = tuple[Any, ...]
Vectorised = Callable[[list[Arguments]], list[Any]]

_here = threading.local()


class _Request(NamedTuple):
    vectorised: Vectorised
    arguments: Arguments
    answer: Future[Any]


class _Team:
    def __init__(self, size: int) -> None:
        self._size, self._num_working, self._lock = size, size, threading.Lock()
        self._requests: dict[Hashable, list[_Request]] = defaultdict(list)

    def call(self, kind: Hashable, vectorised: Vectorised, arguments: Arguments) -> Any:
        request = _Request(vectorised, arguments, Future())
        with self._lock:
            self._requests[kind].append(request)
            self._serve()
        return request.answer.result()

    def leave(self) -> None:
        with self._lock:
            self._num_working -= 1
            self._serve()

    def _serve(self) -> None:
        if sum(map(len, self._requests.values())) < self._num_working:
            return
        while self._requests:
            _, requests = self._requests.popitem()
            # Copies fill the places of those that are absent, so that one size is compiled.
            padded = requests + requests[:1] * (self._size - len(requests))
            try:
                answers = requests[0].vectorised([request.arguments for request in padded])
            except Exception as error:
                for request in requests:
                    request.answer.set_exception(error)
            else:
                for request, answer in zip(requests, answers, strict=False):
                    request.answer.set_result(answer)


def together(tasks: Sequence[Callable[[], None]]) -> None:
    """Do the tasks, with their compiled calls joined."""
    team, settings = _Team(len(tasks)), jax_settings.current()

    def work(task: Callable[[], None]) -> None:
        _here.team = team
        with jax_settings.applied(settings):  # one that leaves may make the others' calls
            try:
                task()
            finally:
                team.leave()

    with ThreadPoolExecutor(len(tasks), thread_name_prefix="bnnz") as pool:
        list(pool.map(work, tasks))


def team_for(arguments: Arguments) -> _Team | None:
    """This thread's team, unless it has none, or the call is part of a trace."""
    team = getattr(_here, "team", None)
    is_traced = team and any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(arguments))
    return None if is_traced else team


def vectorise(function: Callable[..., Any], static: tuple[int, ...]) -> Vectorised:
    """For lists of calls that differ only in their arrays, and that share a target's data."""

    def run(calls: list[Arguments]) -> list[Any]:
        flat = [jax.tree.flatten(_without(call, static)) for call in calls]
        data = [getattr(calls[0][0], name, None) for name in "xy"]
        leaves, structure = flat[0]
        shared = {i: leaf for i, leaf in enumerate(leaves) if any(leaf is part for part in data)}
        own = [{i: leaf for i, leaf in enumerate(found) if i not in shared} for found, _ in flat]
        return compiled(structure, tuple(calls[0][place] for place in static), shared, own)

    def side_by_side(structure: Any, constants: Arguments, shared: Any, own: list[Any]) -> Any:
        def one(mine: Any) -> Any:
            leaves = [leaf for _, leaf in sorted((shared | mine).items())]
            arguments = list(jax.tree.unflatten(structure, leaves))
            for place, constant in zip(static, constants, strict=True):
                arguments[place] = constant
            return function(*arguments)

        stacked = jax.vmap(one)(jax.tree.map(lambda *parts: jnp.stack(parts), *own))
        return [jax.tree.map(lambda part, i=i: part[i], stacked) for i in range(len(own))]

    compiled = jax.jit(side_by_side, static_argnums=(0, 1))
    return run


def kind_of(arguments: Arguments, static: tuple[int, ...]) -> Hashable:
    """What calls of one function must have in common, to be joined."""
    leaves, structure = jax.tree.flatten(_without(arguments, static))
    types = tuple((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    data = tuple(id(getattr(arguments[0], name, None)) for name in "xy")
    return structure, types, data, tuple(arguments[place] for place in static)


def _without(arguments: Arguments, places: tuple[int, ...]) -> Arguments:
    return tuple(None if i in places else argument for i, argument in enumerate(arguments))
