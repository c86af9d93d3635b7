"""Plateaus, holes, NaNs, offsets, black boxes and awkward priors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import bnnz
from bnnz._kernels import population
from tests.problems import assert_anesthetic_agrees, assert_evidence, fit, fit_function

each_backend = pytest.mark.parametrize("backend", ["nested", "smc"])


def step(theta, x):
    """x holds a threshold, and the square roots of minus the levels below and above it."""
    level = -(jnp.where(theta[0] < x[0], x[1], x[2]) ** 2)
    return jnp.where(level < -1e4, -jnp.inf, level)


@each_backend
@pytest.mark.parametrize(
    ("x", "exact"),
    [
        ((0, 2, 2), -4),
        ((1, 2, 0), np.log(stats.norm.cdf(1) * np.exp(-4) + stats.norm.sf(1))),
        ((-1, 2, 0), np.log(stats.norm.cdf(-1) * np.exp(-4) + stats.norm.sf(-1))),
        ((0, 1e3, 0), np.log(0.5)),
        ((2, 1e3, 0), stats.norm.logsf(2)),
    ],
    ids=["constant", "two levels", "wide top", "half excluded", "mostly excluded"],
)
def test_plateaus(backend, x, exact):
    result = fit_function(step, backend, x=x)
    assert_evidence(result, exact)
    if backend == "nested":
        assert result.backend.moves == "slice"
        assert result.diagnostics["stop_reason"] == "plateau"
        assert_anesthetic_agrees(result)


def test_a_plateau_that_two_compiled_functions_round_differently(monkeypatch):
    draw_prior = population.draw_prior

    def a_digit_lower(*arguments):
        points, num_nans = draw_prior(*arguments)
        return points._replace(
            log_likelihood=np.nextafter(points.log_likelihood, -np.inf)
        ), num_nans

    monkeypatch.setattr(population, "draw_prior", a_digit_lower)
    result = fit_function(step, "nested", x=(1, 2, 0))
    assert_evidence(result, np.log(stats.norm.cdf(1) * np.exp(-4) + stats.norm.sf(1)))


@each_backend
def test_no_likelihood_anywhere(backend):
    with pytest.raises(bnnz.SamplingError, match="zero or NaN at all"):
        fit_function(step, backend, x=(0, 1e3, 1e3))


@each_backend
def test_nan_likelihood_is_counted_and_warned_of(backend):
    with pytest.warns(bnnz.SamplingWarning, match="NaN at"):
        result = fit_function(lambda theta, _: jnp.log(theta[0]), backend, dimension=1)
    assert result.diagnostics["num_nans"] > 400
    assert_evidence(result, stats.norm.logpdf(0))


def test_nan_gradient_leads_to_slice_moves_or_a_warning():
    def trap(theta, _):
        return jnp.where(theta[0] > 0, -jnp.sqrt(theta[0]), theta[0])

    exact = np.log(
        integrate.quad(lambda t: (np.exp(-(t**0.5)) + np.exp(-t)) * stats.norm.pdf(t), 0, 9)[0]
    )
    result = fit_function(trap, "nested")
    assert result.backend.moves == "slice"
    assert_evidence(result, exact)
    with pytest.warns(bnnz.SamplingWarning, match="gradient was NaN"):
        assert_evidence(fit_function(trap, "smc"), exact)


def gaussian(theta, x):
    return -50 * jnp.sum(theta**2) - x[0]


GAUSSIAN = -np.log(101)


@each_backend
def test_a_huge_offset_warns_in_float32_and_is_exact_in_float64(backend):
    with pytest.warns(bnnz.SamplingWarning, match="jax_enable_x64"):
        fit_function(gaussian, backend, x=[1e6])
    with jax.enable_x64(True):
        result = fit_function(gaussian, backend, x=[1e6])
    assert_evidence(result, GAUSSIAN - 1e6)


def test_a_likelihood_that_jax_cannot_differentiate():
    def black_box(theta, _):
        def compute(theta):
            return -50 * np.sum(np.square(theta), axis=-1)

        return jax.pure_callback(compute, jnp.zeros(()), theta, vmap_method="expand_dims")

    assert_evidence(fit_function(black_box, bnnz.Nested(num_live=200)), GAUSSIAN)
    for backend in ("smc", "polychord", bnnz.Nested(moves="gradient")):
        with pytest.raises(ValueError, match="moves='slice'"):
            fit_function(black_box, backend)


@each_backend
def test_two_separate_modes_get_their_weights(backend):
    def modes(theta, _):
        near, far = (-200 * jnp.sum((theta - centre) ** 2) for centre in (1.0, -1.0))
        return jnp.logaddexp(near, far + jnp.log(3.0))

    result = fit_function(modes, backend)
    assert_evidence(result, np.log(4 / 401) - 400 / 401)
    assert np.mean(result.draws["theta"][:, 0] < 0) == pytest.approx(0.75, abs=0.1)


@each_backend
def test_separable_classes(backend):
    x = np.r_[np.linspace(-2, -1, 10), np.linspace(1, 2, 10)]

    def logistic(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 100))
        numpyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)

    slopes = np.linspace(-5, 700, 100001)
    integrand = np.prod(stats.logistic.cdf(slopes[:, None] * abs(x)), axis=1)
    exact = np.log(np.trapezoid(integrand * stats.norm.pdf(slopes, 0, 100), slopes))
    result = fit(logistic, x, np.where(x > 0, "yes", "no"), backend=backend)
    assert_evidence(result, exact)
    assert result.score(x, np.where(x > 0, "yes", "no"))["accuracy"] == 1


@each_backend
def test_eight_schools_funnel(backend):
    """The data are Rubin's (1981). The effects and their mean integrate out exactly."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def schools(x, y=None):
        mean, spread = (
            numpyro.sample("mean", dist.Normal(0, 5)),
            numpyro.sample("spread", dist.HalfCauchy(5)),
        )
        with numpyro.plate("schools", len(x)):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("effect", dist.Normal(mean, spread)), x), obs=y
            )

    def integrand(spread):
        marginal = stats.multivariate_normal(cov=25 + np.diag(errors**2 + spread**2))
        return 1e14 * marginal.pdf(y) * stats.halfcauchy.pdf(spread, scale=5)

    result = fit(schools, errors, y, backend=backend)
    assert_evidence(result, np.log(integrate.quad(integrand, 0, np.inf)[0] / 1e14))
    assert result.predict(errors[:2]).std.min() > errors[:2].min()  # new schools, with new effects


def test_a_prior_with_no_cube_transform_works_where_none_is_needed():
    def correlation(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("r", dist.LKJCholesky(2))[1, 0], x), obs=y)

    # Under LKJ(1) the correlation is uniform on (-1, 1).
    exact = np.log((stats.norm.cdf(0.5 / 0.3) - stats.norm.cdf(-1.5 / 0.3)) / 2)
    assert_evidence(fit(correlation, [0.3], [0.5], backend="smc"), exact)
    with pytest.raises(ValueError, match="'r' has a LKJCholesky prior"):
        fit(correlation, [0.3], [0.5], backend="polychord")
