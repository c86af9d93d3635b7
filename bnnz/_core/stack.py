"""A look up the call stack, for what NumPyro tells no handler."""

import inspect
from collections.abc import Callable
from typing import Any


def locals_of(*functions: Callable[..., Any]) -> dict[str, Any]:
    """The variables of the innermost call of any of these functions. Empty if there is none."""
    frame, codes = inspect.currentframe(), [function.__code__ for function in functions]
    while frame and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
