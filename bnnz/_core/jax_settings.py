"""The JAX settings that change a run's numbers, to carry them to other threads and processes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

_NAMES = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")


def current() -> dict[str, Any]:
    """The settings in force in this thread."""
    return {name: getattr(jax, name).value for name in _NAMES}


@contextlib.contextmanager
def applied(settings: dict[str, Any]) -> Iterator[None]:
    """Put what `current` returned in force in this thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        yield
