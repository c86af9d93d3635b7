"""Derivatives that stay finite where the data put an operation at its singular point.

A row with no exposure has the mean `rate * 0`, by which a negative binomial divides. The density of
that row does not depend on the rate. But the chain rule multiplies an infinite slope by zero, and
the whole gradient is NaN. The same happens to `sqrt(a * x)` and `exp(a * log(x))` at x = 0, and in
the branch that a `where` or a mask leaves out.

If an operand is singular for a whole range of the parameters, it is constant there. So zero is the
right derivative of such an entry, and this rewriting gives it that. No value changes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bnnz._compile import jaxprs, rewriting
from bnnz._compile.rewriting import Operand

_SINGULAR = frozenset({"div", "integer_pow", "log", "log1p", "pow", "rsqrt", "sqrt"})
_SCALING = frozenset({"exp", "expm1", "mul", "square"})  # their slopes hold an operand or a result
_CALLS = {"jit": "jaxpr"}


def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with a zero derivative wherever an operation is singular."""
    return rewriting.rewritten(_Rule(), function, *arguments)


class _Rule:
    """It follows the values that may be infinite, so that other products cost nothing more."""

    def __init__(self) -> None:
        self._suspects: dict[int, Any] = {}  # by id. Holding each value keeps its id its own

    def __call__(self, equation: Any, operands: list[Operand]) -> list[Operand] | None:
        name = equation.primitive.name
        if name in _CALLS:
            return rewriting.evaluate(self, equation.params[_CALLS[name]], operands)
        is_singular = _may_be_singular(equation)
        is_suspect = is_singular or any(id(operand.value) in self._suspects for operand in operands)
        needs_guard = is_singular or (is_suspect and name in _SINGULAR | _SCALING)
        if needs_guard and _is_differentiated(equation, operands):
            results = [_guarded(equation, operands)]
        elif name in ("scan", "cond"):
            results = rewriting.in_bodies(self, equation, operands, _has_singularity) or []
        else:
            results = []
        results = results or rewriting.bind(equation, operands, equation.params)
        if is_suspect:
            self._suspects |= {id(result.value): result.value for result in results}
        return results


def _may_be_singular(equation: Any) -> bool:
    """Only an array can hold an entry for each row. A scalar's singularity is the model's own."""
    name = equation.primitive.name
    if name not in _SINGULAR or (name == "integer_pow" and equation.params["y"] >= 0):
        return False
    return equation.invars[1 if name == "div" else 0].aval.size > 1


def _has_singularity(part: Any) -> bool:
    return any(equation.primitive.name in _SINGULAR for equation in jaxprs.equations(part))


def _is_differentiated(equation: Any, operands: list[Operand]) -> bool:
    is_real = jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
    return is_real and any(operand.varies for operand in operands)


def _guarded(equation: Any, operands: list[Operand]) -> Operand:
    """At a singular entry the operation is differentiated at 1 instead, and that is discarded."""

    def apply(values: list[Any]) -> jax.Array:
        return rewriting.bind(equation, [Operand(v, True) for v in values], equation.params)[0][0]

    values = [operand.value for operand in operands]
    result = apply(jax.lax.stop_gradient(values))
    is_regular = jnp.isfinite(result)
    for value in values:
        is_regular &= jnp.isfinite(value)
    if equation.primitive.name in ("sqrt", "pow"):  # a root is finite at zero, but not its slope
        is_regular &= (values[0] != 0) | (values[1] >= 1 if values[1:] else False)
    safe = apply([jnp.where(is_regular, value, jnp.ones_like(value)) for value in values])
    return Operand(jnp.where(is_regular, safe, result), True)
