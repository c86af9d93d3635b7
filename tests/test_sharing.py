"""Results that are saved thinned, or without their training data."""

import zipfile

import numpy as np
import pytest

import bnnz
from tests.problems import Conjugate, fit

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning", "ignore:The noise's prior")
PROBLEM = Conjugate()
X, Y = PROBLEM.x, PROBLEM.y
TINY = bnnz.MCLMC(num_chains=2, num_draws=20, thinning=10, num_optimizer_steps=50)


@pytest.fixture(scope="module")
def chains():
    return fit(bnnz.MLP((3,)), X, Y, backend=TINY)


def contents(path):
    with zipfile.ZipFile(path) as file:
        return b"".join(map(file.read, file.namelist()))


def test_the_file_holds_no_training_value_and_predicts_as_before(tmp_path):
    result, path = PROBLEM.fit("smc"), tmp_path / "fit.bnnz"
    values = [value.tobytes() for value in np.c_[X, Y].astype(np.float32).flat]
    result.save(path)
    assert all(value in contents(path) for value in values)
    result.save(path, training_data=False)
    assert not any(value in contents(path) for value in values)
    bnnz.load(path, model=PROBLEM.model).save(path)
    loaded = bnnz.load(path, model=PROBLEM.model)
    assert loaded.log_evidence == result.log_evidence
    assert loaded.score(PROBLEM.test_x, PROBLEM.test_y) == result.score(
        PROBLEM.test_x, PROBLEM.test_y
    )


def test_thinning_keeps_evenly_spaced_draws_of_each_chain(chains, tmp_path):
    ensemble = bnnz.Ensemble([chains, fit(bnnz.MLP(()), X, Y, backend=TINY)], weights="equal")
    ensemble.save(tmp_path / "fit.bnnz", num_draws=9, training_data=False)
    loaded = bnnz.load(tmp_path / "fit.bnnz")
    expected = chains.predict(X, draws=slice(4, None, 5)).mean
    np.testing.assert_allclose(loaded.results[0].predict(X).mean, expected, rtol=1e-6)
    assert loaded.function()(X).shape == (16, len(X))
    assert len(loaded.importance(X)) == 3


def test_a_thinned_nested_run_keeps_its_evidence(tmp_path):
    result = PROBLEM.fit(bnnz.Nested(num_live=50))
    result.save(tmp_path / "fit.bnnz", num_draws=100)
    loaded = bnnz.load(tmp_path / "fit.bnnz", model=PROBLEM.model)
    assert (loaded.log_evidence, len(loaded.draws["w"])) == (result.log_evidence, 100)
    with pytest.raises(ValueError, match="saved with num_draws"):
        loaded.retemper(2.0)


@pytest.mark.parametrize(
    "use",
    [
        bnnz.extend,
        bnnz.Result.importance,
        bnnz.Result.to_arviz,
        lambda result: result.partial_dependence(0),
        lambda result: bnnz.Ensemble([result], weights="stacking"),
    ],
)
def test_what_needs_the_data_says_so(chains, tmp_path, use):
    chains.save(tmp_path / "fit.bnnz", training_data=False)
    with pytest.raises(ValueError, match="training_data=False"):
        use(bnnz.load(tmp_path / "fit.bnnz"))
