"""The readings and the verdict that `HMC` and `SGHMC` share."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bnnz._backends.base import Outcome
from bnnz._compile.blocks import Blocks
from bnnz._compile.cache import jit_loop
from bnnz._diagnostics import convergence, thermometers
from bnnz._diagnostics.report import Check
from bnnz._model import tempering
from bnnz._model.component import Component
from bnnz._target.rows import head, mean_over
from bnnz._target.statistics import with_statistics
from bnnz._target.target import Target, Values, map_points

_WATCHED_ROWS = 16


def configurational(target: Target, position: Values, centre: Values, score: Values) -> jax.Array:
    """Each tensor's configurational temperature, given the gradient of the log density."""
    names = [latent.name for latent in target.program.latents]
    return -target.dynamics_temperature * jnp.stack(
        [jnp.mean((position[n] - centre[n]) * score[n]) for n in names]
    )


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
    blocks: Blocks | None = None,
) -> Outcome:
    """Judge chains of shape (chain, draw, dimension). Draws are kept chain after chain."""
    flat = positions.reshape(-1, target.dimension)
    seen = target if blocks is None else head(target)
    watched = map_points(_watch, seen, flat)["series"].astype(np.float64)
    if blocks is not None:
        watched[:, 0] = [log_likelihood_at(target, target.split(draw), blocks) for draw in flat]
    r_hat, ess = convergence.r_hat_and_ess(watched.T.reshape(-1, *positions.shape[:2]))
    figures, checks = thermometers.summarise(readings, if_hot)
    return Outcome(
        points=with_statistics(target, map_points(Target.values, target, flat), blocks),
        log_likelihood=watched[:, 0],
        diagnostics={"r_hat": r_hat, "effective_sample_size": ess, **diagnostics, **figures},
        checks=(
            *own_checks,
            *_check_tempering(target),
            *checks,
            *convergence.check_mixing(r_hat, ess, if_slow),
        ),
    )


def log_likelihood_at(target: Target, position: Values, blocks: Blocks | None) -> float:
    """The tempered log-likelihood of all the rows."""
    return float(mean_over(blocks, _log_likelihood, target, jax.device_put(position)))


@jit_loop()
def _log_likelihood(target: Target, rows: Any, words: Any, position: Values) -> jax.Array:
    return target.on_rows(rows, words).densities(position)[1]


def _check_tempering(target: Target) -> tuple[Check, ...]:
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
