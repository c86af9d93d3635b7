"""The one owner of compiled code, which keeps that of the latest programs and lets the rest go.

One fit's code takes about 20 MB and 500 memory maps, and Linux ends a process at 65,530 maps.
JAX keeps a function's code for as long as the function lives, which for one at the top of a module
is for ever. So the decorators here compile a copy of the function, which dies with its place in
the cache. Use them in place of `jax.jit`.

A decorated function takes its arguments by position. The first is a program, or has one as its
`program`. Those named in the decorator are static.
"""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax

from bnnz._compile import options
from bnnz._compile.convolutions import with_quick_convolutions

MOST_PROGRAMS = 16
# Of one function for one program, by shapes and static arguments. Predictions for one number of
# rows take up to four.
MOST_VARIANTS = 16
# A compiled function takes about 130 maps for each 400 equations of its model, or part of them. So
# deep networks, or programs with many variants, are kept in smaller numbers: up to half the limit.
_MOST_UNITS, _EQUATIONS_PER_UNIT = 256, 400
_WIDE = 10_000  # dimensions, beyond which a dense network's time goes on its matrix products

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


class Owner(Hashable, Protocol):
    """What the cache needs of a program."""

    @property
    def convolves(self) -> bool: ...

    @property
    def dimension(self) -> int: ...

    @property
    def num_equations(self) -> int: ...


# By program, the latest last, and by function: an `lru_cache` of its variants.
_kept: OrderedDict[Owner, dict[Function, Any]] = OrderedDict()
_LOCK = threading.Lock()


def jit(*static: str) -> Decorator:
    """For code with no long loop."""
    return _cached(static, options.PLAIN_OPTIONS, options.CONVOLUTION_OPTIONS)


def jit_inner() -> Decorator:
    """For a function that other compiled code calls, and whose options it takes."""
    return _cached((), None, None)


def jit_loop(*static: str) -> Decorator:
    """For a long loop on a model of any size."""
    return _cached(static, options.LOOP_OPTIONS, options.CONVOLUTION_OPTIONS, options.WIDE_OPTIONS)


def jit_chain() -> Decorator:
    """For the loop of a few chains, which takes nearly all of their run's time."""
    return _cached((), options.CHAIN_OPTIONS, options.CONVOLUTION_OPTIONS)


def jit_small(*static: str) -> Decorator:
    """For a long loop on a small model, or on a population of them."""
    return _cached(static, options.SMALL_OPTIONS, options.CONVOLUTION_OPTIONS)


def jit_pass(*static: str) -> Decorator:
    """For one pass over a run's points, which takes less time than its compilation."""
    return _cached(static, options.PASS_OPTIONS, options.CONVOLUTION_OPTIONS)


def jit_once(*static: str) -> Decorator:
    """For code that runs so seldom that its compilation is all that counts."""
    return _cached(static, options.ONCE_OPTIONS, options.ONCE_OPTIONS)


def clear() -> None:
    """Let all the code go."""
    with _LOCK:
        _kept.clear()


def _find(program: Owner, function: Function, variant: Hashable, make: Function) -> Function:
    with _LOCK:
        code = _kept.setdefault(program, {})
        _kept.move_to_end(program)
        if function not in code:
            code[function] = functools.lru_cache(MOST_VARIANTS)(make)
        misses = code[function].cache_info().misses
        found = code[function](program.convolves, program.dimension > _WIDE, variant)
        if code[function].cache_info().misses > misses:
            while len(_kept) > (MOST_PROGRAMS if _units() <= _MOST_UNITS else 1):
                _kept.popitem(last=False)
        return found


def _units() -> int:
    return sum(
        variants.cache_info().currsize * -(-program.num_equations // _EQUATIONS_PER_UNIT)
        for program, code in _kept.items()
        for variants in code.values()
    )


def _cached(
    static: tuple[str, ...],
    usual: options.Options | None,
    convolving: options.Options | None,
    wide: options.Options | None = None,
) -> Decorator:
    def decorate(function: Function) -> Function:
        names = list(inspect.signature(function).parameters)
        places = tuple(map(names.index, static))

        def new_copy(convolves: bool, is_wide: bool, _variant: Hashable) -> Function:
            @functools.wraps(function)
            def copy(*arguments: Any) -> Any:
                return function(*arguments)

            if usual is None or options.on_accelerator():
                return jax.jit(copy, static_argnums=places)
            chosen = options.usable(
                (convolving if convolves else wide if is_wide else None) or usual
            )
            own = with_quick_convolutions(copy) if convolves else copy
            return jax.jit(own, static_argnums=places, compiler_options=chosen)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            program = getattr(arguments[0], "program", arguments[0])
            shapes = (getattr(leaf, "shape", None) for leaf in jax.tree.leaves(arguments))
            variant = (jax.default_device.value, *(arguments[i] for i in places), *shapes)
            return _find(program, function, variant, new_copy)(*arguments)

        return call

    return decorate
