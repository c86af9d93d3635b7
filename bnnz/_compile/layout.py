"""Rearrange a traced computation so that a population of small models runs fast.

A model written the usual way, `tanh(x @ w)`, has a handful of units on the last axis, where they
leave a processor's vector registers empty. And XLA calls a library for each member of a batch of
tiny matrix products. `rearranged` computes the same values with the long axis last, and with such
products as fused multiply-adds. It wraps each operation in transposes, which XLA then cancels.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bnnz._compile import rewriting
from bnnz._compile.rewriting import Operand

_LONG = 32  # a shorter axis is not worth moving
_TINY = 64  # multiply-adds for each entry of the long axis
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_REDUCTIONS = frozenset({"reduce_max", "reduce_min", "reduce_sum"})
_ELEMENTWISE = frozenset(
    "abs add add_any and convert_element_type copy cos div eq erf erfc exp expm1 ge gt integer_pow "  # noqa: SIM905
    "is_finite le log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign sin sqrt "
    "square stop_gradient sub tanh".split()
)


def rearranged(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, laid out for `vmap` over the arguments.

    Custom derivative rules are lost, so differentiate inside `function`, and never outside.
    """
    return rewriting.rewritten(_rule, function, *arguments)


def _rule(equation: Any, operands: list[Operand]) -> list[Operand] | None:
    """An operand that `varies` differs between the members of the population."""
    name, values = equation.primitive.name, [value for value, _ in operands]
    if name in _CALLS:
        return rewriting.evaluate(_rule, equation.params[_CALLS[name]], operands)
    varies = any(operand.varies for operand in operands)
    if name == "dot_general" and varies:
        result = _product(equation, *operands)
    elif name in _ELEMENTWISE and (axis := _long_axis(equation.outvars[0].aval.shape)) is not None:
        turned = [jnp.moveaxis(value, axis, -1) if jnp.ndim(value) else value for value in values]
        result = jnp.moveaxis(equation.primitive.bind(*turned, **equation.params), -1, axis)
    elif name in _REDUCTIONS and (axis := _long_axis(jnp.shape(values[0]))) is not None:
        result = _reduction(equation, values[0], axis)
    else:
        return None
    return [Operand(result, varies)]


def _long_axis(shape: tuple[int, ...]) -> int | None:
    """The axis to move to the end, if there is one."""
    if len(shape) < 2 or shape[-1] >= _LONG or max(shape) < _LONG:
        return None
    return shape.index(max(shape))


def _reduction(equation: Any, value: jax.Array, axis: int) -> jax.Array:
    rewriting.require_known(equation, ("axes",))
    order = [*(i for i in range(value.ndim) if i != axis), axis]
    axes = equation.params["axes"]
    moved = {**equation.params, "axes": tuple(sorted(map(order.index, axes)))}
    result = equation.primitive.bind(jnp.transpose(value, order), **moved)
    kept = [i for i in order if i not in axes]
    return jnp.transpose(result, [kept.index(i) for i in sorted(kept)])


def _product(equation: Any, left: Operand, right: Operand) -> jax.Array:
    """A `dot_general`, with the operand that varies first, or else written out if it is tiny."""
    rewriting.require_known(equation, ("dimension_numbers", "precision", "preferred_element_type"))
    (a, a_varies), (b, b_varies) = left, right
    (a_summed, b_summed), (batch, _) = equation.params["dimension_numbers"]
    shapes = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    plain = (
        all(s.dtype == shapes[0].dtype and s.size for s in shapes) and shapes[0].dtype.kind == "f"
    )
    if batch or len(a_summed) > 1 or not (plain and shapes[0].ndim and shapes[1].ndim):
        return equation.primitive.bind(a, b, **equation.params)
    a = jnp.moveaxis(a, a_summed[0], -1) if a_summed else a[..., None]
    b = jnp.moveaxis(b, b_summed[0], -1) if b_summed else b[..., None]
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    swap = len(a) > len(b) if a_varies and b_varies else b_varies
    a, b = (b, a) if swap else (a, b)
    sizes = len(a), len(b), a.shape[1]
    if not (a_varies and b_varies) or math.prod(sizes) > _TINY * max(sizes):
        result = jnp.matmul(a, b.T, precision=equation.params["precision"])
    elif len(b) > a.shape[1]:
        # Without the barriers XLA would compute an operand anew for every use of it.
        b = jax.lax.optimization_barrier(b.T)
        result = (a[:, :, None] * b).sum(axis=1)
    else:
        a, b = jax.lax.optimization_barrier(a), jax.lax.optimization_barrier(b)
        result = (a[:, None, :] * b).sum(axis=2)
    return (result.T if swap else result).reshape(equation.outvars[0].aval.shape)
