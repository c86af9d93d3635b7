"""The loop that follows a gradient, its rules, and the coordinates that it moves in."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.integrate import solve_ivp

from bnnz._kernels import dynamics, isokinetic, population
from bnnz._model.coordinates import CENTRED, NON_CENTRED
from bnnz._running.preparation import prepare
from tests.problems import Conjugate

PROBLEM = Conjugate()
TARGET = prepare(PROBLEM.model, PROBLEM.x, PROBLEM.y, None)[0].centred()
DIMENSION, FREEDOM = TARGET.dimension, TARGET.dimension + dynamics.SPARE - 1
RNG = np.random.default_rng(0)
START = RNG.multivariate_normal(*PROBLEM.posterior(), 2).astype(np.float32)
VELOCITY = isokinetic.random_velocity(START.shape, START.dtype, RNG)
WHITENER = np.float32(np.eye(DIMENSION) + 0.3 * RNG.normal(size=(DIMENSION, DIMENSION)))


@jax.jit
def leapfrog(position, velocity, step_size, num_steps, beta):
    rule = dynamics.leapfrog(velocity, jnp.full((2, 1), step_size), num_steps, beta, WHITENER)
    differentiate = partial(population.differentiate, TARGET, beta=beta)
    path = dynamics.follow(differentiate, rule, position, num_steps)
    return path, dynamics.energy_error(path, beta)


@pytest.mark.parametrize("beta", [1.0, 0.3])
def test_the_leapfrog_solves_the_isokinetic_equations_to_second_order(beta):
    mean, covariance = PROBLEM.posterior(1 / beta)

    def rates(_, state):
        position, velocity = np.split(state, 2)
        force = np.linalg.solve(covariance, mean - position) @ WHITENER.T
        return np.r_[velocity @ WHITENER, (force - (force @ velocity) * velocity) / FREEDOM]

    time = 0.2 * FREEDOM**0.5
    exact = solve_ivp(rates, (0, time), np.r_[START[0], VELOCITY[0]], rtol=1e-9, atol=1e-9)
    runs = [leapfrog(START, VELOCITY, 0.2 / count, count, beta) for count in (8, 16)]
    misses = [np.linalg.norm(p.end.position[0] - exact.y[:DIMENSION, -1]) for p, _ in runs]
    assert misses[0] / misses[1] == pytest.approx(4, rel=0.1)
    np.testing.assert_allclose(runs[0][1] / runs[1][1], 4, rtol=0.1)


def test_a_trajectory_is_reversible():
    there, error = leapfrog(START, VELOCITY, 0.03, 7, 1.0)
    back, undone = leapfrog(there.end.position, -there.state.velocity, 0.03, 7, 1.0)
    np.testing.assert_allclose(back.end.position, START, atol=1e-4)
    np.testing.assert_allclose(undone, -error, atol=1e-3)


def test_the_error_of_one_step_is_that_of_its_trajectory():
    path, error = leapfrog(START, VELOCITY, 0.1, 1, 1.0)
    np.testing.assert_allclose(path.state.squared_errors**0.5, abs(error), atol=1e-4)
    assert abs(error).min() > 1e-3


def test_a_trajectory_that_overshoots_into_a_wall_is_rejected():
    """In one dimension, a long first step leaves the velocity exactly along the force."""

    def differentiate(position):
        log_density = (position - jnp.exp(position))[:, 0]
        return population.Points(position, log_density, 0 * log_density), 1 - jnp.exp(position)

    start, steps = jnp.full((50, 1), -3.0), jnp.linspace(14, 25, 50)[:, None]
    rule = dynamics.leapfrog(jnp.ones((50, 1)), steps, 1)
    assert dynamics.energy_error(dynamics.follow(differentiate, rule, start, 1)).min() > 100


def test_adam_finds_the_mode_and_leaves_a_coordinate_with_no_rate():
    rates = np.full_like(START, 0.05)
    rates[1, 0] = 0
    differentiate = partial(population.differentiate, TARGET)
    end = dynamics.follow(differentiate, dynamics.adam(rates, 500), START + 3, 500).end
    np.testing.assert_allclose(end.position[0], PROBLEM.posterior()[0], atol=1e-3)
    assert end.position[1, 0] == START[1, 0] + 3


@pytest.mark.parametrize(("flag", "centring"), [(False, CENTRED), (True, NON_CENTRED)])
def test_a_traced_flag_gives_the_density_of_either_coordinates(flag, centring):
    def model(x, y=None):
        mean = numpyro.sample("mean", dist.Normal(1.0, 2.0))
        spread = numpyro.sample("spread", dist.HalfNormal())
        effects = numpyro.sample("effects", dist.StudentT(4, mean, spread).expand([2]))
        numpyro.sample("y", dist.Normal(effects * x), obs=y)

    @jax.jit
    def density_and_gradient(target):
        return jax.value_and_grad(target.log_density)(jnp.array([0.5, -0.7, 1.5, -2.0]))

    target = prepare(model, [1.0, 2.0], [0.3, -1.0], None)[0]
    traced = density_and_gradient(dataclasses.replace(target, is_non_centred=np.array(flag)))
    fixed = density_and_gradient(dataclasses.replace(target, centring=centring))
    np.testing.assert_allclose(np.hstack(traced), np.hstack(fixed), rtol=1e-5)
