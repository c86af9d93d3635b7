"""Modes and peaks that every replicate misses: the answer is right, or a check says otherwise."""

import ast
import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import bnnz
from tests.problems import assert_evidence, failed, fit, fit_function

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
SEPARATE, CONCENTRIC = (0.8, 1, 0.05, -1, 0.3), (0.9, 0, 0.03, 0, 0.5)
EASY = (0.8, 0.5, 0.4, -0.5, 0.5)


def two_normals(theta, x):
    """x holds the first one's weight, and each one's centre and sd."""
    first, second = (dist.Normal(x[i], x[i + 1]).log_prob(theta).sum() for i in (1, 3))
    return jnp.logaddexp(jnp.log(x[0]) + first, jnp.log(1 - x[0]) + second)


def log_evidence(x):
    parts = [5 * stats.norm.logpdf(x[i], 0, np.hypot(1, x[i + 1])) for i in (1, 3)]
    return special.logsumexp(parts, b=[x[0], 1 - x[0]])


def assert_right_or_flagged(result, exact):
    if result.diagnose().ok:
        assert_evidence(result, exact)


@pytest.mark.parametrize("backend", ["nested", "smc", "hmc", "sghmc"])
def test_a_narrow_mode_with_most_of_the_mass(backend):
    assert log_evidence(SEPARATE) == pytest.approx(-7.10, abs=0.005)
    result = fit_function(two_normals, backend, 5, x=SEPARATE)
    (row,) = result.diagnose().table.query("check == 'modes'").itertuples()
    assert not row.ok
    assert row.value == pytest.approx(0.8, abs=0.05)
    assert "modes" not in failed(fit_function(two_normals, backend, 5, x=EASY))


def test_the_remedy_samples_the_missed_mode():
    remedy = failed(fit_function(two_normals, "smc", 5, x=SEPARATE))["modes"]
    start = ast.literal_eval(re.search("start=({.*})", remedy)[1])
    result = fit_function(two_normals, bnnz.SGHMC(num_annealing=0), 5, x=SEPARATE, start=start)
    assert result.draws["theta"].mean() == pytest.approx(1 / 1.0025, abs=4 * 0.05 / 1000**0.5)


def test_a_spike_on_a_slab():
    assert log_evidence(CONCENTRIC) == pytest.approx(-4.64, abs=0.005)
    assert "phase transition" in failed(fit_function(two_normals, "smc", 5, x=CONCENTRIC))["modes"]
    result = fit_function(two_normals, "nested", 5, x=CONCENTRIC)
    assert result.diagnose().ok
    assert_evidence(result, log_evidence(CONCENTRIC))


@pytest.mark.parametrize("seed", range(5))
def test_a_mode_far_out_in_a_heavy_tail(seed):
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("t", dist.Cauchy()), 200.0), obs=y)

    def integrand(t):
        return 1e7 * stats.cauchy.pdf(t) * stats.norm.pdf(1000, t, 200)

    exact = np.log(integrate.quad(integrand, -1000, 3000, points=[0, 900])[0] / 1e7)
    assert exact == pytest.approx(-14.80, abs=0.005)
    assert_right_or_flagged(fit(model, [0.0], [1000.0], backend="smc", seed=seed), exact)


@pytest.mark.parametrize("seed", range(4))
def test_mass_that_tempering_loses_in_a_funnel_is_restored(seed):
    """On the way, the noise falls from 20 to 1, and the weights' spread with it."""

    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 10).expand([5]))
        numpyro.sample("y", dist.Normal(x @ w, numpyro.sample("sd", dist.HalfNormal(10))), obs=y)

    rng = np.random.default_rng(0)
    x = 100 * rng.normal(size=(100, 5))
    y, (axes, sizes, _) = x.sum(axis=1) + rng.normal(size=100), np.linalg.svd(x)
    sd = np.linspace(0.5, 2.5, 401)
    terms = stats.norm.logpdf(axes.T @ y, 0, np.hypot(sd[:, None], np.pad(10 * sizes, (0, 95))))
    exact = special.logsumexp(terms.sum(axis=1) + stats.halfnorm.logpdf(sd, 0, 10), b=0.005)
    result = fit(model, x, y, backend="smc", seed=seed)
    assert result.diagnose().ok
    assert_evidence(result, exact)


def schools(x, y=None):
    mean, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(x)):
        effects = mean + tau * numpyro.sample("z", dist.Normal())
        numpyro.sample("y", dist.Normal(effects, x), obs=y)


@pytest.mark.parametrize(
    "seed", [k if k in (1, 3, 5, 7) else pytest.param(k, marks=pytest.mark.slow) for k in range(20)]
)
def test_hmc_on_eight_schools(seed):
    """The data are Rubin's (1981). By quadrature tau has the mean 3.60 and the sd 3.2."""
    y, errors = [28.0, 8, -3, 7, -1, 1, 18, 12], [15.0, 10, 16, 11, 9, 11, 10, 18]
    result = fit(schools, errors, y, backend="hmc", seed=seed)
    assert result.diagnose().ok
    assert result.draws["tau"].mean() == pytest.approx(3.60, abs=4 * 3.2 / 1500**0.5)
