"""A few stages of tempered sequential Monte Carlo, compiled whole."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from blackjax.smc.resampling import systematic

from bnnz._backends.compilation import jit_loop
from bnnz._backends.moves.isokinetic import ACCEPTANCE, isokinetic_move
from bnnz._backends.moves.metric import updated_whitener
from bnnz._backends.population import Points, take
from bnnz._target.target import Target

_STAGES_PER_CALL = 8
_RESAMPLE_BELOW = 0.7
_LOG_SMALLEST_INCREMENT = -80.0


class Particles(NamedTuple):
    """A weighted population at prior * likelihood^power, and the moves' tuning."""

    points: Points
    log_weights: jax.Array
    power: jax.Array
    increment: jax.Array
    whitener: jax.Array
    step_size: jax.Array
    key: jax.Array


class Stages(NamedTuple):
    """A record of consecutive stages.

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


@jit_loop()
def first_increment(log_likelihood: jax.Array, target_ess: jax.Array) -> jax.Array:
    """The first rise of the power, for draws from the prior."""
    return _increment(jnp.zeros_like(log_likelihood), log_likelihood, target_ess)


@jit_loop()
def temper(
    target: Target, particles: Particles, target_ess: jax.Array, num_leapfrog: jax.Array
) -> tuple[Particles, Stages]:
    """Run a few stages. Those that follow the arrival at power 1 only move the particles."""
    count = len(particles.log_weights)

    def stage(old: Particles, _: None) -> tuple[Particles, Stages]:
        key, resample_key, move_key = jax.random.split(old.key, 3)
        power = jnp.minimum(1.0, jnp.maximum(old.power + old.increment, old.power * (1 + 1e-6)))
        peak = old.points.log_likelihood.max()
        log_ratios = _scaled(power - old.power, old.points.log_likelihood - peak)
        log_gain = jax.nn.logsumexp(old.log_weights + log_ratios)
        log_weights = old.log_weights + log_ratios - log_gain
        weights = jnp.exp(log_weights)
        variance = jnp.sum((weights - jnp.exp(old.log_weights)) ** 2)

        # Chosen before the move, the next increment is nearly independent of the likelihoods
        # that it will weigh. Choosing it from those same values would bias the evidence.
        increment = _increment(log_weights, old.points.log_likelihood, target_ess)

        resample = (1 / jnp.sum(weights**2) < _RESAMPLE_BELOW * count) | (weights.min() == 0)
        rows = jnp.where(resample, systematic(resample_key, weights, count), jnp.arange(count))
        log_weights = jnp.where(resample, -math.log(count), log_weights)
        moved = isokinetic_move(
            target, move_key, take(old.points, rows), power, old.whitener, old.step_size, num_leapfrog
        )
        acceptance = moved.acceptance.mean(dtype=power.dtype)
        step_size = jnp.minimum(old.step_size * jnp.exp((acceptance - ACCEPTANCE) / 2), 1.5)
        whitener = updated_whitener(old.whitener, moved.force)
        position, _, log_likelihood = moved.points
        return (
            Particles(moved.points, log_weights, power, increment, whitener, step_size, key),
            Stages(
                *(power, peak, log_gain, variance, acceptance, moved.num_nans),
                *(position, log_likelihood, log_weights),
            ),
        )

    return jax.lax.scan(stage, particles, length=_STAGES_PER_CALL)


def _scaled(increment: jax.Array, log_likelihood: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(log_likelihood), increment * log_likelihood, -jnp.inf)


def _increment(log_weights: jax.Array, log_likelihood: jax.Array, target_ess: jax.Array) -> jax.Array:
    """The rise of the power whose conditional effective sample size is `target_ess`.

    It is found by bisecting its log, since the first can be 1e-20. Points without likelihood go
    at any rise, so they do not count.
    """
    weights = jax.nn.softmax(jnp.where(jnp.isfinite(log_likelihood), log_weights, -jnp.inf))
    below_peak = log_likelihood - log_likelihood.max()

    def halve(i: jax.Array, log_increment: jax.Array) -> jax.Array:
        ratios = jnp.exp(_scaled(jnp.exp(log_increment), below_peak))
        ess = jnp.sum(weights * ratios) ** 2 / jnp.sum(weights * ratios**2)
        return log_increment + jnp.where(ess > target_ess, -1, 1) * middle * 0.5 ** (i + 1)

    middle = _LOG_SMALLEST_INCREMENT / 2
    return jnp.exp(jax.lax.fori_loop(0, 14, halve, jnp.full((), middle, weights.dtype)))
