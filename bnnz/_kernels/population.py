"""Populations of points, with which the evidence backends start at the prior.

A population lives in NumPy. Only the trajectories are compiled: that is less to compile, and
lets one compiled move serve every sampler and check that needs it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile import blocks
from bnnz._compile.cache import jit_once
from bnnz._compile.layout import rearranged
from bnnz._compile.options import on_accelerator
from bnnz._core.errors import SamplingError
from bnnz._model.execution import as_key, random_key_data
from bnnz._target.origin import prior_position
from bnnz._target.target import Target

JITTER = 0.3  # the sd of a log step size: it breaks resonances, and frees points in narrow places
IMPLAUSIBLE = 30  # nats of the prior, below a trajectory's start
_GROUP_WORK = 2**20  # weights times rows: beyond this, points gain nothing from sharing operations
_DEVICE_VALUES = 2**27  # in one block's forward pass on an accelerator: 0.5 GB, if none were fused


class Points(NamedTuple):
    """Positions, one to a row, and their log densities."""

    position: Any
    log_prior: Any
    log_likelihood: Any


# So many points of a distribution, and the number of them whose likelihood is NaN.
Draw = Callable[[np.random.Generator, int], tuple[Points, int]]


def share_out(total: int, num_replicates: int, replicate: int) -> int:
    """A replicate's share of `total` points."""
    return total // num_replicates + (replicate < total % num_replicates)


def block_size(target: Target) -> int:
    """The most points to evaluate at once: enough to fill a GPU, or to stay in a CPU's cache."""
    if on_accelerator():
        return int(np.clip(_DEVICE_VALUES // (len(target.x) * target.program.footprint), 8, 4096))
    return int(np.clip(2**18 // len(target.x), 8, 64))


def group_size(target: Target, count: int, points_each: int = 1, is_ragged: bool = False) -> int:
    """How many of `count` replicates to hold on one array axis. Threads share out the groups.

    An accelerator takes all that fit. A CPU takes as many as gain from sharing their operations,
    in two groups or more. There, replicates whose loops differ in length run apart, since each
    would wait for the longest. The number of cores plays no part, so it cannot change a result.
    """
    rows, most = len(target.x), block_size(target) // points_each
    if target.program.is_heavy(rows) or (is_ragged and not on_accelerator()):
        return 1
    if not on_accelerator():
        most = min(most, count // 2, _GROUP_WORK // (target.dimension * rows * points_each))
    return max(size for size in range(1, max(1, most) + 1) if count % size == 0)


def block_bytes(target: Target) -> float:
    """About the least memory of one block's gradients."""
    return block_size(target) * target.working_bytes(len(target.x))


def in_blocks(function: Callable[[Any], Any], target: Target, rows: Any, like: int = 0) -> Any:
    """`function(rows)` as NumPy arrays, computed in blocks that suit a population.

    With `like`, the blocks are those of that many rows, and so share their compiled code.
    """
    size = blocks.even_size(like or blocks.count_rows(rows), block_size(target))
    return blocks.in_blocks(function, rows, size)


def for_each(function: Callable[[jax.Array], Any], position: jax.Array) -> Any:
    """`function` of each row of `position`, in compiled code. It may take gradients."""
    return jax.vmap(lambda row: rearranged(function, row))(position)


def evaluate(target: Target, position: jax.Array) -> Points:
    """The log densities at each row of `position`, in compiled code."""
    return Points(position, *for_each(target.densities, position))


def differentiate(target: Target, position: jax.Array, beta: Any = 1.0) -> tuple[Points, jax.Array]:
    """As `evaluate`, and the gradient of the log of prior * likelihood^beta."""

    def log_density(row: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        log_prior, log_likelihood = target.densities(row)
        return log_prior + beta * log_likelihood, (log_prior, log_likelihood)

    gradient, densities = for_each(jax.grad(log_density, has_aux=True), position)
    return Points(position, *densities), gradient


def times(rows: jax.Array, whitener: jax.Array) -> jax.Array:
    """The product with a matrix, or with the diagonal of one.

    It has full precision: at a GPU's default, a move reverses to only three digits.
    """
    if whitener.ndim == 1:
        return rows * whitener
    return jnp.matmul(rows, whitener, precision="highest")


def select(mask: Any, chosen: Any, other: Any) -> Any:
    """Row by row, `chosen` where `mask` holds and `other` elsewhere."""
    where = mask.__array_namespace__().where
    return jax.tree.map(
        lambda a, b: where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other
    )


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Rows drawn in proportion to their weights, systematically, in ascending order."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(
        cumulative, (np.arange(count) + 1 - rng.random()) / count * cumulative[-1]
    )


def meets_nan(proposal: Points, origin: Points) -> Any:
    """NaN likelihoods at plausible points. A diverged trajectory's overflow is not the model's."""
    undefined = proposal.log_likelihood != proposal.log_likelihood
    return undefined & (proposal.log_prior > origin.log_prior - IMPLAUSIBLE)


def draw_prior(target: Target, rng: np.random.Generator, count: int) -> tuple[Points, int]:
    """Points from the prior, with NaN likelihoods set to zero, and the number of those."""
    noise = rng.normal(size=(count, target.dimension)), random_key_data(rng, count)
    points = in_blocks(lambda rows: _draw_prior(target, *rows), target, noise, block_size(target))
    for latent in target.program.latents:
        if not np.isfinite(points.position[:, latent.start : latent.stop]).all():
            raise SamplingError(
                f"Draws from the prior of site {latent.name!r} are NaN or overflow. Check its "
                "parameters, narrow it, or put the prior on its logarithm."
            )
    if np.isposinf(points.log_likelihood).any():
        raise SamplingError("The likelihood is infinite at a draw from the prior. Bound it.")
    undefined = np.isnan(points.log_likelihood)
    log_likelihood = np.where(undefined, -np.inf, points.log_likelihood)
    return points._replace(log_likelihood=log_likelihood), int(undefined.sum())


def nothing_found(count: int, num_nans: int) -> SamplingError:
    """The error for a run in which no point had any likelihood."""
    return SamplingError(
        f"The likelihood is zero or NaN at all {count} draws from the prior ({num_nans} NaN). "
        "Check that y lies in the support of the observed site and that its scales are positive, "
        "or use more points."
    )


@jit_once()
def _draw_prior(target: Target, scores: jax.Array, key_data: jax.Array) -> Points:
    position = jax.vmap(prior_position, (None, 0, 0))(target, scores, as_key(key_data))
    # Without the barrier XLA would copy the draw into every use of its result.
    return evaluate(target, jax.lax.optimization_barrier(position))
