"""XLA options that suit the samplers' code on a CPU."""

import functools
from typing import Any

import jax

Options = dict[str, Any]

# No option set here lets the YNNPACK library fuse a product with a sum, which jaxlib 0.10.2 gets
# wrong beyond 32,768 rows (jax-ml/jax issue 39103).
PLAIN_OPTIONS: Options = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
# Setting that library up costs more than a small network's whole reduction, and it slows a
# convolutional one too.
CONVOLUTION_OPTIONS: Options = {"xla_cpu_experimental_ynn_fusion_type": ""}
LOOP_OPTIONS: Options = {
    **CONVOLUTION_OPTIONS,
    # The chains already fill the cores, so splitting an operation among threads only adds waits.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
SMALL_OPTIONS: Options = {
    **PLAIN_OPTIONS,
    # A plain sum is vectorised and fused with its terms, and a tree of sums is neither. The last
    # pass removes `optimization_barrier` before fusion, which is what the barriers are for.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter,"
    "cse_barrier_expander",
    "xla_backend_optimization_level": 1,  # higher levels compile longer, and run no faster
}
ONCE_OPTIONS: Options = {**SMALL_OPTIONS, "xla_backend_optimization_level": 0}


def on_accelerator() -> bool:
    """Whether JAX computes on a GPU or the like."""
    return jax.default_backend() != "cpu"


@functools.cache
def options_serve() -> bool:
    """XLA's options come and go, and an unknown one is an error."""
    if on_accelerator():
        return False
    try:
        jax.jit(jax.lax.optimization_barrier, compiler_options=ONCE_OPTIONS).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
