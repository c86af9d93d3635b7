"""Compile the samplers' code, with XLA options that suit small models on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from bnnz._target.convolutions import with_quick_convolutions
from bnnz._target.target import Target

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Setting up the YNNPACK library costs more than a small network's whole reduction, and it slows a
# convolutional one too.
_CONVOLUTION_OPTIONS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
_CHAIN_OPTIONS: dict[str, Any] = {
    **_CONVOLUTION_OPTIONS,
    # The lanes already fill the cores, so splitting an operation among threads only adds waits.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
SMALL_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # A plain sum is vectorised and fused with its terms, and a tree of sums is neither. The last
    # pass removes `optimization_barrier` before fusion, which is what the barriers are for.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter,"
    "cse_barrier_expander",
    "xla_backend_optimization_level": 1,  # higher levels compile longer, and run no faster
}
_ONCE_OPTIONS: dict[str, Any] = {**SMALL_OPTIONS, "xla_backend_optimization_level": 0}


def on_accelerator() -> bool:
    """Whether JAX computes on a GPU or the like."""
    return jax.default_backend() != "cpu"


def jit_loop(*static: str) -> Decorator:
    """`jax.jit` for a long loop on a model of any size, with the named arguments static."""
    return _jit(static, _CHAIN_OPTIONS)


def jit_small(*static: str) -> Decorator:
    """`jax.jit` for a long loop on a small model, or on a population of them."""
    return _jit(static, SMALL_OPTIONS)


def jit_once(*static: str) -> Decorator:
    """`jax.jit` for code that runs so seldom that its compilation is all that counts."""
    return _jit(static, _ONCE_OPTIONS)


def _jit(static: tuple[str, ...], options: dict[str, Any]) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled(convolves: bool) -> Callable[..., Any]:
            own, known = function, options
            if convolves and not on_accelerator():
                own = with_quick_convolutions(function)
                known = options if options is _ONCE_OPTIONS else _CONVOLUTION_OPTIONS
            known = known if _options_serve() else {}
            return jax.jit(own, static_argnames=static, compiler_options=known)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            convolves = any(isinstance(arg, Target) and arg.program.convolves for arg in args)
            return compiled(convolves)(*args, **kwargs)

        return call

    return decorate


@functools.cache
def _options_serve() -> bool:
    """XLA's options come and go, and an unknown one is an error."""
    if on_accelerator():
        return False
    try:
        jax.jit(jax.lax.optimization_barrier, compiler_options=_ONCE_OPTIONS).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
