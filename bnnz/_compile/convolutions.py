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

from bnnz._compile import jaxprs, rewriting
from bnnz._compile.rewriting import Operand


def with_quick_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, for use under `jax.jit`. Differentiate inside it, never outside."""

    @functools.wraps(function)
    def quick(*arguments: Any) -> Any:
        return rewriting.rewritten(_rule, functools.partial(function, *arguments))

    return quick


def _rule(equation: Any, operands: list[Operand]) -> list[Operand] | None:
    if equation.primitive.name == jaxprs.CONVOLUTION:
        return _channels_last(equation, *operands)
    return rewriting.in_bodies(_rule, equation, operands, jaxprs.convolves)


def _channels_last(equation: Any, image: Operand, kernel: Operand) -> list[Operand]:
    def turned(operand: Operand, axes: Any) -> Operand:
        return operand._replace(value=jnp.transpose(operand.value, axes))

    image_axes, kernel_axes, out_axes = equation.params["dimension_numbers"]
    last = len(image_axes) - 1
    usual = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(usual, (last, last - 1, *range(last - 1)), usual)
    operands = (
        turned(image, (image_axes[0], *image_axes[2:], image_axes[1])),
        turned(kernel, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0])),
    )
    (result,) = rewriting.bind(equation, operands, equation.params | {"dimension_numbers": numbers})
    return [turned(result, np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())]
