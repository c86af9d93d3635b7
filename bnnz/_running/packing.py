"""A sampler's state as two byte arrays, and back again, exactly and with no pickle.

States hold thousands of small arrays, which are far quicker to write in one piece.
"""

import json
import sys
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Packed = tuple[np.ndarray, np.ndarray]


def pack(state: Any) -> Packed:
    """The state's structure as JSON, and the bytes of its arrays."""
    data = bytearray()

    def stored(array: Any) -> list[Any]:
        order = "F" if np.isfortran(array) else "C"  # a product's rounding can depend on it
        start = len(data)
        data.extend(array.tobytes(order))
        return [array.dtype.str, array.shape, order, start]

    def outline(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return ["array" if isinstance(value, np.ndarray) else "scalar", stored(value)]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, tuple):
            kind = type(value)
            name = [kind.__module__, kind.__name__] if kind is not tuple else None
            return ["tuple", name, [outline(item) for item in value]]
        if isinstance(value, dict):
            return ["dict", {name: outline(item) for name, item in value.items()}]
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return ["key", stored(np.asarray(jax.random.key_data(value)))]
        return ["weak" if value.weak_type and not value.ndim else "jax", stored(np.asarray(value))]

    structure = json.dumps(outline(state)).encode()
    return np.frombuffer(structure, np.uint8), np.frombuffer(data, np.uint8)


def unpack(packed: Packed, packages: Collection[str]) -> Any:
    """The state that `pack` was given, whose named tuples must be from these packages."""
    structure, data = packed

    def array(dtype: str, shape: list[int], order: Any, start: int) -> np.ndarray:
        flat = np.frombuffer(data, dtype, int(np.prod(shape)), start)
        return flat.copy().reshape(shape, order=order)

    arrays = {
        "array": lambda values: values,
        "scalar": lambda values: values[()],
        "key": jax.random.wrap_key_data,
        "weak": lambda values: jnp.asarray(values.item()),
        "jax": jax.device_put,
    }

    def build(outline: Any) -> Any:
        match outline:
            case ["tuple", name, items]:
                return tuple.__new__(
                    _named_tuple(packages, *name) if name else tuple, map(build, items)
                )
            case ["dict", items]:
                return {name: build(item) for name, item in items.items()}
            case [kind, place]:
                return arrays[kind](array(*place))
        return outline

    return build(json.loads(structure.tobytes()))


def _named_tuple(packages: Collection[str], module: str, name: str) -> Any:
    """Nothing is imported or called, so that a file cannot run code."""
    if module.partition(".")[0] not in packages:
        raise ValueError(f"It names the module {module}")
    return vars(sys.modules[module])[name]
