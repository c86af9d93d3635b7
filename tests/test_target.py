import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import integrate, stats

import bnnz
from bnnz._model.prior import Prior
from bnnz._model.quantiles import from_scores
from bnnz._running.preparation import prepare
from bnnz._target.origin import prior_position
from tests.problems import fit

X, Y = np.linspace(-1, 1, 6), np.linspace(0, 2, 6)

UNIVARIATE = [
    (lambda: dist.Normal(1, 2), stats.norm(1, 2)),
    (lambda: dist.Exponential(3.0), stats.expon(scale=1 / 3)),
    (lambda: dist.Gamma(0.5, 2.0), stats.gamma(0.5, scale=0.5)),
    (lambda: dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
    (lambda: dist.StudentT(3.0, 1.0, 2.0), stats.t(3, 1, 2)),
    (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
    (lambda: dist.HalfNormal(2.0), stats.halfnorm(scale=2)),
    (lambda: dist.LogNormal(0.5, 2.0), stats.lognorm(2, scale=np.exp(0.5))),
    (lambda: dist.Beta(2.0, 0.7), stats.beta(2, 0.7)),
    (lambda: dist.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
    (lambda: dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
    (lambda: dist.TruncatedNormal(0.0, 2.0, low=-1.0, high=4.0), stats.truncnorm(-0.5, 2, 0, 2)),
]


@pytest.mark.parametrize(("build", "exact"), UNIVARIATE, ids=[e.dist.name for _, e in UNIVARIATE])
def test_cube_transform_gives_the_quantiles(build, exact):
    scores = np.linspace(-3, 3, 12, dtype=np.float32)
    values = jax.jit(lambda s: from_scores(Prior("a", build(), s.shape), s))(scores)
    np.testing.assert_allclose(exact.cdf(np.sort(values)), stats.norm.cdf(scores), atol=2e-4)


def test_cube_transform_of_a_dirichlet_has_beta_marginals():
    concentration = np.array([1.0, 3.0, 0.5])
    scores = np.random.default_rng(0).normal(size=(2000, 2)).astype(np.float32)
    values = from_scores(Prior("a", dist.Dirichlet(concentration), (2000, 3)), jnp.asarray(scores))
    np.testing.assert_allclose(values.sum(axis=1), 1, atol=1e-5)
    for column, alpha in zip(np.asarray(values).T, concentration, strict=True):
        assert stats.kstest(column, stats.beta(alpha, 4.5 - alpha).cdf).pvalue > 1e-3


def hierarchical(x, y=None):
    scale = numpyro.sample("scale", dist.HalfCauchy(1.0))
    centre = numpyro.sample("centre", dist.Normal(3.0, 2.0))
    with numpyro.plate("groups", 3):
        effects = numpyro.sample("effects", dist.StudentT(4.0, centre, scale))
    extra = numpyro.sample("extra", dist.Normal(0.0, scale), sample_shape=(2,))
    numpyro.sample("y", dist.Normal(effects.sum() * x + extra.sum(), 1.0), obs=y)


def test_densities_are_numpyros_times_the_jacobian():
    target, _ = prepare(hierarchical, X, Y, None)
    flat = jax.jit(lambda z: jnp.concatenate([v.ravel() for v in target.values(z).values()]))
    for position in np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32):
        joint, _ = log_density(hierarchical, (X, Y), {}, target.values(position))
        log_jacobian = np.linalg.slogdet(jax.jacobian(flat)(position))[1]
        assert sum(target.densities(position)) == pytest.approx(
            float(joint + log_jacobian), rel=1e-4
        )


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (lambda: dist.Gamma(0.02, 3.0), stats.gamma(0.02, scale=1 / 3)),
        (lambda: dist.InverseGamma(0.02, 3.0), stats.invgamma(0.02, scale=3)),
        (lambda: dist.Chi2(3.0), stats.chi2(3)),
        (lambda: dist.Beta(0.02, 2.0), stats.beta(0.02, 2)),
        (lambda: dist.LogNormal(1.0, 20.0), stats.lognorm(20, scale=np.e)),
    ],
    ids=["gamma", "inverse gamma", "chi2", "beta", "log-normal"],
)
def test_vague_priors_are_drawn_from_their_own_normalised_densities(prior, exact):
    def model(x, y=None):
        numpyro.sample("a", prior())
        numpyro.sample("y", dist.Normal(), obs=y)

    @jax.jit
    def measure(grid, keys):
        draws = jax.vmap(prior_position, (None, 0, 0))(target, jnp.zeros((2000, 1)), keys)
        values = jax.vmap(target.values)(grid[:, None])["a"]
        return jnp.exp(jax.vmap(target.densities)(grid[:, None])[0]), values, draws[:, 0]

    target, grid = prepare(model, X, Y, None)[0], np.linspace(-150, 150, 30_001)
    density, values, draws = measure(grid, jax.random.split(jax.random.key(0), 2000))
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    held = (values > 1e-30) & (values < 1e30)
    np.testing.assert_allclose(cdf[held], exact.cdf(values[held].astype(float)), atol=1e-3)
    assert stats.kstest(np.interp(draws, grid, cdf), "uniform").pvalue > 1e-3


def test_the_prior_falls_away_in_the_neck_of_a_funnel():
    """There the effects round to their centre."""
    target, position = prepare(hierarchical, X, Y, None)[0], np.array([-60, 0, 1, 1, 1, 0, 0], "f")
    assert target.densities(position)[0] < target.densities(0 * position)[0]


def test_prior_draws_follow_the_prior():
    target, _ = prepare(hierarchical, X, Y, None)
    scores = np.random.default_rng(0).normal(size=(3000, 7)).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 3000)
    values = jax.jit(jax.vmap(lambda s, k: target.values(prior_position(target, s, k))))(
        scores, keys
    )
    standard = (values["effects"] - values["centre"][:, None]) / values["scale"][:, None]
    assert stats.kstest(values["scale"], stats.halfcauchy.cdf).pvalue > 1e-3
    assert stats.kstest(standard.ravel(), stats.t(4).cdf).pvalue > 1e-3
    assert stats.kstest(values["extra"][:, 1] / values["scale"], stats.norm.cdf).pvalue > 1e-3


