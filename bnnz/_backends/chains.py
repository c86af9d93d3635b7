"""What `HMC`, `SGHMC` and `MAP` share: starts, minibatches, chunk sizes and the chains' outcome."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bnnz._backends.base import Outcome
from bnnz._backends.compilation import jit_once
from bnnz._core.errors import SamplingError
from bnnz._diagnostics import convergence, thermometers
from bnnz._diagnostics.report import Check
from bnnz._target import tempering
from bnnz._target.component import Component
from bnnz._target.execution import log_density_of
from bnnz._target.target import Target, Values, map_points

_FULL_BATCH = 1024  # the default batch: all the rows, up to this many
_WATCHED_ROWS = 16


def first_position(target: Target, key: jax.Array) -> jax.Array:
    """A flat position near the prior's centre, with a finite density and gradient."""
    for attempt in range(100):
        position, usable = _try_origin(target, key, attempt)
        if usable:
            return position
    raise SamplingError(
        "The log density or its gradient is NaN or infinite at 100 starting points. Check that y "
        "lies in the support of the observed site, and that its scales are positive."
    )


def first_pieces(target: Target, key: jax.Array) -> Values:
    """`first_position`, by site. It is cut in NumPy, where a slice needs no compilation."""
    return jax.device_put(target.split(jax.device_get(first_position(target, key))))


@jit_once()
def _try_origin(target: Target, key: jax.Array, attempt: int) -> tuple[jax.Array, jax.Array]:
    scores = jax.random.normal(jax.random.fold_in(key, attempt), (target.dimension,))
    barrier = jax.lax.optimization_barrier
    position = barrier(target.origin(barrier(scores)))
    value, gradient = jax.value_and_grad(target.log_density)(position)
    return position, jnp.isfinite(value) & jnp.isfinite(gradient).all()


def gradients_per_call(target: Target, num_rows: int) -> int:
    """About how many gradients take a fraction of a second."""
    return int(np.clip(3e9 / (target.dimension * (num_rows + 16)), 1, 10_000))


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


def host_seed(key: jax.Array) -> int:
    """A seed for NumPy, from a lane's key."""
    return int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())


def configurational(target: Target, position: Values, centre: Values, score: Values) -> jax.Array:
    """Each tensor's configurational temperature, given the gradient of the log density."""
    names = [latent.name for latent in target.program.latents]
    return -target.heat * jnp.stack([jnp.mean((position[n] - centre[n]) * score[n]) for n in names])


def tensor_sizes(target: Target) -> dict[str, int]:
    """The number of coordinates of each site."""
    return {latent.name: latent.stop - latent.start for latent in target.program.latents}


def chain_outcome(
    target: Target,
    positions: np.ndarray,
    readings: pd.DataFrame,
    diagnostics: dict[str, Any],
    own_checks: tuple[Check, ...],
    *,
    if_hot: str,
    if_slow: str,
) -> Outcome:
    """Judge chains of shape (chain, draw, dimension). Draws are kept chain after chain."""
    flat = positions.reshape(-1, target.dimension)
    watched = map_points(_watch, target, flat)["series"].astype(np.float64)
    r_hat, ess = convergence.r_hat_and_ess(watched.T.reshape(-1, *positions.shape[:2]))
    figures, checks = thermometers.summarise(readings, if_hot)
    return Outcome(
        points=map_points(Target.values, target, flat),
        log_likelihood=watched[:, 0],
        diagnostics={"r_hat": r_hat, "effective_sample_size": ess, **diagnostics, **figures},
        checks=(
            *own_checks,
            *check_tempering(target),
            *checks,
            *convergence.check_mixing(r_hat, ess, if_slow),
        ),
    )


def check_tempering(target: Target) -> tuple[Check, ...]:
    """Fail a cooled hierarchy, whose collapse a chain may never come near enough to see."""
    names = [s.name for s in target.program.latents if s.tempering == tempering.HIERARCHY]
    if not names or target.prior_temperature >= 1:
        return ()
    finding = (
        f"The spread of site {names[0]!r} depends on a site that is cooled too. Such a prior often "
        "has infinite mass where the spread is zero."
    )
    remedy = "Give the sites that set the spread infer={'tempered': False}."
    return (Check("tempered_hierarchy", False, len(names), finding, remedy),)


def _watch(target: Target, position: jax.Array) -> Values:
    """The log-likelihood, and a few predicted means, at training rows and at made-up ones.

    Those mix the columns of different rows, and so show what the training data leave open.
    """
    series, response = [target.densities(position)[1][None]], target.program.response
    if response is None:
        return {"series": series[0]}
    num_rows = len(target.x)
    flat = target.x.reshape(num_rows, -1)
    offsets = np.random.default_rng(0).integers(num_rows, size=flat.shape[1])
    mixed = jnp.take_along_axis(flat, (jnp.arange(num_rows)[:, None] + offsets) % num_rows, axis=0)
    rows = np.unique(np.linspace(0, num_rows - 1, _WATCHED_ROWS).astype(int))
    for x in (target.x, mixed.reshape(target.x.shape)):
        fn = dataclasses.replace(target, x=x).sites(position)[response.name]["fn"]
        with contextlib.suppress(NotImplementedError):
            means, _ = Component(fn, target.y.shape, response.num_classes).moments(None)
            # Of several outputs or classes, each row gives its largest: a rare class is all noise.
            series.append(means[rows].reshape(len(rows), -1).max(axis=1))
    return {"series": jnp.concatenate(series)}
