"""Keep convolutions fast inside compiled loops on a CPU.

XLA hands a convolution to its fast library only if the channels come last, and rearranges the
others only outside loops. A gradient's convolutions are not in that order, so inside a loop a
ResNet's step takes fifteen times as long. `with_quick_convolutions` rearranges them itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_CONVOLUTION = "conv_general_dilated"


def convolves(part: Any) -> bool:
    """Whether a jaxpr, or a tuple of them, holds a convolution at any depth."""
    if isinstance(part, tuple):
        return any(map(convolves, part))
    return any(
        equation.primitive.name == _CONVOLUTION or convolves(tuple(equation.params.values()))
        for equation in getattr(getattr(part, "jaxpr", part), "eqns", ())
    )


def with_quick_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, for use under `jax.jit`. Differentiate inside it, never outside."""

    @functools.wraps(function)
    def quick(*arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(function, *arguments, **keywords)
        closed, shapes = jax.make_jaxpr(call, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(closed))

    return quick


def _evaluate(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    known |= zip(jaxpr.invars, arguments, strict=True)

    def read(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        params = {name: _rewritten(value) for name, value in equation.params.items()}
        results: Any
        with equation.ctx.manager:
            if primitive.name == _CONVOLUTION:
                results = _channels_last(primitive, params, *operands)
            else:
                results = primitive.bind(*operands, **primitive.get_bind_params(params))
        results = results if primitive.multiple_results else [results]
        known |= zip(equation.outvars, results, strict=True)
    return read(jaxpr.outvars)


def _rewritten(param: Any) -> Any:
    """The body of a loop, a branch or a call, with its own convolutions rearranged."""
    if not convolves(param):
        return param
    if isinstance(param, tuple):
        return tuple(map(_rewritten, param))
    if not hasattr(param, "in_avals"):
        return param
    return jax.make_jaxpr(functools.partial(_evaluate, param))(*param.in_avals)


def _channels_last(primitive: Any, params: dict[str, Any], image: Any, kernel: Any) -> jax.Array:
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    last = len(image_axes) - 1
    usual = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(usual, (last, last - 1, *range(last - 1)), usual)
    result = primitive.bind(
        jnp.transpose(image, (image_axes[0], *image_axes[2:], image_axes[1])),
        jnp.transpose(kernel, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0])),
        **params | {"dimension_numbers": numbers},
    )
    return jnp.transpose(result, np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())
