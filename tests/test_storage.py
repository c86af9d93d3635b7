"""Saving and loading: whole results, old files, and files that are wrong."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bnnz
from bnnz._core import archive
from tests import stored
from tests.problems import Conjugate, assert_evidence, fit
from tests.test_masks import BY_COLUMN, KEPT, X, Y
from tests.test_rounding import binomial

DATA = Path(__file__).parent / "data"
PROBLEM = Conjugate()


@pytest.fixture(scope="module")
def result():
    return PROBLEM.fit(bnnz.Nested(num_live=101), temperature=bnnz.Temperature(likelihood=0.5))


@pytest.fixture
def path(result, tmp_path):
    result.save(tmp_path / "new folder" / "résultat")
    return tmp_path / "new folder" / "résultat"


def assert_same(a, b, x):
    assert (a.backend, a.seed, a.temperature) == (b.backend, b.seed, b.temperature)
    assert (a.log_evidence, a.log_evidence_error) == (b.log_evidence, b.log_evidence_error)
    pd.testing.assert_frame_equal(a.diagnose().table, b.diagnose().table)
    first, second = a.diagnostics, b.diagnostics
    if "thermometers" in first:
        pd.testing.assert_frame_equal(first.pop("thermometers"), second.pop("thermometers"))
    np.testing.assert_equal((first, a.draws, a.weighted), (second, b.draws, b.weighted))
    assert list(a.draws) == list(b.draws)
    np.testing.assert_array_equal(a.predict(x).mean, b.predict(x).mean)


def test_your_own_model(result, path):
    loaded = bnnz.load(path, model=PROBLEM.model)
    assert_same(result, loaded, PROBLEM.test_x)
    assert loaded.retemper(1).log_evidence == result.retemper(1).log_evidence
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(TypeError, match="model=my_model"):
        bnnz.load(path)
    for other, fault in [({"prior_sd": 3.0}, "prior"), ({"noise_sd": 0.6}, "likelihood")]:
        with pytest.raises(ValueError, match=f"its {fault} differs"):
            bnnz.load(path, model=Conjugate(**other).model)
    with pytest.raises(ValueError, match="its latent sites are"):
        bnnz.load(path, model=bnnz.MLP(()))


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
def test_a_network_with_labels_thermometers_and_a_warning(tmp_path):
    x = pd.DataFrame(PROBLEM.x, columns=["a", 7, pd.Timestamp("2020-01-01")])
    network = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Classification())
    backend = bnnz.SGHMC(num_cycles=np.int64(4), cycle_length=20)
    result = fit(network, x, pd.cut(PROBLEM.y, 2), backend=backend)
    assert not result.diagnose().ok
    result.save(str(tmp_path / "run"))
    loaded = bnnz.load(tmp_path / "run", model=network)
    assert_same(result, loaded, x.iloc[:, ::-1])
    assert loaded.predict(x).classes.tolist() == pd.cut(PROBLEM.y, 2).categories.tolist()
    with pytest.raises(ValueError, match="Leave out model"):
        bnnz.load(tmp_path / "run", model=bnnz.MLP((3,)))


@pytest.mark.parametrize("version", [1, 2])
def test_format_version(version, tmp_path):
    """The figures are those of the fits that wrote the files."""
    expected = json.loads((DATA / f"format_{version}.json").read_text())
    for name, figures in expected.items():
        model = PROBLEM.model if name == "own" else None
        loaded = bnnz.load(DATA / f"format_{version}_{name}.bnnz", model=model)
        x = pd.DataFrame(PROBLEM.test_x[:2], columns=["a", "b", "c"])
        assert loaded.log_evidence == pytest.approx(figures["log_evidence"], abs=1e-9)
        failures = loaded.diagnose().table.query("not ok").itertuples()
        lines = [f"Failed check {row.check}: {row.finding} {row.remedy}" for row in failures]
        assert lines == [line for line in figures["failures"].split("\n") if "Failed" in line]
        assert list(loaded.draws) == figures["sites"]
        np.testing.assert_allclose(loaded.predict(x).mean, figures["mean"], rtol=1e-4)
        with jax.enable_x64(True):
            bnnz.load(DATA / f"format_{version}_{name}.bnnz", model=model).save(tmp_path / name)
        assert_same(loaded, bnnz.load(tmp_path / name, model=model), x)


def test_format_1_with_large_counts_or_a_mask():
    """The first holds NumPyro's rounded densities, and the second no weights for its Jacobian."""
    counts = bnnz.load(DATA / "format_1_counts.bnnz", model=binomial)
    assert counts.predict([0.0]).mean == pytest.approx(30_000, rel=0.01)
    masked = bnnz.load(DATA / "format_1_masked.bnnz", model=BY_COLUMN)
    design, y = np.c_[np.ones(40), stats.zscore(X)][KEPT], stats.zscore(Y)[KEPT]
    exact = stats.multivariate_normal(cov=design @ design.T + 0.25 * np.eye(20)).logpdf(y)
    assert_evidence(masked, exact - 20 * np.log(Y.std()))


