"""A GPU rounds a product unless it asks for full precision. The traced code shows which do."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bnnz
from bnnz._running.preparation import prepare
from tests.problems import Conjugate


def rounding(text, *operations):
    """For each such operation in the text of a lowered program, whether it may round."""
    lines = [line for line in text.splitlines() if any(name in line for name in operations)]
    return {"HIGHEST" not in line for line in lines}


def gradient_rounds(target):
    text = jax.jit(jax.grad(target.log_density)).lower(np.zeros(target.dimension)).as_text()
    return rounding(text, "stablehlo.dot_general", "stablehlo.convolution")


def test_the_observed_density_has_full_precision():
    def model(x, y=None):
        factor = numpyro.sample("factor", dist.Normal().expand([3, 2]).to_event(2))
        numpyro.sample("y", dist.LowRankMultivariateNormal(x, factor, jnp.ones(3)), obs=y)

    data = np.random.default_rng(0).normal(size=(2, 5, 3))
    assert gradient_rounds(prepare(model, *data, None)[0]) == {False}


@pytest.mark.parametrize("backend", ["nested", "smc"])
def test_the_evidence_backends_have_full_precision(backend, tmp_path):
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        Conjugate(num_weights=2, num_rows=5).fit(backend)
    finally:
        jax.config.update("jax_dump_ir_to", "")
    text = "\n".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    assert rounding(text, "stablehlo.dot_general") == {False}


def test_a_convolutional_network_has_full_precision():
    network = bnnz.ResNet(8, width=2)
    target = prepare(network, np.zeros((6, 8, 8, 1)), np.arange(6) % 2, None)[0]
    assert gradient_rounds(target) == {False}
