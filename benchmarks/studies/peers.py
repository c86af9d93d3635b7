"""Other libraries' evidence samplers, on a bnnz target's own densities and XLA options."""

import math
from collections.abc import Callable
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc import resampling
from scipy.special import ndtri

from bnnz._backends.evidence.nested.step import batch_size
from bnnz._backends.evidence.nested_run import TOLERANCE
from bnnz._compile.layout import rearranged
from bnnz._compile.options import SMALL_OPTIONS, usable
from bnnz._diagnostics.contours import Contours
from bnnz._kernels.population import draw_prior
from bnnz._target.target import Target

Run = Callable[[int], tuple[float, float]]  # from a seed to log Z and its quoted error


def _densities(target: Target) -> list[Callable[[jax.Array], jax.Array]]:
    """The log prior and the log-likelihood, laid out as bnnz lays out its own."""

    def part(index: int) -> Callable[[jax.Array], jax.Array]:
        def plain(position: jax.Array) -> jax.Array:
            return target.densities(position)[index]

        quick = jax.custom_vjp(partial(rearranged, plain))
        quick.defvjp(partial(rearranged, jax.value_and_grad(plain)), lambda slope, g: (g * slope,))
        return quick

    return [part(0), part(1)]


def dynesty_static(target: Target, num_live: int) -> Run:
    """dynesty's static sampler at its defaults, which at this size are D + 3 slice moves."""
    import dynesty

    function = jax.jit(lambda scores: target.from_scores(scores)[1])

    def log_likelihood(scores: np.ndarray) -> float:
        value = float(np.asarray(function(scores.astype(np.float32))))
        return value if value > -1e29 else -1e29

    def run(seed: int) -> tuple[float, float]:
        sampler = dynesty.NestedSampler(
            log_likelihood, ndtri, target.dimension, num_live, rstate=np.random.default_rng(seed)
        )
        sampler.run_nested(dlogz=TOLERANCE, print_progress=False)
        return float(sampler.results.logz[-1]), float(sampler.results.logzerr[-1])

    return run


def blackjax_nss(target: Target, num_live: int) -> Run:
    """blackjax.nss at 5D steps, with the batch share, stopping rule and quadrature of `Nested`."""
    algorithm = blackjax.nss(
        *_densities(target),
        num_inner_steps=5 * target.dimension,
        num_delete=batch_size(num_live),
    )
    init, step = (
        jax.jit(algorithm.init),
        jax.jit(algorithm.step, compiler_options=usable(SMALL_OPTIONS)),
    )

    def run(seed: int) -> tuple[float, float]:
        key, rng = jax.random.key(seed), np.random.default_rng(seed)
        state, parts = init(draw_prior(target, rng, num_live)[0].position), []
        while not state.integrator.logZ_live - state.integrator.logZ < math.log(TOLERANCE):
            key, subkey = jax.random.split(key)
            state, info = step(subkey, state)
            parts.append(info.particles)
        parts.append(state.particles)
        death = np.concatenate([part.loglikelihood for part in parts], dtype=float)
        birth = np.concatenate([part.loglikelihood_birth for part in parts], dtype=float)
        order = np.argsort(death)
        contours = Contours(death[order], np.where(np.isfinite(birth), birth, np.nan)[order])
        return contours.integrate()[0], contours.error()

    return run


def blackjax_smc(target: Target, num_particles: int, target_ess: float, num_leapfrog: int) -> Run:
    """BlackJAX's adaptive tempered SMC, with one HMC move a stage. It quotes no error.

    Between stages the step is tuned to an acceptance of 0.7, and the diagonal mass to the
    particles' mean squared gradient. BlackJAX's own choice, their variance, measures the distance
    between a network's symmetric modes.
    """

    log_prior, log_likelihood = _densities(target)

    def algorithm(step_size: jax.Array, inverse_mass: jax.Array) -> blackjax.base.SamplingAlgorithm:
        def move(key: jax.Array, state: tuple, log_density: Callable) -> tuple:
            key, jitter_key = jax.random.split(key)
            step = step_size * jnp.exp(0.3 * jax.random.normal(jitter_key))
            kernel = blackjax.hmc.build_kernel()
            return kernel(key, state, log_density, step, inverse_mass, num_leapfrog)

        return blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            move,
            blackjax.hmc.init,
            {},
            resampling.systematic,
            target_ess,
            num_mcmc_steps=1,
        )

    def stage(key: jax.Array, state: tuple, step_size: jax.Array) -> tuple:
        slopes = jax.vmap(
            jax.grad(lambda z: log_prior(z) + state.tempering_param * log_likelihood(z))
        )(state.particles)
        state, info = algorithm(step_size, 1 / jnp.mean(slopes**2, axis=0)).step(key, state)
        acceptance = jnp.nanmean(info.update_info.acceptance_rate)
        return state, step_size * jnp.exp((acceptance - 0.7) / 2), info.log_likelihood_increment

    compiled = jax.jit(stage, compiler_options=usable(SMALL_OPTIONS))

    def run(seed: int) -> tuple[float, float]:
        key, rng = jax.random.key(seed), np.random.default_rng(seed)
        positions = draw_prior(target, rng, num_particles)[0].position
        state, step_size, log_evidence = algorithm(None, None).init(positions), np.float32(0.2), 0.0
        while state.tempering_param < 1:
            key, subkey = jax.random.split(key)
            state, step_size, gain = compiled(subkey, state, step_size)
            log_evidence += float(gain)
        return log_evidence, math.nan

    return run