@pytest.mark.parametrize("wrap", [float, np.array, lambda value: jnp.full(6, value)])
def test_a_changed_captured_value_makes_a_new_program(wrap):
    captured = {}

    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()), captured["sd"]), obs=y)

    programs = []
    for sd in (1.0, 1.0, 1.0001):
        captured["sd"] = wrap(sd)
        programs.append(prepare(model, X, Y, None)[0].program)
    assert programs[0] == programs[1] != programs[2]


def test_a_model_that_uses_lapack_keeps_to_one_thread():
    def process(x, y=None):
        length = numpyro.sample("length", dist.LogNormal())
        covariance = jnp.exp(-((x[:, None] - x) ** 2) / length) + jnp.eye(len(x))
        numpyro.sample("y", dist.MultivariateNormal(0.0, covariance), obs=y)

    assert not prepare(process, X, Y, None)[0].program.thread_safe
    assert prepare(hierarchical, X, Y, None)[0].program.thread_safe


def subsample():
    with numpyro.plate("culprit", 6, subsample_size=2):
        pass


@pytest.mark.parametrize("backend", ["nested", "smc", "polychord"])
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (lambda: numpyro.param("culprit", 1.0), "'culprit' is a param"),
        (lambda: numpyro.factor("culprit", 1.0), "'culprit' is a factor"),
        (lambda: numpyro.sample("culprit", dist.Normal().mask(False)), "'culprit' has an improper"),
        (
            lambda: numpyro.sample("culprit", dist.ImproperUniform(dist.constraints.real, (), ())),
            "'culprit' has an improper",
        ),
        (lambda: numpyro.sample("a", dist.Normal()), "Two sites are named 'a'"),
        (lambda: numpyro.sample("big", dist.Normal().expand([10_000])), "10,001 dimensions"),
        (subsample, "'culprit' subsamples"),
    ],
)
def test_refusals_name_the_site(statement, message, backend):
    def model(x, y=None):
        a = numpyro.sample("a", dist.Normal())
        statement()
        numpyro.sample("y", dist.Normal(a * x), obs=y)

    with pytest.raises(ValueError, match=message):
        fit(model, X, Y, backend=backend)


@pytest.mark.parametrize("shape", [(6, 1), (5,)])
def test_an_observed_site_must_pair_rows(shape):
    def model(x, y=None):
        mean = numpyro.sample("a", dist.Normal()) * jnp.ones(shape)
        numpyro.sample("culprit", dist.Normal(mean), obs=y)

    with pytest.raises(ValueError, match=rf"'culprit'.*\(6,\).*\({shape[0]},"):
        fit(model, X, Y)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (bnnz.MLP, TypeError, "must be a network"),
        (lambda x: None, TypeError, r"model\(x, y\)"),
        (lambda x, y=None: numpyro.sample("a", dist.Normal()), ValueError, "observes nothing"),
        (lambda x, y=None: numpyro.sample("y", dist.Normal(), obs=y), ValueError, "no latent"),
        (lambda x, y=None: np.sin(x), TypeError, "use jax.numpy"),
    ],
)
def test_things_that_are_not_models(model, error, message):
    with pytest.raises(error, match=message):
        fit(model, X, Y)
