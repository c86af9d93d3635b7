"""One model with every common prior, each site observed once, so that quadrature is exact."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import bnnz
from tests.problems import assert_evidence, fit, needs_polychord

OBSERVED, NOISE = 0.6, 0.3
MARGINALS = {
    "gamma": stats.gamma(2, scale=1 / 3),
    "inverse_gamma": stats.invgamma(3, scale=2),
    "student": stats.t(3),
    "half_cauchy": stats.halfcauchy(),
    "log_normal": stats.lognorm(1),
    "beta": stats.beta(2, 3),
    "truncated": stats.truncnorm(-0.5, 1),
    "dirichlet": stats.beta(1, 5),
}


def model(x, y=None):
    priors = (
        *(dist.Gamma(2, 3), dist.InverseGamma(3, 2), dist.StudentT(3), dist.HalfCauchy(1)),
        *(dist.LogNormal(), dist.Beta(2, 3), dist.TruncatedNormal(low=-0.5, high=1)),
        dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])),
    )
    values = [numpyro.sample(*site).ravel()[0] for site in zip(MARGINALS, priors, strict=True)]
    numpyro.sample("y", dist.Normal(jnp.stack(values)[x], NOISE), obs=y)


def moment(prior, power):
    def integrand(value):
        return value**power * prior.pdf(value) * stats.norm.pdf(OBSERVED, value, NOISE)

    return integrate.quad(integrand, *np.clip(prior.support(), -4, 4))[0]


@pytest.mark.parametrize(
    "backend",
    [
        "nested",
        "smc",
        pytest.param(bnnz.PolyChord(num_live=100, num_repeats=18), marks=needs_polychord),
    ],
    ids=str,
)
def test_common_priors(backend):
    result = fit(model, np.arange(8), np.full(8, OBSERVED), backend=backend)
    assert result.dimension == 9
    assert_evidence(result, sum(np.log(moment(prior, 0)) for prior in MARGINALS.values()))
    for name, prior in MARGINALS.items():
        mean, square = (moment(prior, power) / moment(prior, 0) for power in (1, 2))
        draws = result.draws[name].reshape(len(result.draws[name]), -1)[:, 0]
        assert draws.mean() == pytest.approx(mean, abs=4 * np.sqrt((square - mean**2) / 300)), name
