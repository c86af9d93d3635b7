"""Compile the samplers' loops."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA hands a CPU's reductions to the YNNPACK library, whose set-up costs more than the whole
# reduction at a small network's sizes. The option is experimental, so it is tried before use.
_PLAIN_LOOPS = {"xla_cpu_experimental_ynn_fusion_type": ""}


@functools.cache
def _options() -> dict[str, Any]:
    try:
        jax.jit(lambda: 0, compiler_options=_PLAIN_LOOPS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _PLAIN_LOOPS


def jit_loop(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for a loop of many small operations, with the named arguments static."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled() -> Callable[..., Any]:
            return jax.jit(function, static_argnames=static, compiler_options=_options())

        return functools.wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    return decorate
