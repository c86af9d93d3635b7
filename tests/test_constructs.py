"""Factors, loops, discrete latents, obs_mask, reparameterisers and params, by exact answers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.module import flax_module
from numpyro.infer.reparam import CircularReparam, LocScaleReparam, TransformReparam
from scipy import special, stats

import bnnz
from bnnz._running.preparation import prepare
from tests.problems import fit, needs_polychord

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.linspace(-1, 1, 6)
Y = np.array([-0.9, -1.3, 0.4, -0.2, 1.4, 1.1])
SEEN = np.array([True, False, True, True, False, True])
GRID = np.linspace(-8, 8, 4001)


def slope():
    return numpyro.sample("a", dist.Normal())


def plain(a, x=X, y=Y):
    return stats.norm.logpdf(y, np.multiply.outer(a, x)).sum(axis=-1)


def factor_of_y(x, y):
    numpyro.factor("fit", dist.Normal(slope() * x).log_prob(y))


def autoregression(x, y=None):
    a = slope()

    def step(last, now):
        return numpyro.sample("y", dist.Normal(a * last), obs=now), None

    scan(step, 0.0, y, length=len(x))


def walk(x, y=None, reverse=False):
    def step(last, _):
        return (numpyro.sample("z", dist.Normal(last, 0.5)),) * 2

    _, z = scan(step, slope(), x, reverse=reverse)
    numpyro.sample("y", dist.Normal(z), obs=y)


WALK = 0.25 * np.minimum.outer(*[np.arange(1, 7)] * 2) + np.eye(6)


def mixture(x, y=None):
    a = slope()
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(a * x + z), obs=y)


def mixture_terms(a):
    return [p * stats.norm.pdf(Y, np.multiply.outer(a, X) + z) for z, p in enumerate((0.7, 0.3))]


def masked(x, y=None):
    numpyro.sample("y", dist.Normal(slope() * x), obs=y, obs_mask=SEEN)


def reparameterised(x, y=None):
    with handlers.reparam(config={"a": LocScaleReparam(), "b": TransformReparam()}):
        shifted = dist.transforms.AffineTransform(slope() * x, 0.6)
        b = numpyro.sample("b", dist.TransformedDistribution(dist.Normal(0 * x), shifted))
    numpyro.sample("y", dist.Normal(b, 0.8), obs=y)


# Each has a ~ N(0, 1), and its other latents integrate to this log-likelihood of a.
CASES = {
    factor_of_y: plain,
    autoregression: lambda a: plain(a, np.append(0, Y[:-1])),
    walk: lambda a: stats.multivariate_normal(cov=WALK).logpdf(Y - a[:, None]),
    mixture: lambda a: np.log(sum(mixture_terms(a))).sum(axis=1),
    masked: lambda a: plain(a, X[SEEN], Y[SEEN]),
    reparameterised: plain,
}


def exact(log_likelihood):
    """The log evidence, and the posterior weights on the grid."""
    logs = log_likelihood(GRID) + stats.norm.logpdf(GRID)
    return special.logsumexp(logs) + np.log(GRID[1] - GRID[0]), special.softmax(logs)


def require_answer(result, log_likelihood):
    """To four errors of 200 draws, the fewest effective ones that these runs have."""
    log_evidence, weights = exact(log_likelihood)
    mean = weights @ GRID
    sd = np.sqrt(weights @ (GRID - mean) ** 2)
    assert result.draws["a"].mean() == pytest.approx(mean, abs=4 * sd / 200**0.5)
    assert result.draws["a"].std() == pytest.approx(sd, rel=4 / 400**0.5)
    if result.log_evidence is not None:
        assert result.log_evidence_error < 0.15
        assert result.log_evidence == pytest.approx(log_evidence, abs=4 * result.log_evidence_error)


@pytest.mark.parametrize("model", CASES)
def test_smc_has_the_exact_answer(model, tmp_path):
    result = fit(model, X, Y, backend="smc")
    require_answer(result, CASES[model])
    result.save(tmp_path / "fit")
    loaded = bnnz.load(tmp_path / "fit", model=model)
    assert loaded.draws.keys() == result.draws.keys()
    if model is mixture:
        zeros, ones = mixture_terms(GRID)
        chances = exact(CASES[model])[1] @ (ones / (zeros + ones))
        np.testing.assert_allclose(loaded.draws["z"].mean(axis=0), chances, atol=4 * 0.5 / 400**0.5)
        mean = exact(CASES[model])[1] @ GRID
        np.testing.assert_allclose(loaded.predict([2.0]).mean, 2 * mean + 0.3, atol=0.2)
    if model is walk:
        assert loaded.draws["z"].shape[1:] == X.shape
        np.testing.assert_allclose(loaded.predict(X).mean, loaded.draws["z"].mean(axis=0), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("model", CASES)
@pytest.mark.parametrize(
    "backend", ["nested", "hmc", "sghmc", "mclmc", pytest.param("polychord", marks=needs_polychord)]
)
def test_every_backend_has_the_exact_answer(model, backend):
    require_answer(fit(model, X, Y, backend=backend), CASES[model])


def densities(model, y=Y, temperature=1.0, **values):
    target = prepare(model, X, y, None)[0].at(bnnz.Temperature(prior=temperature))
    return target.value_densities(target.position_at(values))


def test_a_factor_that_is_not_of_y_is_prior():
    def penalised(x, y=None):
        numpyro.factor("penalty", -((a := slope()) ** 2))
        numpyro.sample("y", dist.Normal(a * x), obs=y)

    log_prior, log_likelihood = densities(penalised, temperature=4.0, a=1.0)
    assert log_prior == pytest.approx(stats.norm.logpdf(1, 0, 2) - 1 / 4, rel=1e-5)
    assert log_likelihood == pytest.approx(plain(1.0), rel=1e-5)
    with pytest.raises(ValueError, match=r"'penalty'.*unnormalised"):
        fit(penalised, X, Y, backend="smc")
    with pytest.raises(ValueError, match="'penalty'"):
        bnnz.prior_predictive(penalised, X)
    stated = handlers.infer_config(penalised, lambda site: {"likelihood": True})
    assert densities(stated, a=1.0)[1] == pytest.approx(plain(1.0) - 1, rel=1e-5)
    with pytest.warns(UserWarning, match="'penalty' is a factor of the likelihood"):
        fit(stated, X, Y, backend="map").predict(X)


def censored_by_a_factor(x, y=None):
    """x holds a flag of censoring, and the time. The rows that are not censored have y."""
    rate = numpyro.sample("rate", dist.Exponential())
    numpyro.factor("c", jnp.where(x[:, 0] == 1, -rate * x[:, 1], 0).sum())
    numpyro.sample("y", dist.Exponential(rate).mask(x[:, 0] == 0), obs=y)


TIMES = np.array([0.5, 1.0, 0.7, 1.3, 3.0, 2.5])
FLAGGED = np.c_[TIMES > 2, TIMES]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": bnnz.MAP(use_prior=False)},
        {"backend": "hmc", "temperature": bnnz.Temperature(likelihood=0.1)},
        {"backend": "hmc", "temperature": bnnz.Temperature(prior=0.1)},
    ],
)
def test_a_factor_of_x_must_be_declared_where_its_role_matters(options):
    with pytest.raises(ValueError, match=r"whether the factor 'c' is part of the likelihood"):
        fit(censored_by_a_factor, FLAGGED, TIMES, **options)


def test_a_declared_factor_is_tempered_with_the_likelihood():
    declared = handlers.infer_config(censored_by_a_factor, lambda site: {"likelihood": True})
    likeliest = fit(declared, FLAGGED, TIMES, backend=bnnz.MAP(use_prior=False))
    assert likeliest.draws["rate"][0] == pytest.approx(4 / TIMES.sum(), abs=1e-3)
    cold = fit(declared, FLAGGED, TIMES, temperature=bnnz.Temperature(likelihood=0.1))
    posterior = stats.gamma(1 + 4 / 0.1, scale=1 / (1 + TIMES.sum() / 0.1))
    error = posterior.std() / 200**0.5
    assert cold.draws["rate"].mean() == pytest.approx(posterior.mean(), abs=4 * error)


def test_a_factor_of_x_needs_no_declaration_for_the_bayes_posterior():
    mode = fit(censored_by_a_factor, FLAGGED, TIMES, backend="map").draws["rate"][0]
    assert mode == pytest.approx(4 / (1 + TIMES.sum()), abs=1e-3)


def test_a_lone_factor_is_the_likelihood_of_bound_data():
    result = fit(partial(factor_of_y, X, Y), None, None, backend="map")
    assert result.draws["a"][0] == pytest.approx(X @ Y / (1 + X @ X), abs=1e-3)


def test_a_circular_reparameteriser_keeps_its_prior():
    @handlers.reparam(config={"angle": CircularReparam()})
    def model(x, y=None):
        numpyro.sample(
            "y", dist.VonMises(numpyro.sample("angle", dist.VonMises(3.0, 2.0)), 4.0), obs=y
        )

    angles = np.array([3.0, -3.0, 2.9, -2.8, 3.1, -3.1])
    mode = np.angle(2 * np.exp(3j) + 4 * np.exp(1j * angles).sum())
    assert fit(model, X, angles, backend="map").draws["angle"][0] == pytest.approx(mode, abs=1e-2)
    with pytest.raises(ValueError, match="CircularReparam"):
        fit(model, X, angles)


def test_a_reversed_scan_and_a_branch_take_their_innovations():
    steps = np.arange(6.0) / 5
    z = (1 + 0.5 * np.cumsum(steps[::-1]))[::-1]
    found = densities(partial(walk, reverse=True), a=1.0, z_innovation=steps)[1]
    assert found == pytest.approx(stats.norm.logpdf(Y, z).sum(), rel=1e-5)

    def branch(x, y=None):
        arms = (
            lambda _, s=s: numpyro.sample("b", dist.Normal(jnp.array(s), 2.0)) for s in (1.0, -1.0)
        )
        numpyro.sample("y", dist.Normal(cond(slope() > 0, *arms, None) * x), obs=y)

    assert densities(branch, a=-1.0, b_innovation=0.25)[1] == pytest.approx(plain(-0.5), rel=1e-5)


def test_a_step_with_no_quantile_formula_has_the_right_gradient():
    def gammas(x, y=None):
        rate = jnp.exp(slope())
        _, z = scan(lambda _, __: (0, numpyro.sample("z", dist.Gamma(3.0, rate))), 0, x)
        numpyro.sample("y", dist.Normal(z), obs=y)

    target = prepare(gammas, X, Y, None)[0]
    z = stats.gamma(3).ppf(stats.norm.cdf(X))
    gradient = jax.grad(lambda p: target.densities(p)[1])(jnp.append(0.0, X))
    by_step = (Y - z) * stats.norm.pdf(X) / stats.gamma(3).pdf(z)
    np.testing.assert_allclose(gradient, [-(Y - z) @ z, *by_step], rtol=2e-3)
    with pytest.raises(ValueError, match="'z_innovation'"):
        target.at(bnnz.Temperature(prior=0.5))


def test_one_discrete_latent_for_all_rows_predicts_by_its_posterior():
    def signed(x, y=None):
        sign, a = 2 * numpyro.sample("sign", dist.Bernoulli(0.5)) - 1, slope()
        numpyro.deterministic("gain", 3.0 * sign)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(a + 3 * sign * x), obs=y)

    result = fit(signed, X, 3 * X, backend="map")
    assert (result.draws["sign"][0], result.draws["gain"][0]) == (1, 3)
    assert result.predict([2.0]).mean == pytest.approx(6, abs=0.01)


def indicators(x, y=None):
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Bernoulli(0.5))
    mean = slope() * jnp.cumsum(z, axis=-1)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def spike(x, y=None):
    a = numpyro.sample("a", dist.Normal(0, 1.0 + numpyro.sample("z", dist.Bernoulli(0.5))))
    numpyro.sample("y", dist.Normal(a * x), obs=y)


def endless(x, y=None):
    numpyro.sample("y", dist.Normal(slope() + numpyro.sample("z", dist.Poisson(1.0))), obs=y)


def no_plate(x, y=None):
    numpyro.sample("y", dist.Normal(slope() * x + numpyro.sample("z", dist.Bernoulli(0.5))), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (indicators, "cannot be summed out correctly"),
        (spike, "'a' may depend on the discrete latent 'z'"),
        (endless, "'z' is a discrete latent variable that has unbounded support"),
        (no_plate, "needs a plate"),
    ],
)
def test_a_sum_that_enumeration_cannot_make_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        prepare(model, X, Y, None)


@pytest.mark.parametrize("family", [dist.Poisson, lambda rate: dist.Bernoulli(rate / (1 + rate))])
def test_a_discrete_obs_mask_leaves_its_gaps_out_and_imputes_them(family):
    def counts(x, y=None):
        fn = family(jnp.exp(slope() * x))
        numpyro.sample("y", fn, obs=y, obs_mask=None if y is None else ~jnp.isnan(y))

    y = np.where(SEEN, Y > 0, np.nan)
    result = fit(counts, X, y, backend="map", allow_nan=True)
    logs = family(np.exp(np.multiply.outer(GRID, X[SEEN]))).log_prob(y[SEEN]).sum(axis=1)
    assert result.draws["a"][0] == pytest.approx(GRID[np.argmax(logs - GRID**2 / 2)], abs=0.005)
    np.testing.assert_array_equal(result.draws["y"][0, SEEN], y[SEEN])
    assert np.isfinite([*result.draws["y"][0], result.score(X, y)["log_density"]]).all()


def test_an_imputed_input_has_its_evidence():
    def imputing(x, y=None):
        filled = numpyro.sample("x", dist.Normal(), obs=jnp.nan_to_num(x), obs_mask=~jnp.isnan(x))
        numpyro.sample("y", dist.Normal(slope() * filled), obs=y)

    def log_likelihood(a):
        imputed = stats.norm.logpdf(Y[~SEEN], 0, np.hypot(1, a)[:, None]).sum(axis=1)
        return plain(a, X[SEEN], Y[SEEN]) + imputed + stats.norm.logpdf(X[SEEN]).sum()

    x = np.where(SEEN, X, np.nan)
    with pytest.raises(ValueError, match="allow_nan=True"):
        fit(imputing, x, Y)
    require_answer(fit(imputing, x, Y, backend="smc", allow_nan=True), log_likelihood)


def test_map_optimises_params_and_the_samplers_refuse_them(tmp_path):
    def likeliest(x, y=None):
        layer = flax_module("net", nn.Dense(1), input_shape=(1, 1))
        noise = numpyro.param("noise", 2.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(layer(x[:, None])[:, 0], noise), obs=y)

    fit(likeliest, X, Y, backend="map").save(tmp_path / "fit")
    result, line = bnnz.load(tmp_path / "fit", model=likeliest), np.polyfit(X, Y, 1)
    assert result.draws["net/kernel"].item() == pytest.approx(line[0], abs=1e-3)
    assert result.draws["noise"][0] == pytest.approx(np.std(Y - np.polyval(line, X)), abs=1e-3)
    assert result.predict([2.0]).mean == pytest.approx(np.polyval(line, 2), abs=1e-2)
    with pytest.raises(ValueError, match=r"is a param.*backend='map'"):
        fit(likeliest, X, Y, backend="hmc")


def test_a_prior_factor_stays_out_of_the_sum():
    def model(x, y=None, of_z=False):
        a = slope()
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Bernoulli(0.3))
            numpyro.sample("y", dist.Normal(a * x + z), obs=y)
        numpyro.factor("penalty", -5 * a**2 * (z.sum() if of_z else 1))

    expected = stats.norm.logpdf(1) - 5, np.log(sum(mixture_terms(1.0))).sum()
    np.testing.assert_allclose(densities(model, a=1.0), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="prior on the discrete latent 'z'"):
        densities(partial(model, of_z=True), a=1.0)


def test_masked_and_missing_rows_add_nothing_to_a_sum():
    expected = np.log(sum(mixture_terms(1.0)))[SEEN].sum()

    def model(x, y=None):
        a = slope()
        with numpyro.plate("rows", len(x)), handlers.mask(mask=SEEN):
            z = numpyro.sample("z", dist.Bernoulli(0.3))
            numpyro.sample("y", dist.Normal(a * x + z), obs=y)

    assert densities(model, a=1.0)[1] == pytest.approx(expected, rel=1e-5)
    target, _ = prepare(mixture, X, np.where(SEEN, Y, np.nan), None, True)
    assert target.value_densities(jnp.ones(1))[1] == pytest.approx(expected, rel=1e-5)


def test_an_imputed_flag_is_summed_out_of_the_sites_that_use_it():
    def model(x, y=None):
        a = slope()
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Bernoulli(0.3), obs=jnp.ones(6, int), obs_mask=SEEN)
            numpyro.sample("y", dist.Normal(a * x + z), obs=y)

    zeros, ones = mixture_terms(1.0)
    expected = np.log(ones + ~SEEN * zeros).sum()
    assert densities(model, a=1.0)[1] == pytest.approx(expected, rel=1e-5)


def test_a_walk_beside_a_summed_chain_counts_its_prior_once():
    def model(x, y=None, reverse=False):
        def wander(last, _):
            return (numpyro.sample("h", dist.Normal(last, 0.5)),) * 2

        def step(last, row):
            z = numpyro.sample("z", dist.Categorical(jnp.array([[0.7, 0.3]] * 2)[last]))
            numpyro.sample("y", dist.Normal(row[0] + z), obs=row[1])
            return z, None

        scan(step, 0, (scan(wander, 0.0, x, reverse=reverse)[1], y))

    found = densities(model, h_innovation=2 * np.diff(X, prepend=0))[1]
    assert found == pytest.approx(np.log(sum(mixture_terms(1.0))).sum(), rel=1e-5)
    with pytest.raises(ValueError, match="reverse=True"):
        densities(partial(model, reverse=True), h_innovation=X)


def test_observing_a_standardised_x_warns():
    def model(x, y=None):
        a = slope()
        numpyro.sample("x", dist.Normal(a), obs=x)
        numpyro.sample("y", dist.Normal(a * x), obs=y)

    with pytest.warns(UserWarning, match="observes x"):
        prepare(model, X, Y, True)
    prepare(masked, X, Y, True)
