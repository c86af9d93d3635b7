"""A default run spends more effort, within a limit, when its error is too large."""

import pytest

import bnnz
from bnnz._backends.evidence import effort
from tests.problems import Conjugate, assert_evidence, assert_identical

PROBLEM = Conjugate(num_weights=6)


@pytest.fixture(scope="module")
def first():
    return PROBLEM.fit("nested")


def aim_for(monkeypatch, error):
    monkeypatch.setattr(effort, "_DEFAULT_AIM", effort._DEFAULT_AIM._replace(error=error))


def test_a_run_adds_replicates_until_it_meets_its_aim(first, monkeypatch, tmp_path):
    assert first.backend.num_live == 1000
    aim_for(monkeypatch, 0.9 * first.log_evidence_error)
    result = PROBLEM.fit("nested", checkpoint=tmp_path / "run")
    assert result.backend.num_live == 250 * result.backend.num_replicates > 1000
    assert result.log_evidence_error <= 0.9 * first.log_evidence_error
    assert_evidence(result, PROBLEM.log_evidence())
    assert_identical(PROBLEM.fit("nested", checkpoint=tmp_path / "run"), result)


def test_a_run_gives_up_at_three_times_its_first_effort_and_passes(first, monkeypatch):
    aim_for(monkeypatch, 1e-3)
    backend = PROBLEM.fit("nested").backend
    assert backend.num_live * backend.num_moves == 3 * 1000 * first.backend.num_moves


@pytest.mark.parametrize(
    "settings", [{"num_live": 1000}, {"num_replicates": 4}, {"target_error": 10}], ids=str
)
def test_a_run_with_settings_keeps_its_size(monkeypatch, settings):
    aim_for(monkeypatch, 1e-3)
    assert PROBLEM.fit(bnnz.Nested(**settings)).backend.num_live == 1000
