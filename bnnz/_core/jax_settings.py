"""The JAX settings that a run depends on, to carry them to other threads and processes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

_NAMES = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")


def device() -> Any:
    """The device on which this thread computes, by `jax.default_device` or else by JAX's choice."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def numerical() -> dict[str, Any]:
    """The settings in force in this thread that change a run's numbers."""
    return {name: getattr(jax, name).value for name in _NAMES}


def current() -> dict[str, Any]:
    """Those settings, and the platform and number of any device that the user has chosen."""
    if jax.default_device.value is None:
        return numerical()
    platform = device().platform
    return numerical() | {"device": (platform, jax.local_devices(backend=platform).index(device()))}


@contextlib.contextmanager
def applied(settings: dict[str, Any]) -> Iterator[None]:
    """Put what `current` returned in force in this thread."""
    with contextlib.ExitStack() as stack:
        for name in _NAMES:
            stack.enter_context(getattr(jax, name)(settings[name]))
        if "device" in settings:
            platform, number = settings["device"]
            devices = jax.local_devices(backend=platform)  # a worker may have fewer than the caller
            stack.enter_context(jax.default_device(devices[number % len(devices)]))
        yield
