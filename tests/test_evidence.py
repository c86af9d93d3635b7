"""Evidence on Boston housing and on conjugate regression, against known values."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bnnz
from tests.problems import (
    Conjugate,
    assert_evidence,
    fit,
    independent_draws,
    paper_network,
    reference,
)

slow = pytest.mark.slow
LINEAR = reference("linear_exact").set_index("split")
NETWORKS = reference("network_evidence").query("dimension <= 61")
each_backend = pytest.mark.parametrize("backend", ["nested", "smc"])


@pytest.mark.parametrize(
    "split", [k if k == 7 else pytest.param(k, marks=slow) for k in LINEAR.index]
)
@pytest.mark.parametrize("prior", ["fixed", "single", "layer"])
@each_backend
def test_linear_models(backend, prior, split):
    train, _ = bnnz.datasets.boston(split=split)
    result = fit(paper_network("", prior), *train, backend=backend)
    assert_evidence(result, LINEAR.loc[split, f"log_evidence_{prior}"])
    assert result.dimension == {"fixed": 14, "single": 16, "layer": 17}[prior]


@pytest.mark.parametrize(
    "row",
    [
        row if row.dimension == 36 else pytest.param(row, marks=slow)
        for row in NETWORKS.itertuples()
    ],
    ids=lambda row: f"{row.hidden}-{row.activation}-{row.prior}",
)
@each_backend
def test_networks_at_default_settings(backend, row):
    train, _ = bnnz.datasets.boston(split=row.split)
    result = fit(paper_network(row.hidden, row.prior, row.activation), *train, backend=backend)
    assert_evidence(result, row.log_evidence, row.error)


@pytest.mark.parametrize("backend", [pytest.param("nested", marks=slow), "smc"])
def test_ordered_biases_leave_the_evidence_unchanged(backend):
    """Forgetting the 4! orderings would move it by 3.2."""
    row = NETWORKS.query("hidden == '4' and activation == 'tanh'").iloc[0]
    train, _ = bnnz.datasets.boston(split=row.split)
    result = fit(paper_network("4", "fixed", ordered_biases=True), *train, backend=backend)
    assert_evidence(result, row.log_evidence, row.error)
    assert (np.diff(result.draws["bias_1"]) >= 0).all()


@slow
@each_backend
def test_conjugate_regression_with_156_parameters(backend):
    problem = Conjugate(num_weights=156, num_rows=253, prior_sd=1.0)
    result = problem.fit(backend)
    assert_evidence(result, problem.log_evidence())
    mean, sd = problem.predictive()
    prediction = result.predict(problem.test_x)
    error = 4 / 500**0.5  # four errors, for 500 independent draws
    np.testing.assert_allclose((prediction.mean - mean) / sd, 0, atol=error)
    np.testing.assert_allclose(prediction.epistemic_std / sd, 1, atol=error / 2**0.5)


def test_slice_moves():
    problem = Conjugate(num_weights=6)
    assert_evidence(problem.fit(bnnz.Nested(moves="slice")), problem.log_evidence())


def test_fewer_live_points_than_dimensions():
    problem = Conjugate(num_weights=30, prior_sd=0.3)
    result = problem.fit(bnnz.Nested(num_live=24, num_moves=20))
    assert_evidence(result, problem.log_evidence(), most=1.5)


def test_nested_with_a_diagonal_metric_and_moves_for_its_scale():
    """210 weights under a learned precision, which quadrature integrates out."""
    problem = Conjugate(num_weights=210, num_rows=10)

    def model(x, y=None):
        scale = numpyro.sample("precision", dist.Exponential()) ** -0.5
        w = numpyro.sample("w", dist.Normal(0, scale).expand([210]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)

    logs = np.linspace(-8, 4, 601)
    values, axes = np.linalg.eigh(problem.x @ problem.x.T)
    sds = np.sqrt(np.exp(-logs)[:, None] * values + 0.25)
    terms = stats.norm.logpdf(problem.y @ axes, 0, sds).sum(axis=1) + logs - np.exp(logs)
    result = fit(model, problem.x, problem.y, backend=bnnz.Nested(num_live=400, num_replicates=4))
    assert_evidence(result, special.logsumexp(terms) + np.log(0.02))
    weights = special.softmax(terms)
    error = np.sqrt(np.cov(logs, aweights=weights, ddof=0) / independent_draws(result))
    assert np.log(result.draws["precision"]).mean() == pytest.approx(weights @ logs, abs=4 * error)
