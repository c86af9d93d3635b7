"""SGHMC under Laplace's prior, whose kink has no curvature to limit the step."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bnnz
from bnnz._backends.chains.sghmc import kinks
from bnnz._running.preparation import prepare
from tests.problems import fit

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
RNG = np.random.default_rng(0)
X, Y = 0.1 * RNG.normal(size=(100, 30)) * (np.arange(30) > 9), RNG.normal(size=(100, 8))


def curvatures(model):
    target = prepare(model, X, Y, False)[0].for_descent()
    point = np.random.default_rng(0).normal(size=target.dimension).astype("f4")
    return kinks.curvatures(target, target.split(point)), target.values(point)


@pytest.mark.parametrize(
    ("temperature", "options"),
    [(0.1, {}), (0.01, {}), (0.1, {"batch_size": 50, "preconditioner": "directions"})],
)
def test_a_cold_weight_that_the_data_ignore_keeps_its_prior(temperature, options):
    net = bnnz.MLP((), prior=bnnz.LaplacePrior(), likelihood=bnnz.Regression(noise_scale=1.0))
    backend = bnnz.SGHMC(num_chains=2, **options)
    result = fit(net, X, Y, backend=backend, standardize=False, temperature=temperature)
    sizes = abs(result.draws["weight_1"][..., :10]) / temperature
    assert sizes.mean() == pytest.approx(1, abs=4 * (2 / sizes.size) ** 0.5)


@pytest.mark.parametrize(("rate", "decay"), [(0.23, 0.98), (0.138, 0.996)])
def test_weights_that_the_data_hold_at_the_kink_are_not_heated(rate, decay):
    def lasso(x, y=None):
        weights = numpyro.sample("w", dist.Laplace(0.0, 1 / rate).expand([100]))
        numpyro.sample("y", dist.Normal(x @ weights), obs=y)

    backend = bnnz.SGHMC(
        num_chains=2, num_cycles=200, num_annealing=0, schedule="constant", momentum_decay=decay
    )
    draws = fit(lasso, np.eye(100), np.zeros(100), backend=backend).draws["w"]
    exact = stats.truncnorm(rate, np.inf, loc=-rate).moment(2)
    assert np.mean(draws**2) / exact == pytest.approx(1, abs=0.02 + 3 * 0.008)  # heat, and 3 errors


def test_the_sharpest_kink_counts_even_if_its_scale_is_the_noise():
    def lasso(x, y=None):
        scale = numpyro.sample("scale", dist.LogNormal())
        weights = numpyro.sample("w", dist.Laplace(np.zeros((8, 1)), scale / np.arange(1, 31)))
        numpyro.sample("y", dist.Normal(x @ weights.T, scale).to_event(1), obs=y)

    found, values = curvatures(lasso)
    assert found == pytest.approx({"scale": 0, "w": float(30 / values["scale"]) ** 2}, rel=1e-4)


@pytest.mark.parametrize("prior", [bnnz.HierarchicalPrior("pooled"), bnnz.StudentTPrior()])
def test_a_smooth_prior_has_no_kink(prior):
    assert set(curvatures(bnnz.MLP((3,), prior=prior))[0].values()) == {0}
