import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import stats

import bnnz
from bnnz._networks.ordered import OrderedNormal
from bnnz._running.preparation import prepare
from tests.problems import paper_network, reference

TRAIN, TEST = bnnz.datasets.boston(split=7)


def trace(network, x, y=None):
    return handlers.trace(handlers.seed(network, 0)).get_trace(x, y)


@pytest.mark.parametrize(
    "row", list(reference("paper_dimensions").itertuples()), ids=lambda r: r.name
)
def test_dimension_of_the_papers_models(row):
    target, _ = prepare(paper_network(row.hidden, row.prior, row.activation), *TRAIN, None)
    # The paper prints 28 for "ih sv", but its own rule gives 14 + 13 + 1 + 1.
    assert target.dimension == (29 if row.name == "ih sv" else row.dimension)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("hidden", [(), (3,), (9, 2, 5)])
def test_forward_pass_matches_numpy(hidden, activation):
    x, y = TRAIN.x[:7], np.zeros((7, 2))
    sites = trace(bnnz.MLP(hidden, activation=activation), x, y)
    units = x
    for layer in range(1, len(hidden) + 2):
        if layer > 1:
            units = np.tanh(units) if activation == "tanh" else np.maximum(units, 0)
        units = units @ sites[f"weight_{layer}"]["value"].T + sites[f"bias_{layer}"]["value"]
    np.testing.assert_allclose(sites["y"]["fn"].mean, units, rtol=1e-3, atol=1e-4)
    assert sites["noise_precision"]["value"].shape == (2,)


def test_input_prior_has_one_precision_per_input_and_scales_later_layers():
    sites = trace(bnnz.MLP((4,), prior=bnnz.HierarchicalPrior("input", shape=3, rate=2)), TRAIN.x)
    means = {
        name: np.mean(site["fn"].mean) for name, site in sites.items() if "_precision_" in name
    }
    assert means == {
        "weight_precision_1": 1.5,
        "bias_precision_1": 1.5,
        "weight_precision_2": 6.0,
        "bias_precision_2": 1.5,
    }
    variances = np.broadcast_to(1 / sites["weight_precision_1"]["value"], (4, 13))
    np.testing.assert_allclose(sites["weight_1"]["fn"].variance, variances, rtol=1e-5)


def test_fan_in_scaling():
    prior = bnnz.NormalPrior(weight_scale=2, bias_scale=0.5, fan_in=True)
    sites = trace(bnnz.MLP((4,), prior=prior), TRAIN.x)
    for name, variance in {"weight_1": 4 / 13, "weight_2": 1.0, "bias_2": 0.25}.items():
        np.testing.assert_allclose(sites[name]["fn"].variance, variance, rtol=1e-6)


def test_runs_under_numpyros_own_mcmc():
    x = np.linspace(-2, 2, 40)
    network = bnnz.MLP((2,), likelihood=bnnz.Classification(), ordered_biases=True)
    mcmc = MCMC(
        NUTS(network, max_tree_depth=6), num_warmup=100, num_samples=100, progress_bar=False
    )
    mcmc.run(jax.random.key(0), x, (x > 0).astype(int))
    assert (np.diff(mcmc.get_samples()["bias_1"]) > 0).all()
    labels = Predictive(network, mcmc.get_samples())(jax.random.key(1), np.array([-2.0, 2.0]))["y"]
    assert labels[:, 0].mean() < 0.2 < 0.8 < labels[:, 1].mean()


def test_ordered_cube_map_gives_sorted_normals():
    rng = np.random.default_rng(0)
    mapped = np.asarray(OrderedNormal(2.0, 4).icdf(rng.uniform(size=(5000, 4))))
    expected = np.sort(rng.normal(0, 2, (5000, 4)))
    assert min(stats.ks_2samp(mapped, expected).pvalue) > 1e-3


@given(st.lists(st.floats(1e-6, 1 - 1e-6), min_size=3, max_size=3))
def test_ordered_cube_map_lands_where_the_density_is_six_times_the_unordered(cube):
    value = OrderedNormal(1.0, 3).icdf(np.array(cube))
    expected = stats.norm.logpdf(value).sum() + np.log(6)
    assert OrderedNormal(1.0, 3).log_prob(value) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: bnnz.MLP(4), TypeError, r"\(4,\)"),
        (lambda: bnnz.MLP((0,)), ValueError, "at least 1"),
        (lambda: bnnz.MLP((2.5,)), TypeError, "integer"),
        (lambda: bnnz.MLP((2,), activation="rleu"), ValueError, "'tanh', 'relu'"),
        (lambda: bnnz.MLP((2,), prior="layer"), TypeError, "HierarchicalPrior"),
        (lambda: bnnz.MLP((2,), likelihood=bnnz.Regression), TypeError, "Regression"),
        (lambda: bnnz.HierarchicalPrior("unit"), ValueError, "'single', 'layer', 'input'"),
        (lambda: bnnz.NormalPrior(weight_scale=0), ValueError, "weight_scale"),
        (lambda: bnnz.Regression(noise_scale=float("nan")), ValueError, "noise_scale"),
        (lambda: bnnz.Classification(1), ValueError, "num_classes"),
    ],
)
def test_bad_settings(build, error, message):
    with pytest.raises(error, match=message):
        build()
