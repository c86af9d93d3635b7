"""Rearranged computations and blocks of points give the values of the plain ones."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bnnz._backends.evidence.nested import settings as nested
from bnnz._backends.evidence.smc import budget as smc
from bnnz._compile import layout, rewriting
from bnnz._compile.blocks import Blocks
from bnnz._compile.layout import rearranged
from bnnz._kernels import population
from tests.problems import Conjugate, assert_evidence

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def rows_first(z):
    hidden = jax.nn.relu(X @ z[:6].reshape(3, 2) + z[6:8])
    logits = jnp.tanh(hidden @ z[8:12].reshape(2, 2)) @ z[:6].reshape(2, 3)
    return jax.nn.log_softmax(logits)[:, 0].sum()


def loops_and_solves(z):
    _, states = jax.lax.scan(lambda h, x: (jnp.tanh(h * z[:3] + x),) * 2, z[3:6], X)
    solved = jnp.linalg.solve(states.T @ states + jnp.eye(3), z[6:9])
    return jax.checkpoint(jnp.sin)(solved).sum() + jax.lax.cond(z[0] > 0, jnp.sum, jnp.max, states)


def three_axes(z):
    cube = jnp.einsum("ni,ijk->njk", X, z.reshape(3, 2, 2))
    paired = jnp.einsum("njk,nkl->jnl", cube, jnp.exp(cube / 9))
    return jnp.sum(paired.max(axis=0) * paired.sum(axis=2).T) + jnp.outer(z, cube[:, 0, 0])[1, 2]


def odd_products(z):
    either = (z[:6].reshape(2, 3) > 0) @ (z[6:].reshape(3, 2) > 0)
    return (either * z[0]).sum() + (X[:, :0] @ z[:0]).sum() + jnp.dot(2.0, z).sum()


@pytest.mark.parametrize("function", [odd_products, rows_first, loops_and_solves, three_axes])
def test_values_and_gradients_are_unchanged(function, caplog):
    caplog.set_level("INFO", "bnnz")
    points = np.random.default_rng(1).normal(size=(4, 12)).astype(np.float32)
    plain = jax.jit(jax.vmap(jax.value_and_grad(function)))(points)
    quick = jax.jit(lambda z: population.for_each(jax.value_and_grad(function), z))(points)
    for a, b in zip(quick, plain, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.abs(b).max())
    assert "unrewritten" not in caplog.text


@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 5, 33]), min_size=4, max_size=4), st.integers(0, 2))
def test_products_of_any_shape(sizes, constant):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=sizes[:3]).astype("f"), rng.normal(size=sizes[1::2]).astype("f")

    def product(first, second):
        pair = (a if constant == 0 else first), (b if constant == 1 else second)
        return jnp.tanh(jnp.tensordot(*pair, axes=(1, 0))).sum(axis=1)

    expected = np.tanh(np.tensordot(a, b, axes=(1, 0))).sum(axis=1)
    np.testing.assert_allclose(jax.jit(lambda: rearranged(product, a, b))(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "fault",
    [
        lambda patch: patch.setitem(layout._CALLS, "jit", "renamed"),
        lambda patch: patch.setattr(layout, "_reduction", lambda equation, value, axis: value),
        lambda patch: patch.setattr(rewriting, "bind", None),
    ],
    ids=["a parameter has moved", "a rule goes wrong", "binding has changed"],
)
def test_a_model_runs_unrewritten_if_the_rewriting_fails(fault, monkeypatch, caplog):
    z = np.random.default_rng(1).normal(size=12).astype(np.float32)
    fault(monkeypatch)
    with caplog.at_level("INFO", "bnnz"):
        gradient = jax.jit(lambda z: rearranged(jax.grad(rows_first), z))(z)
    assert "unrewritten" in caplog.text
    np.testing.assert_array_equal(gradient, jax.jit(jax.grad(rows_first))(z))


def test_a_parameter_that_no_rule_knows_is_not_ignored():
    (equation,) = jax.make_jaxpr(jnp.sum)(X).eqns
    rewriting.require_known(equation, ["axes"])
    with pytest.raises(NotImplementedError, match="reduce_sum has the parameter new"):
        rewriting.require_known(equation.replace(params={"axes": (0,), "new": 1}), ["axes"])


@given(st.integers(1, 300), st.integers(1, 300))
def test_blocks_of_either_kind_want_every_row_once(count, size):
    for blocks in (Blocks.padded(count, size), Blocks.shuffled(count, size)):
        wanted, found = map(np.concatenate, zip(*blocks.map(lambda rows: -rows), strict=True))
        assert sorted(wanted) == list(range(count))
        np.testing.assert_array_equal(found, -wanted)
        assert max(map(len, blocks.rows)) <= size


def test_a_users_network_computes_with_its_rows_last():
    text = jax.jit(lambda z: rearranged(rows_first, z)).lower(np.zeros(12, "f")).as_text()
    (line,) = (line for line in text.splitlines() if "stablehlo.tanh" in line)
    assert "2x40xf32" in line


@given(st.integers(1, 300), st.integers(0, 300))
def test_blocks_cover_every_row_once_in_one_shape(count, like):
    target, shapes = SimpleNamespace(x=X), set()

    def double(rows):
        shapes.add(rows.shape)
        return 2 * rows

    doubled = population.in_blocks(double, target, np.arange(count), like)
    np.testing.assert_array_equal(doubled, 2 * np.arange(count))
    (shape,) = shapes
    assert shape[0] <= population.block_size(target)


@pytest.mark.parametrize(("backend", "size"), [("nested", "num_live"), ("smc", "num_particles")])
def test_the_sizes_for_an_accelerator_work(backend, size, monkeypatch):
    for module in (population, nested, smc):
        monkeypatch.setattr(module, "on_accelerator", lambda: True)
    problem = Conjugate(num_weights=2, num_rows=5)
    result = problem.fit(backend)
    assert getattr(result.backend, size) >= 16_000
    assert_evidence(result, problem.log_evidence())
