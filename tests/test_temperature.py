"""What a temperature means, for every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, stats

import bnnz
from bnnz._model.tempering import closed_form
from bnnz._networks.ordered import OrderedNormal
from bnnz._running.preparation import prepare
from bnnz._target import batches
from tests.problems import (
    Conjugate,
    assert_anesthetic_agrees,
    assert_evidence,
    fit,
    independent_draws,
    needs_polychord,
)

PROBLEM = Conjugate(prior_sd=0.5)
SAMPLERS = ["nested", "smc", "hmc", "sghmc"]
POLYCHORD = pytest.param(bnnz.PolyChord(num_live=200), marks=[needs_polychord, pytest.mark.slow])
COLD = [
    bnnz.Temperature(**dict.fromkeys(parts, level))
    for parts in (("likelihood", "prior"), ("likelihood",), ("prior",))
    for level in (0.1, 0.01)
]


@pytest.mark.parametrize("temperature", [bnnz.Temperature(), *COLD], ids=str)
@pytest.mark.parametrize("backend", [*SAMPLERS, POLYCHORD], ids=str)
def test_conjugate_posterior(backend, temperature):
    if (backend, temperature) == ("nested", COLD[1]):
        # So far out in the prior, the unknown masses of 1,000 live points move a mean by 0.04 sd.
        backend = bnnz.Nested(num_live=4000)
    if isinstance(backend, bnnz.PolyChord) and temperature.prior == 0.01:
        backend = bnnz.PolyChord(num_live=4000, num_repeats=6)  # for the same reason
    result = PROBLEM.fit(backend, temperature=temperature)
    assert result.temperature == temperature
    mean, covariance = PROBLEM.posterior(temperature.likelihood, temperature.prior)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (result.draws["w"] - mean).T)
    error = 4 / independent_draws(result) ** 0.5
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=error)
    assert (abs(np.cov(whitened) - np.eye(3)) < error * np.sqrt(1 + np.eye(3))).all()
    if result.log_evidence is not None:
        # At 0.01 for both, a KL divergence of 159 alone gives a nested run an error of 0.48.
        most = 1.0 if temperature == COLD[1] else 0.5
        exact = PROBLEM.log_evidence(temperature.likelihood, temperature.prior)
        assert_evidence(result, exact, most=most)
    prediction = result.predict(PROBLEM.test_x)  # with the untempered likelihood
    np.testing.assert_allclose(prediction.std**2 - prediction.epistemic_std**2, 0.25, rtol=1e-4)


def exponential(x, y=None):
    numpyro.sample("cooled", dist.Exponential(1.0))
    numpyro.sample("spared", dist.Exponential(1.0), infer={"tempered": False})
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=y)


@pytest.mark.parametrize("backend", [*SAMPLERS, POLYCHORD], ids=str)
def test_the_jacobian_is_not_tempered(backend):
    """Tempering the Jacobian of log(x) as well would give the mean 1."""
    result = fit(
        exponential, [0.0], [0.0], backend=backend, temperature=bnnz.Temperature(prior=0.25)
    )
    error = 4 / independent_draws(result) ** 0.5
    assert result.draws["cooled"].mean() == pytest.approx(0.25, rel=error)
    assert result.draws["spared"].mean() == pytest.approx(1.0, rel=error)


@pytest.mark.parametrize("backend", SAMPLERS)
def test_cooling_a_hierarchical_prior_scales_the_weights_variance(backend):
    """Inputs of zero leave the weights and their precision at the prior."""
    network = bnnz.MLP((), prior=bnnz.HierarchicalPrior("layer", shape=5, rate=5))
    result = fit(
        network,
        np.zeros((4, 3)),
        [0, 1, 0, 1],
        backend=backend,
        temperature=bnnz.Temperature(prior=0.1),
    )
    precision, weights = result.draws["weight_precision_1"], result.draws["weight_1"][:, 0]
    error = 4 / independent_draws(result) ** 0.5
    assert precision.mean() == pytest.approx(1.0, abs=error / 5**0.5)
    assert np.mean(weights**2 * precision[:, None]) == pytest.approx(0.1, rel=error * 2**0.5)


def test_a_reparameterised_site_keeps_its_say_on_tempering():
    @numpyro.handlers.reparam(config=dict.fromkeys(["spared", "cooled"], LocScaleReparam(0)))
    def model(x, y=None):
        numpyro.sample("spared", dist.Normal(0.0, 2.0), infer={"tempered": False})
        numpyro.sample("y", dist.Normal(0 * numpyro.sample("cooled", dist.Normal(0.0, 2.0))), obs=y)

    result = fit(model, [0.0], [0.0], backend="smc", temperature=bnnz.Temperature(prior=0.01))
    error = 4 / (2 * independent_draws(result)) ** 0.5
    assert result.draws["spared"].std() == pytest.approx(2, rel=error)
    assert result.draws["cooled"].std() == pytest.approx(0.2, rel=error)


FAMILIES = [
    lambda: dist.Normal(1.0, 2.0),
    lambda: dist.HalfNormal(2.0),
    lambda: dist.MultivariateNormal(jnp.ones(2), jnp.array([[2.0, 1.0], [1.0, 1.0]])),
    lambda: dist.Laplace(1.0, 2.0),
    lambda: dist.StudentT(3.0, 1.0, 2.0),
    lambda: dist.Cauchy(1.0, 2.0),
    lambda: dist.HalfCauchy(2.0),
    lambda: dist.Uniform(1.0, 3.0),
    lambda: dist.Exponential(2.0),
    lambda: dist.LogNormal(0.5, 0.7),
    lambda: dist.Gamma(2.0, 3.0),
    lambda: dist.InverseGamma(2.0, 3.0),
    lambda: dist.Beta(2.0, 3.0),
    lambda: dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])),
    lambda: dist.TruncatedNormal(1.0, 2.0, low=0.0),
    lambda: dist.TruncatedNormal(1.0, 2.0, low=0.0, high=2.0),
    lambda: OrderedNormal(2.0, 3),
]


@pytest.mark.parametrize("build", FAMILIES, ids=lambda build: type(build()).__name__)
def test_closed_forms_are_proportional_to_the_power(build):
    @jax.jit
    def log_ratios(temperature):
        base = build()
        to_support = dist.biject_to(base.support)
        values = to_support(
            np.random.default_rng(0).normal(size=to_support.inverse_shape(base.shape((8,))))
        )
        return (
            closed_form(base, temperature)[0].log_prob(values) - base.log_prob(values) / temperature
        )

    @given(st.floats(0.05, 1.9))
    def check(temperature):
        assert np.ptp(log_ratios(temperature)) < 1e-3

    check()


def nested_scales(x, y=None, **infer):
    scale = numpyro.sample("scale", dist.Gamma(4.0, 4.0), infer=infer)
    numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal(0.0, scale))), obs=y)


def test_a_tempered_hyperprior_gets_the_bare_power_under_mcmc_and_is_refused_for_evidence():
    cold = bnnz.Temperature(prior=0.5)

    def density(scale):
        """w integrates out: N(w | 0, s^2)^2 is N(w | 0, s^2 / 2) / s, but for a constant."""
        return (
            stats.gamma.pdf(scale, 4, scale=0.25) ** 2
            / scale
            * stats.norm.pdf(1, 0, np.hypot(1, scale / 2**0.5))
        )

    mass, first, second = (
        integrate.quad(lambda s, k=k: s**k * density(s), 0, 20)[0] for k in range(3)
    )
    with pytest.warns(bnnz.SamplingWarning, match="'w' depends on a site that is cooled too"):
        result = fit(nested_scales, [0.0], [1.0], backend="hmc", temperature=cold)
    error = 4 * np.sqrt((second / mass - (first / mass) ** 2) / independent_draws(result))
    assert result.draws["scale"].mean() == pytest.approx(first / mass, abs=error)
    with pytest.raises(ValueError, match=r"site 'w' cannot be normalised.*'tempered': False"):
        fit(nested_scales, [0.0], [1.0], backend="nested", temperature=cold)


@pytest.mark.parametrize(
    ("prior", "temperature", "message"),
    [
        (lambda scale: dist.Cauchy(), 3.0, "'w' has infinite mass"),
        (lambda scale: dist.Gamma(0.5), 0.1, "'w' has infinite mass"),
        (lambda scale: dist.Gumbel(0.0, scale), 0.5, "'w' depends on a site that is not tempered"),
    ],
)
def test_priors_that_cannot_be_tempered(prior, temperature, message):
    def model(x, y=None):
        scale = numpyro.sample("scale", dist.LogNormal(), infer={"tempered": False})
        numpyro.sample("y", dist.Normal(numpyro.sample("w", prior(scale))), obs=y)

    with pytest.raises(ValueError, match=message):
        fit(model, [0.0], [1.0], backend="hmc", temperature=temperature)


@pytest.mark.parametrize("value", [0, -1.0, float("nan"), float("inf"), "cold", None])
def test_bad_temperatures(value):
    with pytest.raises((ValueError, TypeError), match="temperature"):
        PROBLEM.fit("hmc", temperature=value)
    with pytest.raises((ValueError, TypeError), match="prior temperature"):
        bnnz.Temperature(prior=value)


def test_minibatch_gradients_average_to_the_full_one():
    train, _ = bnnz.datasets.boston(split=1)
    target = prepare(bnnz.MLP((3,)), *train, None)[0].at(
        bnnz.Temperature(likelihood=0.3, prior=0.6)
    )
    position = np.random.default_rng(0).normal(size=target.dimension).astype(np.float32) / 2
    epoch = batches.batch_rows(0, 253, 23, first=11, count=11)
    gradients = jax.jit(
        jax.vmap(lambda rows: jax.grad(target.on_rows(rows).log_density)(position))
    )(epoch)
    full = jax.grad(target.log_density)(position)
    np.testing.assert_allclose(gradients.mean(axis=0), full, rtol=1e-3, atol=1e-2)
    assert gradients.std(axis=0).max() > 1


class TestRetemper:
    @pytest.fixture(scope="class")
    @staticmethod
    def cold():
        return PROBLEM.fit("nested", temperature=bnnz.Temperature(likelihood=0.01))

    @pytest.mark.parametrize("level", [0.01, 0.1, 1.0, 10.0])
    def test_matches_the_closed_form(self, cold, level):
        result = cold.retemper(level)
        assert result.temperature == bnnz.Temperature(likelihood=level)
        assert_evidence(result, PROBLEM.log_evidence(likelihood=level))
        sd = np.sqrt(np.diag(PROBLEM.posterior(likelihood=level)[1]))
        np.testing.assert_allclose(result.draws["w"].std(0), sd, rtol=4 / 2000**0.5)
        np.testing.assert_allclose(result.weighted.log_likelihood, cold.weighted.log_likelihood)
        assert_anesthetic_agrees(result)

    def test_warns_when_the_run_cannot_serve(self, cold):
        with pytest.warns(
            bnnz.SamplingWarning, match=r"(?s)stopped too early.*check effective_size"
        ):
            result = cold.retemper(1e-8)
        assert not result.diagnose().ok
        assert result.retemper(1.0).diagnose().ok

    def test_refusals(self, cold):
        with pytest.raises(ValueError, match="cannot change the prior temperature"):
            cold.retemper(bnnz.Temperature(likelihood=0.5, prior=0.5))
        with pytest.raises(ValueError, match="no nested run"):
            PROBLEM.fit("smc").retemper(0.5)

    def test_the_units_jacobian_is_tempered_too(self):
        network = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Regression(noise_scale=1))
        small, large = (
            fit(network, PROBLEM.x, scale * PROBLEM.y, backend=bnnz.Nested(num_live=100)).retemper(
                2.0
            )
            for scale in (1, 8)
        )
        assert large.log_evidence - small.log_evidence == pytest.approx(-30 * np.log(8) / 2)
