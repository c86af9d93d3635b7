"""A user's own Flax networks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.module import random_flax_module, random_nnx_module

import bnnz
from tests.problems import Conjugate, assert_evidence, fit

PROBLEM = Conjugate()
PRIOR = dist.Normal(0, PROBLEM.prior_sd)


def linen_model(prior=PRIOR, use_bias=False):
    def model(x, y=None):
        net = random_flax_module("net", nn.Dense(1, use_bias), prior, input_shape=x.shape)
        numpyro.sample("y", dist.Normal(net(x)[:, 0], PROBLEM.noise_sd), obs=y)

    return model


def import_nnx():
    """Some releases of Flax's NNX cannot be imported with the newest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_model(prior=PRIOR, use_bias=False):
    nnx = import_nnx()
    layer = nnx.Linear(3, 1, use_bias=use_bias, rngs=nnx.Rngs(0))

    def model(x, y=None):
        net = random_nnx_module("net", layer, prior)
        numpyro.sample("y", dist.Normal(net(x)[:, 0], PROBLEM.noise_sd), obs=y)

    return model


@pytest.mark.parametrize("make", [linen_model, nnx_model])
def test_a_linear_layer_has_the_conjugate_evidence(make, tmp_path):
    model = make({"kernel": PRIOR})
    result = fit(model, PROBLEM.x, PROBLEM.y, backend="smc")
    assert_evidence(result, PROBLEM.log_evidence())
    result.save(tmp_path / "net.bnnz")
    mean, sd = PROBLEM.predictive()
    prediction = bnnz.load(tmp_path / "net.bnnz", model=model).predict(PROBLEM.test_x)
    assert np.abs((prediction.mean - mean) / sd).max() < 4 / 500**0.5


@pytest.mark.parametrize("make", [linen_model, nnx_model])
@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"kernel": PRIOR, "bias": PRIOR, "kernal": PRIOR}, "no parameter 'kernal'.*'kernel'"),
        ({"kernel": PRIOR}, "'bias'.*no prior"),
    ],
)
def test_priors_must_match_the_parameters(make, prior, message):
    with pytest.raises(ValueError, match=message):
        fit(make(prior, use_bias=True), PROBLEM.x, PROBLEM.y, backend="sghmc")


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(not training)(x)
        return nn.Dense(1)(nn.Dropout(0.05)(x, not training))[:, 0]


def linen_normed(x, y=None):
    net = random_flax_module("net", Normed(), PRIOR, x, mutable=["batch_stats"], training=False)
    mean = net(x, training=y is not None, rngs={"dropout": numpyro.prng_key()})
    numpyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def nnx_normed():
    nnx = import_nnx()

    class Normed(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.dense = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
            self.dropout = nnx.Dropout(0.05, rngs=rngs)

        def __call__(self, x, training):
            x = self.norm(x, use_running_average=not training)
            return self.dense(self.dropout(x, deterministic=not training))[:, 0]

    network = Normed(nnx.Rngs(0))

    def model(x, y=None):
        mean = random_nnx_module("net", network, PRIOR)(x, y is not None)
        numpyro.sample("y", dist.Normal(mean, 0.5), obs=y)

    return model


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("make", [lambda: linen_normed, nnx_normed], ids=["linen", "nnx"])
def test_batch_norm_and_dropout(make):
    model, x = make(), PROBLEM.x + 10
    result = fit(model, x, PROBLEM.y, backend=bnnz.MAP(num_steps=2000))
    (mean,) = (values[0] for name, values in result.draws.items() if name.endswith(".mean"))
    np.testing.assert_allclose(mean, x.mean(axis=0), rtol=1e-4)
    assert result.score(x, PROBLEM.y)["mse"] < PROBLEM.y.var() / 2
    with pytest.raises(ValueError, match="dropout"):
        fit(model, x, PROBLEM.y, backend="hmc")


def test_a_site_named_like_a_parameter_is_not_taken_for_it():
    def model(x, y=None):
        net = random_flax_module("net", nn.Dense(3), PRIOR, input_shape=x.shape)
        mean = net(x).sum(axis=1) + numpyro.sample("net_bias", PRIOR)
        numpyro.sample("y", dist.Normal(mean, PROBLEM.noise_sd), obs=y)

    assert fit(model, PROBLEM.x, PROBLEM.y, backend="map").draws["net_bias"].shape == (1,)


def dropping(inputs=lambda x: x, always=False, rows=None):
    def model(x, y=None):
        w, x = numpyro.sample("w", PRIOR.expand([3])), inputs(x)
        if always or y is not None:
            x = x * jax.random.bernoulli(numpyro.prng_key(), 0.95, x.shape)
        with numpyro.plate("rows", rows or len(x)):
            numpyro.sample("y", dist.Normal(x @ w, PROBLEM.noise_sd), obs=y)

    return model


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_chance_does_not_hide_that_rows_depend_on_each_other():
    backend = bnnz.MAP(batch_size=10, num_steps=10)
    for model in (dropping(), dropping(always=True), linen_normed):
        assert fit(model, PROBLEM.x, PROBLEM.y, backend=backend).backend.batch_size == 10
    with pytest.raises(ValueError, match="independently"):
        fit(dropping(lambda x: jnp.roll(x, 1, axis=0)), PROBLEM.x, PROBLEM.y, backend=backend)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("options", [{}, {"rows": 90}, {"always": True}], ids=str)
def test_a_saved_model_with_dropout_outlasts_jaxs_random_numbers(options, tmp_path):
    x, y, path = np.tile(PROBLEM.x, (3, 1)), np.tile(PROBLEM.y, 3), tmp_path / "saved"
    result = fit(dropping(**options), x, y, backend=bnnz.MAP(num_steps=100))
    result.save(path)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        np.testing.assert_equal(bnnz.load(path, model=dropping(**options)).draws, result.draws)
    if "always" not in options:
        with pytest.raises(ValueError, match="its likelihood differs"):
            bnnz.load(path, model=dropping(jnp.tanh, **options))
