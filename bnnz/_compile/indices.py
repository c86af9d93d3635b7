"""Find the indices that JAX would put right in silence: past the end, or negative.

`a[i]` gives the last entry for any i beyond it. A rewriting here disturbs whatever such an index
fetches, so the results change only if they rest on one. Unlike `checkify`, that passes an index
whose row is masked, or which a `where` guards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from bnnz._compile import jaxprs, rewriting
from bnnz._compile.rewriting import Operand

_MODES = jax.lax.GatherScatterMode
# The most that a mark adds: enough to wake a dead unit, and too little to overflow an exponential.
_MARK = 20


def looks_up(part: Any) -> bool:
    """Whether a jaxpr has an index that would be clamped, though it did not ask for that."""
    return any(map(_clamps, jaxprs.equations(part)))


def marking_excess(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with a mark on whatever an index past the end fetches."""
    return rewriting.rewritten(_mark, function, *arguments)


def marking_negatives(function: Callable[..., Any], *arguments: Any) -> Any:
    """Likewise, and also for a negative index that comes from the arguments."""
    return rewriting.rewritten(partial(_unwrap_negatives, {}), function, *arguments)


def _clamps(equation: Any) -> bool:
    if equation.primitive.name == "gather":
        # Under vmap, a[i] becomes a gather that clips, but that keeps its axes as a slice does.
        mode, numbers = equation.params["mode"], equation.params["dimension_numbers"]
        is_slice = mode == _MODES.CLIP and not numbers.collapsed_slice_dims
        # `jnp.take` gives NaN, which is no better. A density's own look-up has batch axes.
        fill = equation.params["fill_value"]
        is_take = mode == _MODES.FILL_OR_DROP and fill != fill and not numbers.operand_batching_dims
        return is_slice or is_take or mode == _MODES.PROMISE_IN_BOUNDS
    return equation.primitive.name == "dynamic_slice"


def _mark(equation: Any, operands: list[Operand]) -> list[Operand] | None:
    if not _clamps(equation):
        return rewriting.in_bodies(_mark, equation, operands, looks_up)
    ((value, varies),), (array, *indices) = (
        rewriting.bind(equation, operands, equation.params),
        operands,
    )
    if equation.primitive.name == "gather":
        zeros = array._replace(value=jnp.zeros(jnp.shape(array.value), bool))
        filling = equation.params | {"mode": _MODES.FILL_OR_DROP, "fill_value": True}
        outside = rewriting.bind(equation, [zeros, *indices], filling)[0].value
    else:
        spans = zip(indices, jnp.shape(array.value), equation.params["slice_sizes"], strict=True)
        outside = jnp.array([(i.value < 0) | (i.value > n - size) for i, n, size in spans]).any()
    if not jnp.issubdtype(value.dtype, jnp.floating):
        marked = value ^ outside if value.dtype == bool else value + outside.astype(value.dtype)
        return [Operand(marked, varies)]
    # Marks differ from entry to entry, or a softmax would cancel them, and from point to point.
    phase = jnp.arange(value.size).reshape(value.shape) + 1000 * jnp.nan_to_num(value)
    marked = jnp.nan_to_num(value) + (_MARK * jnp.cos(phase)).astype(value.dtype)
    return [Operand(jnp.where(outside, marked, value), varies)]


def _unwrap_negatives(
    makers: dict[int, Any], equation: Any, operands: list[Operand]
) -> list[Operand] | None:
    """JAX writes `a[i]` with `where(i < 0, i + n, i)`. Without that, a negative i is outside."""
    makers[id(equation.outvars[0]) if equation.outvars else 0] = equation
    if equation.primitive.name == "jit":
        rule = partial(_unwrap_negatives, makers)
        return rewriting.evaluate(rule, equation.params["jaxpr"], operands)
    if equation.primitive.name == "select_n" and len(operands) == 3 and operands[1].varies:
        test, index, wrapped = equation.invars
        steps = ((makers.get(id(test)), "lt"), (makers.get(id(wrapped)), "add"))
        if jnp.issubdtype(index.aval.dtype, jnp.integer) and all(
            step
            and step.primitive.name == name
            and step.invars[0] is index
            and isinstance(step.invars[1], core.Literal)
            for step, name in steps
        ):
            return [operands[1]]
    return _mark(equation, operands)
