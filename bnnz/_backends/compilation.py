"""Compile the samplers' code, with XLA options that suit small models on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_LOOP: dict[str, Any] = {
    # Setting up the YNNPACK library costs more than a small network's whole reduction.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # The lanes already fill the cores, so splitting an operation among threads only adds waits.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_ONCE: dict[str, Any] = {**_LOOP, "xla_backend_optimization_level": 0}


def jit_loop(*static: str) -> Decorator:
    """`jax.jit` for a long loop of small operations, with the named arguments static."""
    return _jit(static, _LOOP)


def jit_once(*static: str) -> Decorator:
    """`jax.jit` for code that runs so seldom that its compilation is all that counts."""
    return _jit(static, _ONCE)


def _jit(static: tuple[str, ...], options: dict[str, Any]) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled() -> Callable[..., Any]:
            known = options if _options_exist() else {}
            return jax.jit(function, static_argnames=static, compiler_options=known)

        return functools.wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    return decorate


@functools.cache
def _options_exist() -> bool:
    """XLA's options come and go, and an unknown one is an error."""
    try:
        jax.jit(lambda: 0, compiler_options=_ONCE).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
