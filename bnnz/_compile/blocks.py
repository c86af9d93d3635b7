"""The one loop over blocks of points or rows, where all at once would not fit in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def take(arrays: Any, rows: Any) -> Any:
    """The given rows of every array."""
    return jax.tree.map(lambda array: array[rows], arrays)


def join(parts: Any) -> Any:
    """The rows of all the parts, one after another."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def side_by_side(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, in compiled code, with the items on one array axis."""
    if len(items) == 1:  # vmap would turn its branches into selections, which run both sides
        return [function(items[0])]
    results = jax.vmap(function)(jax.tree.map(lambda *parts: jnp.stack(parts), *items))
    return [take(results, number) for number in range(len(items))]


def count_rows(arrays: Any) -> int:
    """The length of the arrays' leading axis."""
    return len(jax.tree.leaves(arrays)[0])


def even_size(count: int, most: int) -> int:
    """The least size at which `count` rows make no more blocks than they do at `most`."""
    return math.ceil(count / math.ceil(count / most))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The row numbers of each block. The first `count` of them are wanted, and the rest pad."""

    rows: Sequence[np.ndarray]
    count: int

    @classmethod
    def padded(cls, count: int, size: int) -> "Blocks":
        """The rows in order. The last block wraps around, so that one compiled shape serves."""
        return cls(list(np.arange(math.ceil(count / size) * size).reshape(-1, size) % count), count)

    @classmethod
    def shuffled(cls, count: int, most: int) -> "Blocks":
        """Every row once, in nearly equal blocks that are fair samples, as batch norm needs."""
        order = np.random.default_rng(0).permutation(count).astype(np.int32)
        return cls(np.array_split(order, math.ceil(count / most)), count)

    def first(self, count: int) -> "Blocks":
        """The leading blocks, which hold about this many rows."""
        rows = self.rows[: math.ceil(count / len(self.rows[0]))]
        return Blocks(rows, min(self.count, sum(map(len, rows))))

    def each(self, function: Callable[[int, np.ndarray], Any]) -> Iterator[tuple[np.ndarray, Any]]:
        """Block by block, its wanted rows and `function(number, rows)`."""
        left = self.count
        for number, rows in enumerate(self.rows):
            yield rows[:left], function(number, rows)
            left -= len(rows)

    def map(self, function: Callable[[np.ndarray], Any]) -> Iterator[tuple[np.ndarray, Any]]:
        """As `each`, for a `function(rows)` with a result for each row. It loses its padding."""
        for wanted, results in self.each(lambda _, rows: function(rows)):
            yield wanted, take(jax.tree.map(np.asarray, results), slice(len(wanted)))


def in_blocks(function: Callable[[Any], Any], arrays: Any, size: int) -> Any:
    """`function(arrays)` as NumPy arrays, computed on `size` of their rows at a time."""
    if size == (count := count_rows(arrays)):
        return jax.tree.map(np.asarray, function(arrays))
    blocks = Blocks.padded(count, size).map(lambda rows: function(take(arrays, rows)))
    return join([results for _, results in blocks])
