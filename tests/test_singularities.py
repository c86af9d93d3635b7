"""Rows whose data put an operation at its singular point leave the gradient right."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from bnnz._compile.singularities import guarded
from tests.problems import fit

X = jnp.array([0.0, 0.5, 2.0])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: jnp.sqrt(a * x),
        lambda a, x: jnp.exp(a * jnp.log(x)),
        lambda a, x: (a * x) ** 0.3,
        lambda a, x: 1 / (1 + 1 / (a * x)),
        lambda a, x: jnp.where(x > 0, jnp.log(a * x), 0),
        lambda a, x: jax.lax.map(lambda scale: jnp.sqrt(a * scale * x), jnp.ones(2)),
        lambda a, x: jax.jit(lambda a: jnp.sqrt(a * x))(a),
    ],
)
def test_a_singular_row_adds_nothing_to_the_gradient(function):
    def total(a):
        return function(a, X).sum()

    value, gradient = jax.jit(jax.value_and_grad(lambda a: guarded(total, a)))(1.5)
    assert np.isnan(jax.grad(total)(1.5))
    assert value == pytest.approx(float(total(1.5)), rel=1e-6)
    np.testing.assert_allclose(
        gradient, jax.grad(lambda a: function(a, X[1:]).sum())(1.5), rtol=1e-5
    )


def test_counts_with_no_exposure_leave_the_posterior_of_the_other_rows():
    def model(hours, y=None):
        rate = numpyro.sample("rate", dist.LogNormal())
        numpyro.sample("y", dist.NegativeBinomial2(rate * hours, 4), obs=y)

    hours, y = np.array([0, 0, 1.5, 2, 4, 8, 3, 5]), np.array([0, 0, 2, 5, 6, 19, 4, 12])
    rates = np.linspace(0.01, 10, 2000)
    logs = stats.nbinom.logpmf(y[2:], 4, 4 / (4 + np.outer(rates, hours[2:]))).sum(axis=1)
    weights = special.softmax(logs + stats.lognorm.logpdf(rates, 1))
    mean = weights @ rates
    sd = np.sqrt(weights @ (rates - mean) ** 2)
    result = fit(model, hours, y, backend="hmc")
    assert result.draws["rate"].mean() == pytest.approx(mean, abs=4 * sd / 400**0.5)
    assert result.draws["rate"].std() == pytest.approx(sd, rel=4 / 400**0.5)
    np.testing.assert_allclose(result.predict([0.0, 1.0]).mean, [0, mean], atol=4 * sd / 400**0.5)
    assert np.isfinite(list(result.score(hours, y).values())).all()


def test_a_power_that_is_no_root_keeps_its_slope_at_zero():
    assert jax.grad(lambda a: guarded(lambda a: ((a - X) ** 1.0).sum(), a))(2.0) == 3
