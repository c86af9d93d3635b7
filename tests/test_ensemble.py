"""Ensembles of conjugate regressions, whose weights and mixtures are known."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bnnz
from tests.problems import Conjugate, fit

PROBLEM = Conjugate()
X, Y = PROBLEM.test_x, PROBLEM.test_y


@pytest.fixture(scope="module")
def members():
    """The second works in whitened units, and the first in the user's."""
    network = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Regression(noise_scale=0.4))
    return {"own": PROBLEM.fit("smc"), "net": fit(network, PROBLEM.x, PROBLEM.y, backend="smc")}


def test_evidence_weights_and_a_prior(members):
    values = np.array([result.log_evidence for result in members.values()])
    errors = np.array([result.log_evidence_error for result in members.values()])
    ensemble = bnnz.Ensemble(members)
    assert ensemble.weights.to_dict() == pytest.approx(
        dict(zip(members, special.softmax(values), strict=True))
    )
    assert ensemble.log_evidence == pytest.approx(np.log(np.exp(values).mean()))
    assert f"{ensemble.log_evidence:.2f}" in repr(ensemble)

    offset = bnnz.Ensemble(members, prior={"net": np.exp(-values[1]), "own": np.exp(-values[0])})
    np.testing.assert_allclose(offset.weights, 0.5)
    assert offset.log_evidence_error == pytest.approx(np.hypot(*errors) / 2)
    alone = bnnz.Ensemble(members.values(), prior=[0, 1])
    assert alone.log_evidence == values[1]
    assert alone.score(X, Y) == pytest.approx(members["net"].score(X, Y))


@pytest.mark.parametrize("order", [["own", "net"], ["net", "own"]])
def test_predictions_are_the_mixture(members, order):
    weights, parts = np.array([0.25, 0.75]), [members[name].predict(X) for name in order]
    mixed = bnnz.Ensemble([members[name] for name in order], weights=[1, 3]).predict(X)
    mean = weights @ [part.mean for part in parts]
    np.testing.assert_allclose(mixed.mean, mean, atol=1e-5)
    for name in ("std", "epistemic_std"):
        square = weights @ [getattr(part, name) ** 2 + (part.mean - mean) ** 2 for part in parts]
        np.testing.assert_allclose(getattr(mixed, name), square**0.5, rtol=1e-4)
    density = weights @ np.exp([part.log_prob(Y) for part in parts])
    np.testing.assert_allclose(mixed.log_prob(Y), np.log(density), atol=1e-4)

    # Each member's prediction is normal, but for Monte Carlo error.
    upper = mixed.interval(0.8)[1]
    below = weights @ [stats.norm.cdf(upper, part.mean, part.std) for part in parts]
    np.testing.assert_allclose(below, 0.9, atol=0.005)
    shares = (mixed.sample(2000) <= upper).mean(axis=0)
    np.testing.assert_allclose(shares, 0.9, atol=4 * (0.09 / 2000) ** 0.5)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_classifiers_without_evidence():
    labels = np.where(PROBLEM.y > 0, "up", "down")
    network = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Classification())
    results = [
        fit(network, PROBLEM.x, labels, backend=bnnz.MAP(num_steps=3), seed=s) for s in (0, 1)
    ]
    with pytest.raises(ValueError, match="weights='equal'"):
        bnnz.Ensemble(results)
    ensemble = bnnz.Ensemble(results, weights="equal")
    assert ensemble.log_evidence is None
    mean = np.mean([result.predict(X).mean for result in results], axis=0)
    np.testing.assert_allclose(ensemble.predict(X).mean, mean)
    assert set(ensemble.predict(X).sample(20).ravel()) == {"up", "down"}
    expected = np.log(mean[np.arange(len(Y)), (Y > 0).astype(int)]).mean()
    score = ensemble.score(X, np.where(Y > 0, "up", "down"))
    assert score["log_density"] == pytest.approx(expected, rel=1e-5)


def test_other_data_or_temperatures_are_refused(members):
    others = {
        r"different data \(y\)": fit(PROBLEM.model, PROBLEM.x, PROBLEM.y + 1e-3, backend="smc"),
        r"different data \(x\)": fit(PROBLEM.model, -PROBLEM.x, PROBLEM.y, backend="smc"),
        "different names": fit(PROBLEM.model, pd.DataFrame(PROBLEM.x), PROBLEM.y, backend="smc"),
        "different temperatures": PROBLEM.fit("smc", temperature=0.5),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            bnnz.Ensemble([members["own"], other])


def test_evidence_of_a_flagged_run_warns(members):
    with pytest.warns(bnnz.SamplingWarning):
        hasty = PROBLEM.fit(dataclasses.replace(members["own"].backend, target_ess=1e-9))
    with pytest.warns(bnnz.SamplingWarning, match="hasty"):
        bnnz.Ensemble(members | {"hasty": hasty})


@pytest.mark.parametrize(
    "weights", [[1], [1, -1], [0, 0], [1, np.nan], {"own": 1}, pd.Series([1, 2]), "best"], ids=str
)
def test_bad_weights(members, weights):
    with pytest.raises(ValueError, match="weights"):
        bnnz.Ensemble(members, weights=weights)


def test_bad_members(members):
    with pytest.raises(ValueError, match="at least one"):
        bnnz.Ensemble([])
    for results in (members["own"], [bnnz.MLP(())]):
        with pytest.raises(TypeError, match="must be"):
            bnnz.Ensemble(results)
