"""The Boston study: its fits in miniature, and its committed tables."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import boston_refits
import boston_study
from boston import fits, measurements, networks, tables
from tests.problems import reference


def test_names_and_members_are_the_papers():
    singles, mixed = (tables.read(f"paper_table{n}").set_index("name") for n in (1, 3))
    assert list(networks.NETWORKS) == list(singles.index)
    assert list(networks.ENSEMBLES) == list(mixed.index)
    members = [singles.loc[names, "log_evidence"] for names in networks.ENSEMBLES.values()]
    misses = abs(mixed["log_evidence"] - [logsumexp(own) - np.log(len(own)) for own in members])
    # The paper's two tables agree only this well.
    assert ((misses < 0.03).sum(), round(misses.max(), 1)) == (33, 0.3)


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_the_study_in_miniature(runs, tmp_path, monkeypatch):
    chosen = {name: networks.NETWORKS[name] for name in ("br", "lh sv", "(2)")}
    monkeypatch.setattr(fits, "NETWORKS", chosen | {"sh sv": networks.NETWORKS["sh sv"]})
    for module in (fits, measurements):
        monkeypatch.setattr(module, "SPLITS", (1, 7))
    monkeypatch.setattr(measurements, "ENSEMBLES", {"both": ["br", "lh sv"], "out": ["sh sv"]})
    monkeypatch.setattr(fits, "CAREFUL", fits.QUICK)
    done = fits.run_fits(["fixed", "layer"], directory=tmp_path, progress=False)
    assert list(done.refit) == [("refit", name, 7) for name in chosen]
    assert len(runs) == 6 + 3 + 2

    table = measurements.measure(done).set_index(["kind", "name", "split"]).sort_index()
    exact = reference("linear_exact").set_index("split")
    for (name, prior), split in zip([("br", "fixed"), ("lh sv", "layer")], (1, 7), strict=True):
        row = table.loc["network", name, split]
        allowed = 3 * row["log_evidence_error"]
        assert row["log_evidence"] == pytest.approx(
            exact.loc[split, f"log_evidence_{prior}"], abs=allowed
        )
    draws = done.best("lh sv", 7).weighted
    scales = [draws.weights @ draws.points[f"{p}_precision_1"] ** -0.5 for p in ("weight", "bias")]
    assert row["scale"] == pytest.approx(np.mean(scales))
    assert table.loc[("ensemble", "both", 7), "test_mse"] == pytest.approx(row["test_mse"])
    assert table.loc["adam", "test_mse"].between(0, 1).all()


def test_part_of_the_study_replaces_only_its_own_rows(tmp_path):
    before = tables.read("boston_runs")
    for name in ("lh sv (2)", "ih sv (8)"):
        fresh = before[before["name"] == name].assign(test_mse=9.0).dropna(axis=1, how="all")
        tables.update(fresh, "boston_runs", tmp_path)
    before.loc[before["name"].isin(["lh sv (2)", "ih sv (8)"]), "test_mse"] = 9.0
    pd.testing.assert_frame_equal(tables.read("boston_runs", tmp_path), before)


def test_the_committed_tables_follow_from_the_committed_runs(tmp_path):
    shutil.copy(tables.RESULTS / "boston_runs.csv", tmp_path)
    boston_study.report(tmp_path)
    for name in ["boston_claims", *(f"boston_table{number}" for number in range(1, 5))]:
        pd.testing.assert_frame_equal(tables.read(name, tmp_path), tables.read(name), atol=0.011)
    ours, theirs = tables.read("boston_table1"), tables.read("paper_table1")
    assert list(ours)[: theirs.shape[1]] == list(theirs)
    pd.testing.assert_frame_equal(ours.iloc[:, :4], theirs.iloc[:, :4])
    exact = logsumexp(reference("linear_exact").filter(like="log_evidence"), axis=0) - np.log(10)
    assert (abs(ours["log_evidence"][:3] - exact) < 3 * ours["log_evidence_error"][:3]).all()


def test_a_refit_replaces_its_row_and_updates_the_ensembles_that_hold_it():
    runs = tables.read("boston_runs", tables.RESULTS)
    is_row = (runs["kind"] == "network") & (runs["name"] == "lh sv (4)") & (runs["split"] == 1)
    (index,) = runs.index[is_row]
    runs.loc[index, ["failed_checks", "survey_log_evidence"]] = "modes", np.nan
    due = boston_refits.due(runs)
    assert index in due.index and not due["name"].str.contains("2, 2").any()

    new = {"log_evidence": 0.0, "log_evidence_error": 0.1, "failed_checks": ""}
    after = boston_refits.with_refit(runs, index, new | {"survey_log_evidence": -1.0})
    assert index not in boston_refits.due(after).index
    changed = after[(after["log_evidence"] - runs["log_evidence"]).abs() > 0].drop(index)
    holders = {name for name, members in networks.ENSEMBLES.items() if "lh sv (4)" in members}
    assert holders and set(changed["name"]) == holders and set(changed["split"]) == {1}
    for _, row in changed.iterrows():  # the new fit now carries all of their evidence
        assert row["log_evidence"] == pytest.approx(-np.log(len(networks.ENSEMBLES[row["name"]])))
        assert row["log_evidence_error"] == pytest.approx(0.1)
