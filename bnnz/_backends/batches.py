"""Minibatches, and whether a model allows them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.chains import first_position
from bnnz._backends.compilation import jit_once
from bnnz._target.execution import log_density_of
from bnnz._target.target import Target

_FULL_BATCH = 1024  # the default batch: all the rows, up to this many


def resolve_batch_size(target: Target, batch_size: int | None) -> int:
    """Check a batch size, or choose one."""
    num_rows = len(target.x)
    if batch_size is not None and batch_size > num_rows:
        raise ValueError(
            f"batch_size is {batch_size}, but the data have {num_rows} rows. Choose from 1 to "
            f"{num_rows}."
        )
    size = min(num_rows, _FULL_BATCH) if batch_size is None else int(batch_size)
    if size == num_rows or _splits_by_rows(target, size):
        return size
    if batch_size is None:
        return num_rows
    raise ValueError(
        "Minibatches need a model that takes any number of rows and treats each by itself, with "
        "one observed site and no latent per row. Size plates by len(x), or use "
        f"batch_size={num_rows}."
    )


def _splits_by_rows(target: Target, size: int) -> bool:
    """Whether a shuffled batch has the same prior, and row by row the same likelihood."""
    if target.program.response is None:
        return False
    rows = np.random.default_rng(0).permutation(len(target.x))[:size]
    position = first_position(target, jax.random.key(0))
    try:
        whole, batch = jax.device_get(_terms_of_whole_and_batch(target, position, rows))
    except (ValueError, TypeError, AssertionError):  # sizes written into the model
        return False
    return np.allclose(whole, batch, rtol=1e-3, atol=1e-4)


@jit_once()
def _terms_of_whole_and_batch(
    target: Target, position: jax.Array, rows: jax.Array
) -> list[jax.Array]:
    terms = []
    for part, chosen in ((target, rows), (target.on_rows(rows), slice(None))):
        (site,) = (site for site in part.sites(position).values() if site.get("is_observed"))
        by_row = log_density_of(site).reshape(len(part.x), -1).sum(axis=1)
        terms.append(jnp.append(by_row[chosen], part.densities(position)[0]))
    return terms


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


def on_batch(target: Target, rows: jax.Array | None, index: Any) -> Target:
    """The target on one of the batches from `batch_rows`."""
    return target if rows is None else target.on_rows(rows[index])
