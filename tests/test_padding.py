"""Padded rows change no density and no prediction, and let similar tables share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bnnz
from bnnz._running.preparation import prepare
from bnnz._target.padding import padded, padded_size
from bnnz._target.rows import score_in_blocks
from tests.problems import Conjugate, assert_evidence, fit

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 21))


@given(st.integers(8, 10**7))
def test_sizes_rise_with_the_rows_and_waste_little(count):
    size = padded_size(count)
    assert count <= size == padded_size(size) <= padded_size(count + 1)
    assert size - count < max(32, count / 16)


def test_there_are_few_sizes():
    assert len(set(map(padded_size, range(20, 201)))) == 10


def around(mean, prior_sd=lambda x: 1.0):
    def model(x, y=None):
        a = numpyro.sample("a", dist.Normal(0, prior_sd(x)).expand([2]))
        numpyro.sample("y", dist.Normal(mean(a, x)), obs=y)

    return model


def two_sites(x, y):
    a = numpyro.sample("a", dist.Normal())
    with numpyro.plate("rows", len(x)), numpyro.handlers.mask(mask=x > -1):
        numpyro.sample("y", dist.StudentT(4, a * x), obs=y)
        numpyro.factor("size", -((a - y) ** 2))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (bnnz.MLP((3,)), Y),
        (bnnz.MLP((3,)), np.c_[Y, np.where(X > 0, X, np.nan)]),
        (bnnz.MLP((3,), likelihood=bnnz.Classification()), Y > 0),
        (around(lambda a, x: a[(x > 0) * 1] + a[0] * x), Y),
        (two_sites, Y),
    ],
)
def test_densities_and_gradients_are_unchanged(model, y):
    plain = prepare(model, X, y, None)[0].at(bnnz.Temperature(likelihood=0.5))
    larger, position = padded(plain), RNG.normal(size=plain.dimension).astype(np.float32)
    assert (len(larger.x), larger.num_rows) == (32, 21)

    @jax.jit
    def figures(target):
        batch, pieces = target.on_rows(np.arange(5)), target.split(jnp.asarray(position))
        gradient = target.join(score_in_blocks(target, pieces, 10))
        return jnp.r_[*target.densities(position), batch.log_density(position), gradient]

    np.testing.assert_allclose(figures(larger), figures(plain), rtol=1e-4, atol=1e-4)


def with_a_latent_for_each_row(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(x))), obs=y)


def as_one_event(x, y=None):
    numpyro.sample("y", dist.Normal(x * numpyro.sample("a", dist.Normal())).to_event(1), obs=y)


@pytest.mark.parametrize(
    "model",
    [
        around(lambda a, x: a[0] * (x - x.mean())),
        around(lambda a, x: a[0] * jnp.roll(x, 1)),
        around(lambda a, x: a[0] * (x - x[-1])),
        around(lambda a, x: a[0] * jnp.linspace(0, 1, len(x))),
        around(lambda a, x: a[0] * X),
        around(lambda a, x: a[int(len(x) > 25)] * x),
        around(lambda a, x: a[0] * x, prior_sd=lambda x: len(x) ** -0.5),
        with_a_latent_for_each_row,
        as_one_event,
    ],
    ids=["mean", "lag", "last", "place", "captured", "branch", "prior", "latent", "event"],
)
def test_rows_that_are_not_independent_are_not_padded(model):
    target, _ = prepare(model, X, Y, None)
    assert padded(target) is target


def test_the_evidence_and_predictions_are_those_of_the_real_rows():
    problem = Conjugate(num_rows=17)
    result = problem.fit("smc")
    assert_evidence(result, problem.log_evidence(), most=0.1)
    w, x, y = result.draws["w"][0], problem.test_x, problem.test_y
    prediction = result.predict(x, draws=0)
    np.testing.assert_allclose(prediction.log_prob(y), stats.norm.logpdf(y, x @ w, 0.5), atol=1e-4)
    np.testing.assert_allclose(
        prediction.interval(0.8)[0], stats.norm.ppf(0.1, x @ w, 0.5), atol=1e-3
    )
    assert prediction.sample(2).shape == (2, 20)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("model", [bnnz.MLP((2,)), around(lambda a, x: a[(x > 0) * 1])])
def test_another_row_compiles_nothing(model, compilations):
    backend = bnnz.MCLMC(num_chains=2, num_draws=10, thinning=10, num_optimizer_steps=10)
    for count in (18, 19):
        compilations.clear()
        fit(model, X[:count], Y[:count], backend=backend).score(X[-count:], Y[-count:])
    assert not compilations
