"""The evidence of every width from one run."""

import numpy as np
import pytest
from matplotlib import pyplot
from scipy import special, stats

import bnnz
from bnnz._backends.evidence import widths
from tests.problems import assert_identical, failed

X, Y = np.array([[-1.0], [0.2], [0.9], [2.0]]), np.array([-1.5, 1.0, 2.5, 0.5])
NOISE = bnnz.Regression(noise_scale=0.7)
QUICK = {"backend": bnnz.SMC(num_particles=256), "standardize": False, "progress": False}


def exact_log_evidence(hidden, prior, count=400_000):
    """The mean likelihood over draws from the prior, and its error."""
    rng, units = np.random.default_rng(0), np.broadcast_to(X.T, (count, 1, len(X)))
    for layer, fan_out in enumerate((*hidden, 1)):
        fan_in = units.shape[1]
        if isinstance(prior, bnnz.NormalPrior):
            weight_sd, bias_sd = prior.weight_scale / fan_in**0.5, 1.0
        else:
            each = fan_in if prior.granularity == "input" else 1
            weight_sd = rng.gamma(3, fan_in if layer else 1, (count, 1, each)) ** -0.5
            bias_sd = rng.gamma(3, 1, (count, 1, 1)) ** -0.5
        outputs = weight_sd * rng.normal(size=(count, fan_out, fan_in)) @ units
        outputs = outputs + bias_sd * rng.normal(size=(count, fan_out, 1))
        units = np.tanh(outputs)
    terms = stats.norm.logpdf(Y, outputs[:, 0], 0.7).sum(axis=1)
    return special.logsumexp(terms) - np.log(count), np.linalg.norm(special.softmax(terms))


@pytest.mark.parametrize(
    ("hidden", "prior"),
    [
        ((5,), bnnz.HierarchicalPrior("input", shape=3)),
        ((3, 2), bnnz.NormalPrior(weight_scale=1.5, fan_in=True)),
    ],
)
def test_every_width_has_its_own_evidence(hidden, prior):
    network = bnnz.MLP(hidden, prior=prior, likelihood=NOISE)
    comparison = bnnz.compare_widths(network, X, Y, effort=0.5, test=(X, Y), **QUICK)
    assert sorted(comparison.table.index) == list(range(1, max(hidden) + 1))
    for width, row in comparison.table.iterrows():
        shape = tuple(min(width, size) for size in hidden)
        exact, error = exact_log_evidence(shape, prior)
        assert comparison.results[width].draws["bias_1"].shape[1] == shape[0]
        assert max(error, row["log_evidence_error"]) < 0.2
        allowed = 3 * np.hypot(error, row["log_evidence_error"])
        assert row["log_evidence"] == pytest.approx(exact, abs=allowed)
    np.testing.assert_allclose(
        comparison.ensemble().weights[comparison.table.index], comparison.table["weight"]
    )
    drawn = bnnz.plot.widths(comparison).lines[0].get_ydata()
    np.testing.assert_allclose(drawn, comparison.table.sort_index()["log_evidence"])
    pyplot.close()


def test_a_narrow_layer_is_searched_while_a_wider_one_loses_units():
    network = bnnz.MLP((5, 2), prior=bnnz.NormalPrior(), likelihood=NOISE)
    report = bnnz.compare_widths(network, X, Y, effort=0.2, **QUICK).results[4].diagnose()
    assert "A search described" in report.table.set_index("check").loc["modes", "finding"]


def test_an_interrupted_run_is_resumed_and_its_results_are_saved(tmp_path, monkeypatch):
    def run(**options):
        return bnnz.compare_widths(bnnz.MLP((2,), likelihood=NOISE), X, Y, **QUICK, **options)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(widths, "_outcome", interrupt)
        run(effort=0.1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="effort was"):
        run(effort=0.2, checkpoint=tmp_path / "run")
    run(effort=0.1, checkpoint=tmp_path / "run").results[1].save(tmp_path / "one.bnnz")
    assert_identical(bnnz.load(tmp_path / "one.bnnz"), run(effort=0.1).results[1])


def test_a_removal_in_too_few_stages_is_flagged():
    (x, y), _ = bnnz.datasets.boston(split=7)
    low_effort = bnnz.SMC(num_particles=32, target_ess=0.7, num_leapfrog=5)
    with pytest.warns(bnnz.SamplingWarning):
        comparison = bnnz.compare_widths(
            bnnz.MLP((2,)), x, y, backend=low_effort, effort=0.004, progress=False
        )
    assert {"replicates", "origin"} <= set(failed(comparison.results[1]))


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (bnnz.MLP(()), {}, "no hidden layer"),
        (bnnz.MLP((300,)), {}, "the limit is"),
        (bnnz.MLP((3,), ordered_biases=True), {}, "ordered_biases"),
        (bnnz.MLP((3,)), {"backend": "nested"}, "needs backend='smc'"),
        (bnnz.MLP((3,)), {"effort": 0}, "effort"),
    ],
)
def test_refusals(network, options, message):
    with pytest.raises(ValueError, match=message):
        bnnz.compare_widths(network, X, Y, **options)
