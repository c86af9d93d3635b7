"""A row of weight 2 counts as two rows."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bnnz
from bnnz._running.job import describe, make_job
from bnnz._target.padding import padded
from tests.problems import Conjugate, assert_evidence, fit

PROBLEM = Conjugate()
WEIGHTS = np.random.default_rng(0).integers(4, size=len(PROBLEM.y))
REPEATED = dataclasses.replace(PROBLEM)
REPEATED.x, REPEATED.y = (np.repeat(part, WEIGHTS, axis=0) for part in (PROBLEM.x, PROBLEM.y))


def test_the_evidence_is_that_of_repeated_rows_also_after_saving(tmp_path):
    result = PROBLEM.fit("smc", sample_weight=WEIGHTS)
    assert_evidence(result, REPEATED.log_evidence())
    result.save(tmp_path / "fit")
    loaded = bnnz.load(tmp_path / "fit", model=PROBLEM.model)
    pointwise = loaded.to_arviz(predictive=False).log_likelihood["y"].values[0]
    np.testing.assert_array_equal((pointwise == 0).all(axis=0), WEIGHTS == 0)


def test_minibatches_keep_their_rows_weights():
    result = PROBLEM.fit(bnnz.MAP(batch_size=10, num_steps=4000), sample_weight=WEIGHTS)
    mean, covariance = REPEATED.posterior()
    assert np.all(abs(result.draws["w"][0] - mean) < 0.3 * np.diag(covariance) ** 0.5)


@pytest.mark.parametrize(
    "likelihood",
    [
        bnnz.Regression(),
        bnnz.Regression(positive=True),
        bnnz.MixtureDensity(),
        bnnz.Classification(),
    ],
    ids=["normal", "log-normal", "mixture", "classes"],
)
def test_a_network_standardises_and_pads_as_for_repeated_rows(likelihood):
    def prepared(problem, weights):
        y = problem.y > 0 if isinstance(likelihood, bnnz.Classification) else np.exp(problem.y)
        job = make_job(bnnz.MLP((2,), likelihood=likelihood), problem.x, y, sample_weight=weights)
        position = np.random.default_rng(0).normal(size=job.target.dimension)
        gain = job.encoding.y.total_log_jacobian(len(y))
        return float(padded(job.target).log_density(position)) + gain

    assert prepared(PROBLEM, WEIGHTS) == pytest.approx(prepared(REPEATED, None), rel=1e-5)


def test_other_weights_make_another_job():
    first, second = (make_job(**PROBLEM.job("smc", sample_weight=WEIGHTS + k)) for k in (0, 1))
    assert describe(first) != describe(second)


def test_a_model_that_ties_its_rows_is_refused():
    def lagged(x, y=None):
        mean = numpyro.sample("w", dist.Normal()) * jnp.cumsum(x[:, 0])
        numpyro.sample("y", dist.Normal(mean), obs=y)

    with pytest.raises(ValueError, match="rows are independent"):
        fit(lagged, PROBLEM.x, PROBLEM.y, sample_weight=WEIGHTS)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "one number for each of the 3 rows"),
        ([1, -1, 1], "negative in row 1"),
        ([0, 0, 0], "zero in every row"),
        ([1, np.nan, 1], "sample_weight"),
        (pd.Series([1, 2, 3], [2, 1, 0]), "another order"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        fit(bnnz.MLP(()), pd.Series([1.0, 2, 3]), [1.0, 3, 2], sample_weight=weights)
