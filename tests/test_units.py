"""A network's hidden units, and its weight-space symmetries."""

import itertools

import jax
import numpy as np
import pytest

import bnnz
from bnnz._kernels import population
from bnnz._running.preparation import prepare
from bnnz._target import units
from bnnz._target.target import Target, map_points, positions_of


def copies(values, layer, has_signs):
    """Every order of a hidden layer's units, with every choice of their signs."""
    width = values[f"bias_{layer}"].shape[1]
    for order in map(list, itertools.permutations(range(width))):
        for signs in map(np.array, itertools.product([1, -1][: 1 + has_signs], repeat=width)):
            moved = {
                f"weight_{layer}": values[f"weight_{layer}"][:, order] * signs[:, None],
                f"bias_{layer}": values[f"bias_{layer}"][:, order] * signs,
                f"weight_{layer + 1}": values[f"weight_{layer + 1}"][..., order] * signs,
            }
            if np.ndim(values.get(scales := f"weight_precision_{layer + 1}")) == 2:
                moved[scales] = values[scales][:, order]
            yield values | moved


@pytest.mark.parametrize(
    ("activation", "prior"),
    [("tanh", bnnz.HierarchicalPrior("input")), ("relu", bnnz.LaplacePrior())],
)
def test_equivalent_positions_share_a_density_and_align_to_just_one_of_them(activation, prior):
    x, y = bnnz.datasets.boston(split=4)[0]
    target, _ = prepare(bnnz.MLP((3, 2), activation=activation, prior=prior), x[:60], y[:60], None)
    centre, *position = np.random.default_rng(0).normal(0, 0.5, (7, target.dimension)).astype("f")
    values, layers = map_points(Target.values, target, np.array(position)), units.units_of(target)
    every = np.concatenate(
        [
            positions_of(target, both)
            for first in copies(values, 1, activation == "tanh")
            for both in copies(first, 2, activation == "tanh")
        ]
    )
    assert units.log_num_symmetries(layers) == pytest.approx(np.log(len(every) / 6))
    matched = units.aligned(layers, every, centre)
    assert ((matched == every).all(axis=1).reshape(-1, 6).sum(axis=0) == 1).all()
    assert np.allclose(matched.reshape(-1, 6, target.dimension), matched[:6], atol=1e-5)
    for density in jax.jit(population.evaluate)(target, every)[1:]:
        assert np.allclose(density.reshape(-1, 6), density[:6], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("network", [bnnz.MLP(()), bnnz.MLP((3,), ordered_biases=True)])
def test_some_networks_declare_no_symmetries(network):
    assert not units.units_of(prepare(network, *bnnz.datasets.boston(split=4)[0], None)[0])