def test_a_failed_save_keeps_the_old_file(result, path, monkeypatch):
    before = path.read_bytes()

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        result.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(IsADirectoryError):
        result.save(path.parent)


def test_saving_again_keeps_links_and_permissions(result, path):
    path.write_text("old")
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    result.save(link)
    assert link.is_symlink()
    assert zipfile.is_zipfile(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(IsADirectoryError):
        result.save(f"{path.parent}/absent/")


def test_a_subclassed_part_counts_as_your_own_model(tmp_path):
    class Wider(bnnz.NormalPrior):
        def _scales(self, fan_ins, has_skip=False):
            return bnnz.NormalPrior(weight_scale=3.0)._scales(fan_ins)

    network = bnnz.MLP((), prior=Wider())
    fit(network, PROBLEM.x, PROBLEM.y, backend="map").save(tmp_path / "run")
    assert bnnz.load(tmp_path / "run", model=network).dimension == 5
    with pytest.raises(TypeError, match="your own model"):
        bnnz.load(tmp_path / "run")


def test_a_loaded_result_is_bracketed_at_another_precision(path):
    with jax.enable_x64(True):
        loaded = bnnz.load(path, model=PROBLEM.model)
        found = bnnz.bracket_evidence(loaded, PROBLEM.x, PROBLEM.y, progress=False)
    assert found.estimate == pytest.approx(PROBLEM.log_evidence(0.5), abs=3 * found.error)


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)
    return path


def test_damaged_and_foreign_files(path, tmp_path):
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    np.savez(tmp_path / "other.npz", a=[1])
    foreign = [pickle.dumps({}), b"a,b\n1,2\n", (tmp_path / "other.npz").read_bytes()]
    for content in [b"", whole[:100], whole[:-30], flipped, *foreign]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a bnnz result file, or is damaged"):
            bnnz.load(path, model=PROBLEM.model)
    with pytest.raises(FileNotFoundError):
        bnnz.load(tmp_path / "absent")


def test_any_field_of_the_wrong_type_is_reported_as_damage(path):
    whole = path.read_bytes()

    def places(tree, trail=()):
        for key, item in tree.get("dict", {}).items() if isinstance(tree, dict) else ():
            yield (*trail, key)
            if key != "diagnostics":  # which may hold anything
                yield from places(item, (*trail, key))

    with zipfile.ZipFile(path) as file:
        text = file.read("manifest.json")
    for trail in places(json.loads(text)["content"]):
        if trail[-1] in ("written_by", "columns"):  # never read, and a list of anything
            continue
        manifest = json.loads(text)
        holder = manifest["content"]
        for key in trail[:-1]:
            holder = holder["dict"][key]
        holder["dict"][trail[-1]] = [["wrong"]]
        path.write_bytes(whole)
        rewritten(path, lambda m, new=manifest: m.update({"manifest.json": json.dumps(new)}))
        with pytest.raises(ValueError, match="is damaged"):
            bnnz.load(path, model=PROBLEM.model)


def test_a_newer_format(path):
    def change(members):
        members["manifest.json"] = json.dumps({"format": "bnnz result", "version": 99})

    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        bnnz.load(rewritten(path, change))


