"""A default nested run adds replicates when their scatter alone makes its error large."""

import pytest

import bnnz
from bnnz._backends.evidence.nested import settings as nested
from bnnz._diagnostics import evidence
from tests.problems import Conjugate, assert_evidence, assert_identical

PROBLEM = Conjugate(num_weights=6)


@pytest.fixture(scope="module")
def ideal():
    """The error of a default run whose replicates do not scatter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evidence, "scatter", lambda replicates: 0.0)
        return PROBLEM.fit("nested").log_evidence_error


@pytest.fixture
def pretend(monkeypatch, ideal):
    """Set the replicates' scatter and the useful error, in units of the ideal error."""

    def set_errors(scatter, useful):
        monkeypatch.setattr(evidence, "scatter", lambda replicates: scatter * ideal)
        monkeypatch.setattr(nested, "_USEFUL_ERROR", useful * ideal)

    return set_errors


def test_a_doubled_run_is_that_of_its_reported_settings(pretend, tmp_path):
    pretend(scatter=1.5, useful=1.2)
    result = PROBLEM.fit("nested", checkpoint=tmp_path / "run")
    assert (result.backend.num_live, result.backend.num_replicates) == (2000, 8)
    assert_evidence(result, PROBLEM.log_evidence())
    assert_identical(PROBLEM.fit(result.backend), result)
    assert_identical(PROBLEM.fit("nested", checkpoint=tmp_path / "run"), result)


@pytest.mark.parametrize(
    ("settings", "scatter", "useful"),
    [
        ({}, 1.1, 1.2),
        ({}, 1.5, 0.9),
        ({"num_live": 1000}, 1.5, 1.2),
        ({"num_replicates": 4}, 1.5, 1.2),
        ({"target_error": 10}, 1.5, 1.2),
    ],
)
def test_other_runs_keep_their_size(pretend, settings, scatter, useful):
    pretend(scatter, useful)
    assert PROBLEM.fit(bnnz.Nested(**settings)).backend.num_live == 1000


def test_replicates_that_disagree_are_flagged_and_not_added_to(pretend):
    pretend(scatter=20, useful=1.2)
    with pytest.warns(bnnz.SamplingWarning, match="4 independent replicates"):
        assert PROBLEM.fit("nested").backend.num_live == 1000
