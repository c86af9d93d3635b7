"""A user's own Flax networks."""

import flax.linen as nn
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import nnx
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


def nnx_model(prior=PRIOR, use_bias=False):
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


class NormedNNX(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dense = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)

    def __call__(self, x, training):
        x = self.norm(x, use_running_average=not training)
        return self.dense(self.dropout(x, deterministic=not training))[:, 0]


NORMED_NNX = NormedNNX(nnx.Rngs(0))


def nnx_normed(x, y=None):
    mean = random_nnx_module("net", NORMED_NNX, PRIOR)(x, y is not None)
    numpyro.sample("y", dist.Normal(mean, 0.5), obs=y)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("model", [linen_normed, nnx_normed])
def test_batch_norm_and_dropout(model):
    x = PROBLEM.x + 10
    result = fit(model, x, PROBLEM.y, backend=bnnz.MAP(num_steps=2000))
    (mean,) = (values[0] for name, values in result.draws.items() if name.endswith(".mean"))
    np.testing.assert_allclose(mean, x.mean(axis=0), rtol=1e-4)
    assert result.score(x, PROBLEM.y)["mse"] < PROBLEM.y.var() / 2
    with pytest.raises(ValueError, match="dropout"):
        fit(model, x, PROBLEM.y, backend="hmc")
