"""The one interpreter of jaxprs, which computes a function's values by other operations.

A rewriting saves time or adds a check, and rests on details of JAX that change between releases.
So if it fails in any way, the function runs as it was written.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core


class Operand(NamedTuple):
    """A value, and whether it depends on the function's arguments, not only on its closure."""

    value: Any
    varies: bool


# Gives an equation's results, or None to leave it as it is.
Rule = Callable[[Any, list[Operand]], list[Operand] | None]


def rewritten(rule: Rule, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with `rule` applied to each of its equations."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    try:
        results = evaluate(rule, closed, [Operand(a, True) for a in jax.tree.leaves(arguments)])
    except Exception:
        logging.getLogger("bnnz").info("The model runs unrewritten.", exc_info=True)
        return function(*arguments)
    return jax.tree.unflatten(jax.tree.structure(shapes), [value for value, _ in results])


def evaluate(rule: Rule, closed: Any, arguments: Sequence[Operand]) -> list[Operand]:
    """The results of a closed jaxpr under `rule`."""
    jaxpr = closed.jaxpr
    known = {v: Operand(c, False) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)}
    known |= zip(jaxpr.invars, arguments, strict=True)

    def read(variables: Sequence[Any]) -> list[Operand]:
        return [
            Operand(v.val, False) if isinstance(v, core.Literal) else known[v] for v in variables
        ]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        if (results := rule(equation, operands)) is None:
            results = bind(equation, operands, equation.params)
        else:
            _require_same_types(equation, results)
        known |= zip(equation.outvars, results, strict=True)
    return read(jaxpr.outvars)


def bind(equation: Any, operands: Sequence[Operand], params: dict[str, Any]) -> list[Operand]:
    """The equation's own primitive, on these operands and parameters."""
    primitive, varies = equation.primitive, any(operand.varies for operand in operands)
    with equation.ctx.manager:
        found = primitive.bind(*(a.value for a in operands), **primitive.get_bind_params(params))
    return [Operand(value, varies) for value in (found if primitive.multiple_results else [found])]


def in_bodies(
    rule: Rule, equation: Any, operands: list[Operand], wanted: Callable[[Any], bool]
) -> list[Operand] | None:
    """The equation, with `rule` applied inside those of its loops or calls that are wanted."""

    def body_of(param: Any) -> Any:
        if isinstance(param, tuple) and wanted(param):
            return tuple(map(body_of, param))
        if not (hasattr(param, "in_avals") and wanted(param)):
            return param

        def body(*values: Any) -> list[Any]:
            return [a.value for a in evaluate(rule, param, [Operand(v, True) for v in values])]

        return jax.make_jaxpr(body)(*param.in_avals)

    if not wanted(tuple(equation.params.values())):
        return None
    return bind(equation, operands, {name: body_of(p) for name, p in equation.params.items()})


def require_known(equation: Any, names: Collection[str]) -> None:
    """Raise if the equation sets any other parameter, whose meaning a rule might lose."""
    for name, value in equation.params.items():
        if name not in names and value is not None:
            raise NotImplementedError(f"{equation.primitive.name} has the parameter {name}.")


def _require_same_types(equation: Any, results: list[Operand]) -> None:
    for variable, (value, _) in zip(equation.outvars, results, strict=True):
        old, new = variable.aval, jax.typeof(value)
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(f"A rule gave {new} for the {old} of {equation.primitive.name}.")
