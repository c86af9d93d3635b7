"""Minibatches, and whether a model allows them."""

from typing import Any

import jax
import numpy as np

from bnnz._compile.blocks import Blocks
from bnnz._target.origin import first_position
from bnnz._target.rows import SIZE_ERRORS, blocks_of, each, head, treats_rows_alone
from bnnz._target.target import Target, map_points

_FULL_BATCH = 1024  # the default batch: all the rows, up to this many
_HEAVY_BATCH = 128  # and for a convolutional model, or one too large to run whole


def resolve_batch_size(target: Target, batch_size: int | None) -> int:
    """Check a batch size, or choose one."""
    num_rows = target.num_rows
    if batch_size is not None and batch_size > num_rows:
        raise ValueError(
            f"batch_size is {batch_size}, but the data have {num_rows} rows. Choose from 1 to "
            f"{num_rows}."
        )
    most = _HEAVY_BATCH if target.program.is_heavy(num_rows) else _FULL_BATCH
    size = min(num_rows, most) if batch_size is None else int(batch_size)
    if size == num_rows or takes_batches(target, size):
        return size
    if batch_size is None:
        return num_rows
    raise ValueError(
        "Minibatches need a model that takes any number of rows and treats them independently. "
        "It must have one observed site, and no latent variable for each row. Size its plates by "
        "len(x), or use "
        f"batch_size={num_rows}."
    )


def takes_batches(target: Target, size: int) -> bool:
    """Whether a batch of this size stands for all the rows."""
    try:
        position = first_position(head(target), jax.random.key(0))
    except SIZE_ERRORS:
        return False
    (point,) = each(map_points(Target.values, head(target), np.asarray(position)[None]))
    return bool(treats_rows_alone(target, point, size))


def full_pass(target: Target, batch_size: int) -> Blocks | None:
    """The blocks in which a run with this batch size goes through all the rows."""
    program, num_rows = target.program, target.num_rows
    if program.statistics:  # the likelihood itself depends on the size of a batch
        return blocks_of(num_rows, batch_size)
    is_split = batch_size < num_rows and program.is_heavy(num_rows)
    return blocks_of(num_rows, max(batch_size, program.block_size)) if is_split else None


def batch_rows(
    seed: int, num_rows: int, batch_size: int, first: int, count: int
) -> np.ndarray | None:
    """The rows of `count` batches, from batch number `first` on. None for the full data.

    Batches are cut from an endless line of shuffled epochs, so each row is used equally often.
    """
    if batch_size == num_rows:
        return None
    start, stop = first * batch_size, (first + count) * batch_size
    epochs = range(start // num_rows, (stop - 1) // num_rows + 1)
    line = np.concatenate([np.random.default_rng([seed, e]).permutation(num_rows) for e in epochs])
    return line[start % num_rows :][: stop - start].reshape(count, batch_size).astype(np.int32)


def on_batch(target: Target, rows: jax.Array | None, index: Any, key_data: Any = None) -> Target:
    """The target on one of the batches from `batch_rows`."""
    return target.on_rows(None if rows is None else rows[index], key_data)
