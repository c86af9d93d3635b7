"""A few stages of tempered sequential Monte Carlo, compiled whole.

The particles form two islands that share the powers and nothing else, and each island's moves are
tuned on the other. Particles that shape their own metric overstate the evidence: by 0.6 nats for
64 of them on a linear regression with 17 parameters.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bnnz._backends.compilation import jit_loop, jit_once
from bnnz._backends.moves.isokinetic import ACCEPTANCE, isokinetic_move
from bnnz._backends.moves.metric import updated_whitener
from bnnz._backends.population import Points, take
from bnnz._target.target import Target

_STAGES_PER_CALL = 8
_RESAMPLE_BELOW = 0.7
_MAX_STEP = 1.5
_LOG_SMALLEST_INCREMENT = -80.0


class Island(NamedTuple):
    """A weighted population, and the tuning that it has learned for the other island."""

    points: Points
    log_weights: Any
    whitener: Any
    step_size: Any


class Particles(NamedTuple):
    """Two islands at prior * likelihood^power, stacked on the leading axis of `islands`."""

    islands: Island
    power: Any
    increment: jax.Array
    key: jax.Array


class Stages(NamedTuple):
    """A record of consecutive stages, with the axes stage, island and so on.

    A stage adds increment * peak + log_gain to log Z. The two terms are kept apart so that they
    can be summed in float64.
    """

    power: jax.Array
    peak: jax.Array
    log_gain: jax.Array
    variance: jax.Array
    acceptance: jax.Array
    num_nans: jax.Array
    position: jax.Array
    log_likelihood: jax.Array
    log_weights: jax.Array


@jit_once()
def first_increment(log_likelihood: jax.Array, target_ess: jax.Array) -> jax.Array:
    """The first rise of the power, for draws from the prior."""
    return _increment(jnp.zeros_like(log_likelihood), log_likelihood, target_ess)


@jit_loop()
def temper(
    target: Target, particles: Particles, target_ess: jax.Array, num_leapfrog: jax.Array
) -> tuple[Particles, Stages]:
    """Run a few stages. Those that follow the arrival at power 1 only move the particles."""

    def stage(old: Particles, _: None) -> tuple[Particles, Stages]:
        key, subkey = jax.random.split(old.key)
        power = jnp.minimum(1.0, jnp.maximum(old.power + old.increment, old.power * (1 + 1e-6)))
        # Chosen before the move, the next increment is nearly independent of the likelihoods
        # that it will weigh. Choosing it from those same values would bias the evidence.
        log_likelihood = old.islands.points.log_likelihood
        ahead = _scaled(power - old.power, log_likelihood - log_likelihood.max())
        increment = _increment(old.islands.log_weights + ahead, log_likelihood, target_ess)
        islands, record = jax.vmap(_stage, (None, 0, 0, 0, None, None, None))(
            target,
            jax.random.split(subkey),
            old.islands,
            take(old.islands, slice(None, None, -1)),
            old.power,
            power,
            num_leapfrog,
        )
        return Particles(islands, power, increment, key), record

    return jax.lax.scan(stage, particles, length=_STAGES_PER_CALL)


def _stage(
    target: Target,
    key: jax.Array,
    own: Island,
    other: Island,
    old_power: jax.Array,
    power: jax.Array,
    num_leapfrog: jax.Array,
) -> tuple[Island, Stages]:
    """Reweight, resample systematically and move one island."""
    count = len(own.log_weights)
    resample_key, move_key = jax.random.split(key)
    peak = own.points.log_likelihood.max()
    log_weights = own.log_weights + _scaled(power - old_power, own.points.log_likelihood - peak)
    log_gain = jax.nn.logsumexp(log_weights)
    alive = jnp.isfinite(log_gain)  # an island without any likelihood idles, at evidence zero
    log_weights = jnp.where(alive, log_weights - log_gain, own.log_weights)
    weights = jnp.exp(log_weights)
    variance = jnp.sum((weights - jnp.exp(own.log_weights)) ** 2)

    resample = (1 / jnp.sum(weights**2) < _RESAMPLE_BELOW * count) | (weights.min() == 0)
    cumulative = jnp.cumsum(weights)
    marks = (jnp.arange(1, count + 1) - jax.random.uniform(resample_key)) / count * cumulative[-1]
    rows = jnp.where(resample, jnp.sum(cumulative < marks[:, None], axis=1), jnp.arange(count))
    log_weights = jnp.where(resample, -math.log(count), log_weights)

    start = take(own.points, rows)
    moved = isokinetic_move(
        target, move_key, start, power, other.whitener, other.step_size, num_leapfrog
    )
    acceptance = moved.acceptance.mean(dtype=power.dtype)
    step_size = jnp.minimum(other.step_size * jnp.exp((acceptance - ACCEPTANCE) / 2), _MAX_STEP)
    island = Island(
        moved.points, log_weights, updated_whitener(own.whitener, moved.force), step_size
    )
    return island, Stages(
        power=power,
        peak=jnp.where(alive, peak, 0.0),
        log_gain=log_gain,
        variance=variance,
        acceptance=acceptance,
        num_nans=moved.num_nans,
        position=moved.points.position,
        log_likelihood=moved.points.log_likelihood,
        log_weights=log_weights,
    )


def _scaled(increment: jax.Array, log_likelihood: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(log_likelihood), increment * log_likelihood, -jnp.inf)


def _increment(
    log_weights: jax.Array, log_likelihood: jax.Array, target_ess: jax.Array
) -> jax.Array:
    """The rise of the power whose conditional effective sample size is `target_ess`.

    It is found by bisecting its log, since the first can be 1e-20. Points without likelihood go
    at any rise, so they do not count.
    """
    weights = jax.nn.softmax(jnp.where(jnp.isfinite(log_likelihood), log_weights, -jnp.inf), None)
    below_peak = log_likelihood - log_likelihood.max()

    def halve(i: jax.Array, log_increment: jax.Array) -> jax.Array:
        ratios = jnp.exp(_scaled(jnp.exp(log_increment), below_peak))
        ess = jnp.sum(weights * ratios) ** 2 / jnp.sum(weights * ratios**2)
        return log_increment + jnp.where(ess > target_ess, -1, 1) * middle * 0.5 ** (i + 1)

    middle = _LOG_SMALLEST_INCREMENT / 2
    return jnp.exp(jax.lax.fori_loop(0, 14, halve, jnp.full((), middle, weights.dtype)))