def test_a_pickled_array_is_not_unpickled(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "array.npy", np.array([Marker()]))
    content = {"arrays/0.npy": (tmp_path / "array.npy").read_bytes()}
    with pytest.raises(ValueError, match="damaged"):
        bnnz.load(rewritten(path, lambda members: members.update(content)))
    assert not (tmp_path / "ran").exists()


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner).map(tuple) | st.dictionaries(st.sampled_from(["array", "é"]), inner)
    ),
    max_leaves=8,
)


@given(PLAIN)
def test_any_plain_value_survives(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value"
    archive.write(path, "test", 1, value)
    assert repr(archive.read(path, "test", 1)) == repr(value)


def test_format_2_with_shared_data_and_an_inferred_temperature():
    (path,) = (Path(__file__).parent / "data" / "directory_2_shared").glob("*.bnnz")
    mean = bnnz.load(path).predict([1.0, 7.0]).mean
    np.testing.assert_allclose(mean, [2.26317861, 13.34379689], rtol=1e-5)


def stored_rows(name):
    if name == "added_mode":
        return bnnz.datasets.boston(split=4)[1].x[:4]
    if name == "categories":
        return stored.plain_table()[0][:4].assign(constant=[1, 1, 1, 2.0])
    return stored.new_rows()


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the unseen categories
@pytest.mark.parametrize("name", ["messy_regression", "messy_classes", "categories", "added_mode"])
def test_format_2_predicts_as_it_did(name, tmp_path):
    """With calibrations, coded columns and an added mode, also after it has been saved again."""
    expected = json.loads((DATA / "format_2_predictions.json").read_text())[name]
    bnnz.load(DATA / f"format_2_{name}.bnnz").save(tmp_path / name)
    for path in (DATA / f"format_2_{name}.bnnz", tmp_path / name):
        loaded = bnnz.load(path)
        prediction = loaded.predict(stored_rows(name))
        assert loaded.log_evidence == expected["log_evidence"]
        np.testing.assert_allclose(prediction.mean, expected["mean"], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(prediction.std, expected["std"], rtol=1e-4)
        np.testing.assert_allclose(prediction.log_prob(expected["y"]), expected["log_prob"], 1e-3)
    np.testing.assert_allclose(prediction.interval(0.9), expected["interval"], atol=2e-3)
    if name == "added_mode":
        assert loaded.diagnostics["annealed_log_evidence"] == expected["annealed_log_evidence"]


@pytest.mark.parametrize("name", ["censored", "autoregression", "hidden_markov", "exposure_factor"])
def test_format_2_opens_with_its_own_model_and_no_other(name, tmp_path):
    path, model = DATA / f"format_2_{name}.bnnz", getattr(stored, name)
    bnnz.load(path, model=model).save(tmp_path / name)
    np.testing.assert_equal(*(bnnz.load(own, model=model).draws for own in (path, tmp_path / name)))
    if name != "hidden_markov":  # whose likelihood that release did not record
        with pytest.raises(ValueError, match="its likelihood differs"):
            bnnz.load(path, model=lambda x, y=None: model(x, None if y is None else 2 * y))


def test_a_format_2_directory_with_categories_is_not_fitted_again(tmp_path, runs):
    folder = shutil.copytree(DATA / "directory_2_categories", tmp_path / "runs")
    x, y = stored.plain_table()
    job = {"model": bnnz.MLP(()), "x": x.drop(columns="grade"), "y": y, "backend": "map"}
    assert bnnz.fit_many({"coded": job}, directory=folder, progress=False)["coded"].dimension == 8
    assert not runs


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the unseen categories
def test_format_3_predicts_as_it_did():
    """With a time zone, constant columns, and a series whose missing values were imputed."""
    expected = json.loads((DATA / "format_3_predictions.json").read_text())
    rows = stored.new_rows().assign(sold=lambda table: table["sold"].dt.tz_convert("UTC"))
    for name, model, x in [("messy", None, rows), ("series", stored.autoregression, np.arange(7))]:
        prediction = bnnz.load(DATA / f"format_3_{name}.bnnz", model=model).predict(x)
        found = [prediction.mean, prediction.std]
        np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=1e-5)
