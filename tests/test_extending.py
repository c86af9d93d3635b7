"""The toy backend and the toy likelihood of CONTRIBUTING.md work, each as one file."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

import bnnz
from bnnz._core import records
from tests.problems import Conjugate, assert_evidence, assert_identical, fit, independent_draws
from tests.test_checkpoints import in_pieces

PAGE = Path(__file__).parents[1] / "CONTRIBUTING.md"
PROBLEM = Conjugate(num_weights=2)
ROWS, COUNTS = np.zeros(6), np.array([3, 7, 4, 9, 5, 6])
pytestmark = pytest.mark.usefixtures("runs")


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    files = re.findall(r"^```python\n(# (\w+)\.py\n.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CLASSES", dict(records.CLASSES))
        for source, name in files:
            (folder / f"{name}.py").write_text(source)
        patch.syspath_prepend(folder)
        yield {name: importlib.import_module(name) for _, name in files}
    for _, name in files:
        del sys.modules[name]


@pytest.fixture(scope="module")
def network(toys):
    return bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=toys["poisson"].Poisson())


def test_the_backend_gives_the_posterior_by_its_name_and_is_saved(toys, tmp_path):
    result = PROBLEM.fit("metropolis", temperature=0.5)
    mean, covariance = PROBLEM.posterior(0.5, 0.5)
    sd, error = np.sqrt(np.diag(covariance)), 4 / independent_draws(result) ** 0.5
    assert error < 0.3
    np.testing.assert_allclose((result.draws["w"].mean(0) - mean) / sd, 0, atol=error)
    np.testing.assert_allclose(result.draws["w"].std(0), sd, rtol=error)
    result.save(tmp_path / "saved")
    assert_identical(bnnz.load(tmp_path / "saved", model=PROBLEM.model), result)
    assert (
        result.to_arviz(log_likelihood=False).posterior["w"].shape[0] == result.backend.num_chains
    )


def test_the_backends_traits_refuse_for_it(toys):
    with pytest.raises(ValueError, match="batch norm"):
        fit(bnnz.ResNet(8, width=1), np.zeros((2, 4, 4, 1)), [0, 1], backend="metropolis")
    with pytest.raises(ValueError, match="Metropolis gives no evidence"):
        bnnz.compare({0: PROBLEM.model}, PROBLEM.x, PROBLEM.y, backend="metropolis")


def test_the_likelihood_gives_the_evidence_and_is_saved(network, tmp_path):
    """x is constant, so the bias is the log rate."""

    def integrand(bias):
        return 1e6 * stats.poisson.pmf(COUNTS, np.exp(bias)).prod() * stats.norm.pdf(bias)

    result = fit(network, ROWS, COUNTS, backend="smc")
    assert_evidence(result, np.log(integrate.quad(integrand, 0, 4)[0] / 1e6))
    result.save(tmp_path / "saved")
    assert bnnz.load(tmp_path / "saved").score(ROWS, COUNTS) == result.score(ROWS, COUNTS)
    with pytest.raises(ValueError, match=r"y is 1\.5 in row 0"):
        fit(network, ROWS, COUNTS / 2)


def test_both_go_through_a_sweep(network, tmp_path):
    options = {"temperatures": [1, 0.5], "test": (ROWS, COUNTS), "directory": tmp_path}
    table = bnnz.sweep(network, ROWS, COUNTS, backends=["metropolis"], progress=False, **options)
    assert table["backend"].tolist() == ["metropolis"] * 2
    alone = fit(network, ROWS, COUNTS, backend="metropolis", temperature=0.5)
    assert table["log_density"][0] == alone.score(ROWS, COUNTS)["log_density"]


def test_both_go_through_a_checkpoint(network, tmp_path, monkeypatch):
    monkeypatch.setattr("bnnz._backends.audit.modes._MOST_DIMENSIONS", 0)  # whose steps would count

    def run(**options):
        return fit(network, ROWS, COUNTS, backend="metropolis", **options)

    resumed, num_steps = in_pieces(900, lambda: run(checkpoint=tmp_path / "run"))
    assert_identical(resumed, run())
    assert num_steps == resumed.backend.num_chains * resumed.backend.num_draws * 2 > 1800
