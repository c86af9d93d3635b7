"""Common priors, and the networks' heavy-tailed ones, on models for which quadrature is exact."""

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
        "hmc",
        "sghmc",
        pytest.param(bnnz.PolyChord(num_live=100, num_repeats=18), marks=needs_polychord),
    ],
    ids=str,
)
def test_common_priors(backend):
    result = fit(model, np.arange(8), np.full(8, OBSERVED), backend=backend)
    assert result.dimension == 9
    if backend not in ("hmc", "sghmc"):
        assert_evidence(result, sum(np.log(moment(prior, 0)) for prior in MARGINALS.values()))
    for name, prior in MARGINALS.items():
        mean, square = (moment(prior, power) / moment(prior, 0) for power in (1, 2))
        draws = result.draws[name].reshape(len(result.draws[name]), -1)[:, 0]
        assert draws.mean() == pytest.approx(mean, abs=4 * np.sqrt((square - mean**2) / 300)), name


def test_common_priors_have_their_modes_under_map():
    result = fit(model, np.arange(8), np.full(8, OBSERVED), backend="map")
    grid = np.linspace(0.001, 0.999, 999)
    for name, prior in list(MARGINALS.items())[:-1]:  # a joint mode is not that of its marginal
        mode = grid[np.argmax(prior.pdf(grid) * stats.norm.pdf(OBSERVED, grid, NOISE))]
        assert result.draws[name] == pytest.approx(mode, abs=0.002), name


@pytest.mark.parametrize(
    ("prior", "weight", "bias"),
    [
        (
            bnnz.LaplacePrior(weight_scale=0.5, bias_scale=2),
            stats.laplace(0, 0.5),
            stats.laplace(0, 2),
        ),
        (bnnz.StudentTPrior(df=4, weight_scale=0.5), stats.t(4, 0, 0.5), stats.t(4)),
    ],
    ids=["laplace", "student"],
)
def test_heavy_tailed_networks(prior, weight, bias, tmp_path):
    x, y, grid = np.array([-1.0, 0.5, 2]), np.array([-2.0, 2.5, 5]), np.linspace(-8, 8, 801)
    residuals = y - grid[:, None, None] * x - grid[:, None]
    likelihood = stats.norm.pdf(residuals, 0, 0.5).prod(axis=-1)
    network = bnnz.MLP((), prior=prior, likelihood=bnnz.Regression(noise_scale=0.5))
    for level in (1, 0.5):
        masses = [
            part.pdf(grid) ** (1 / level)
            * 0.02
            / integrate.quad(lambda w, p=part, t=level: p.pdf(w) ** (1 / t), -np.inf, np.inf)[0]
            for part in (weight, bias)
        ]
        temperature = bnnz.Temperature(prior=level)
        result = fit(network, x, y, backend="smc", temperature=temperature, standardize=False)
        assert_evidence(result, np.log(masses[0] @ likelihood @ masses[1]))
    result.save(tmp_path / "saved")
    assert bnnz.load(tmp_path / "saved")._target.program.model == network


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bnnz.StudentTPrior(df=0), "df must be positive"),
        (lambda: bnnz.StudentTPrior(bias_scale=-1), "bias_scale must be positive"),
        (lambda: bnnz.MLP((2,), prior=bnnz.LaplacePrior(), ordered_biases=True), "needs a Normal"),
    ],
)
def test_bad_heavy_tailed_priors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
