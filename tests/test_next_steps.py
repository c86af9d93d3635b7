"""What users do with a finished run: go on from it, draw its functions, and rank its inputs."""

import dataclasses

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bnnz
from tests.problems import Conjugate, assert_identical, failed, fit
from tests.quick import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")  # the runs are short

PROBLEM = Conjugate()
X = pd.DataFrame(PROBLEM.x, columns=["a", "$b$", "c"])


@pytest.fixture(scope="module")
def posterior():
    return fit(PROBLEM.model, X, PROBLEM.y, backend="hmc")


def by_chain(result, site="w"):
    return result.draws[site].reshape(result.backend.num_chains, -1, *result.draws[site].shape[1:])


@pytest.mark.parametrize("name", ["hmc", "mclmc", "sghmc"])
def test_a_longer_run_keeps_its_draws_also_after_loading(name, tmp_path):
    short = PROBLEM.fit(QUICK[name])
    longer = bnnz.extend(short, 3, progress=False)
    length = by_chain(short).shape[1]
    assert by_chain(longer).shape[1] == 3 * length
    np.testing.assert_equal(by_chain(longer)[:, :length], by_chain(short))
    assert len(np.unique(longer.draws["w"])) > 2 * len(np.unique(short.draws["w"]))
    assert longer.to_arviz().posterior["w"].shape[1] == 3 * length
    short.save(tmp_path / "saved")
    loaded = bnnz.load(tmp_path / "saved", model=PROBLEM.model)
    assert_identical(bnnz.extend(loaded, 3, progress=False), longer)


def test_lengthening_as_the_remedy_says_mends_the_verdict():
    short = PROBLEM.fit(bnnz.HMC(num_draws=15))
    factor = int(failed(short)["ess"].split("extend(result, ")[1].split(")")[0])
    longer = bnnz.extend(short, max(factor, 10), progress=False)
    assert longer.diagnose().ok
    mean, covariance = PROBLEM.posterior()
    error = np.sqrt(np.diag(covariance) / longer.diagnostics["effective_sample_size"])
    assert (abs(longer.draws["w"].mean(axis=0) - mean) < 4 * error).all()


def test_only_chains_can_be_lengthened():
    with pytest.raises(ValueError, match="MAP has no chains"):
        bnnz.extend(PROBLEM.fit(QUICK["map"]))
    with pytest.raises(ValueError, match="above 1"):
        bnnz.extend(PROBLEM.fit(QUICK["mclmc"]), 0.5)


def two_modes(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal(0, 3)) ** 2 + x, 0.1), obs=y)


@pytest.mark.parametrize("name", ["hmc", "mclmc", "sghmc"])
def test_each_chain_starts_in_the_mode_where_its_forerunner_ended(name):
    data = np.zeros(5), np.full(5, 9.0)
    first = fit(two_modes, *data, backend=dataclasses.replace(QUICK["mclmc"], num_chains=6))
    signs = np.sign(by_chain(first)[:, -1])
    assert set(signs) == {-1, 1}
    backend = dataclasses.replace(QUICK[name], num_chains=12)
    second = fit(two_modes, *data, backend=backend, start=first, seed=1)
    np.testing.assert_equal(np.sign(by_chain(second)[:, 0]), np.tile(signs, 2))


@pytest.mark.parametrize("name", ["hmc", "mclmc", "sghmc"])
def test_a_results_own_settings_seek_no_new_mode_from_its_draws(name):
    first = PROBLEM.fit(QUICK[name])
    again = dataclasses.asdict(PROBLEM.fit(first.backend, start=first).backend)
    assert not any(again.get(n) for n in ("anneal", "num_annealing", "num_optimizer_steps"))


def test_a_start_from_another_network_names_the_site():
    narrow = fit(bnnz.MLP(()), X, PROBLEM.y, backend=QUICK["map"])
    with pytest.raises(ValueError, match=r"start\['weight_1'\] must be .* shape \(2, 3\)"):
        fit(bnnz.MLP((2,)), X, PROBLEM.y, backend="mclmc", start=narrow)


def test_noise_free_draws_are_joint_over_the_rows(posterior):
    for source in (posterior, bnnz.Ensemble([posterior] * 2, weights="equal")):
        functions = source.predict(X).sample(4000, noise=False)
        weights = np.linalg.lstsq(PROBLEM.x, functions.T)[0]
        np.testing.assert_allclose(PROBLEM.x @ weights, functions.T, atol=1e-4)
        sd = np.sqrt(np.diag(PROBLEM.posterior()[1]))
        np.testing.assert_allclose(weights.std(axis=1), sd, rtol=0.1)


def test_the_importance_of_a_linear_input_is_its_slope_times_its_sd(posterior):
    table = posterior.importance()
    exact = pd.Series(abs(posterior.draws["w"]).mean(axis=0) * X.std().to_numpy(), X.columns)
    assert list(table.index) == list(exact.sort_values(ascending=False).index)
    np.testing.assert_allclose(table["importance"], exact[table.index], rtol=0.1)
    assert table.eval("lower < importance < upper").all()
    assert table["share"].sum() == pytest.approx(1)
    pd.testing.assert_frame_equal(posterior.importance(X[["c", "a", "$b$"]]), table)


def test_classes_have_functions_and_importances():
    labels = np.where(X["c"] > 0, "up", "down")
    result = fit(bnnz.MLP((), likelihood=bnnz.Classification()), X, labels, backend=QUICK["mclmc"])
    np.testing.assert_allclose(result.predict(X).sample(5, noise=False).sum(axis=2), 1, rtol=1e-5)
    table, spread = result.importance(), result.predict(X).sample(50, noise=False)[..., 0].std()
    assert table.index[0] == "c"
    assert table["importance"]["c"] == pytest.approx(spread, rel=0.15)


def test_an_ensemble_is_saved_with_its_members_and_weights(posterior, tmp_path):
    network = fit(bnnz.MLP(()), X, PROBLEM.y, backend=QUICK["mclmc"])
    ensemble = bnnz.Ensemble({"own": posterior, (1, "net"): network}, weights=[3, 1])
    ensemble.save(tmp_path / "saved")
    for model in (PROBLEM.model, {"own": PROBLEM.model}):
        loaded = bnnz.load(tmp_path / "saved", model=model)
        pd.testing.assert_series_equal(loaded.weights, ensemble.weights)
        assert loaded.score(X, PROBLEM.y) == ensemble.score(X, PROBLEM.y)
        assert repr(loaded.diagnose()) == repr(ensemble.diagnose())
    assert_identical(loaded.results["own"], posterior)
    with pytest.raises(TypeError, match="your own model"):
        bnnz.load(tmp_path / "saved")
