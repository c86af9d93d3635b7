"""Input is checked before anything compiles, and equivalent input is treated alike."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import bnnz
from bnnz._running.preparation import prepare
from bnnz._tables.encoding import Numbers
from tests.problems import fit

X = pd.DataFrame({"a": [1.0, 2, 4, 3], "b": [0.5, 0.1, 0.2, 0.9]})
Y = np.array([1.0, 2.5, 3, 5])
NETWORK = bnnz.MLP((2,))
CLASSIFIER = bnnz.MLP((), likelihood=bnnz.Classification())


def line(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * x), obs=y)


def counts(x, y=None):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential())), obs=y)


def assert_same(one, other):
    assert one.program == other.program
    np.testing.assert_array_equal(one.x, other.x)
    np.testing.assert_array_equal(one.y, other.y)


@pytest.mark.parametrize("model", [NETWORK, line])
@pytest.mark.parametrize("form", [list, pd.Series, pd.DataFrame, lambda y: y[:, None]])
def test_forms_of_y(model, form):
    assert_same(prepare(model, X["a"], form(Y), None)[0], prepare(model, X["a"], Y, None)[0])


def test_forms_of_one_feature():
    assert_same(prepare(NETWORK, X["a"], Y, None)[0], prepare(NETWORK, X[["a"]], Y, None)[0])


def test_integers_become_floats_unless_they_are_indices():
    def lookup(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal().expand([4]))[x]), obs=y)

    assert prepare(line, np.arange(4), np.arange(4), None)[0].x.dtype == np.float32
    assert prepare(lookup, np.arange(4), Y, None)[0].x.dtype == np.int32
    assert prepare(NETWORK, Y > 2, Y > 2, False)[0].y.dtype == np.float32


def test_a_categorical_keeps_its_order_and_can_declare_classes():
    y = pd.Series(pd.Categorical(["low", "high", "low", "high"], ["low", "mid", "high"]))
    target, encoding = prepare(CLASSIFIER, X, y, None)
    assert (encoding.y.classes.tolist(), target.y.tolist()) == (["low", "high"], [0, 1, 0, 1])
    target, _ = prepare(bnnz.MLP((), likelihood=bnnz.Classification(3)), X, y, None)
    assert target.y.tolist() == [0, 2, 0, 2]


def test_a_named_series_is_matched_by_name():
    target, encoding = prepare(NETWORK, X["b"], Y, None)
    np.testing.assert_array_equal(encoding.x.encode(X), target.x)
    with pytest.raises(ValueError, match="lacks the training columns"):
        encoding.x.encode(X[["a"]])


def test_a_model_written_for_columns_gets_them():
    assert prepare(line, X[["a"]], Y[:, None], None)[0].y.shape == (4, 1)


@pytest.mark.parametrize(
    ("model", "standardize", "whitened"),
    [(NETWORK, None, True), (NETWORK, False, False), (line, None, False), (line, True, True)],
)
def test_standardize(model, standardize, whitened):
    target, _ = prepare(model, X["a"], Y, standardize)
    for seen, raw in ((target.x, X["a"].to_numpy()), (target.y, Y)):
        expected = (raw - raw.mean()) / raw.std() if whitened else raw
        np.testing.assert_allclose(seen.ravel(), expected, rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_data_that_float32_cannot_hold_warn_unless_they_are_whitened():
    seconds = 1_800_000_000 + 60 * np.arange(4)
    for x, y, name in ((seconds, Y, "x"), (Y, 1e7 + Y / 3, "y")):
        with pytest.warns(
            UserWarning, match=f"column 0 of {name} is rounded.*standardize=True"
        ) as w:
            prepare(line, x, y, None)
        assert w[0].filename == __file__
        prepare(line, x, y, True)
    prepare(line, np.full(4, 0.1), 1e6 * Y, None)


@given(arrays(float, (6, 2), elements=st.floats(-1e9, 1e9)))
def test_whitening_is_undone(table):
    encoding = Numbers("y", None, (2,)).standardising(table)
    error = abs(encoding.decode(encoding.encode(table)) - table)
    assert (error <= 1e-6 * np.ptp(table, axis=0) + 1e-14 * abs(table).max() + 1e-30).all()


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (NETWORK, X.assign(b=[1, 2, np.nan, 4]), Y, "Column 'b' of x has a missing.* row 2"),
        (NETWORK, X.assign(b=pd.array([1, None, 3, 4], "Int64")), Y, "'b'.*missing.* row 1"),
        (NETWORK, X.assign(b=[1, 2, 3, -np.inf]), Y, "'b' of x is infinite in row 3"),
        (NETWORK, X.assign(b=list("pqrs")), Y, "'b' of x is not numeric: row 0.*get_dummies"),
        (NETWORK, X.assign(b=[1, "1,5", 2, 3]), Y, "'b'.*row 1 holds '1,5'.*decimal"),
        (NETWORK, X.assign(b=pd.date_range("2020", periods=4)), Y, "'b' of x is not numeric"),
        (NETWORK, X.set_axis(["a", "a"], axis=1), Y, "two columns named 'a'"),
        (NETWORK, [[1, 2], [3, "x"], [5, 6], [7, 8]], Y, "Column 1 of x.*row 1"),
        (NETWORK, [[1, 2], [3]], Y[:2], "differ in length"),
        (NETWORK, np.ma.masked_equal([1.0, 2, -9, 4], -9), Y, "missing.* row 2"),
        (NETWORK, np.ones((4, 2, 2)), Y, "one row of features"),
        (NETWORK, X, [1, 2, None, 4], "y has a missing.* row 2"),
        (NETWORK, X, Y + 1j, "not numeric"),
        (NETWORK, X, Y[:3], "x has 4 rows and y has 3"),
        (NETWORK, X, pd.Series(Y)[::-1], "same index in different orders"),
        (counts, X["a"], [1, 2, -3, 4], "y is -3 in row 2, where site 'y'"),
        (counts, X["a"], Y, "y is 2.5 in row 1"),
        (NETWORK, X[:0], Y[:0], "no rows"),
        (NETWORK, X, list("pqpq"), r"Classification\(\)"),
        (line, [1e60, 1, 1, 1], Y, "too large for float32"),
        (CLASSIFIER, X, Y, "not class labels"),
        (CLASSIFIER, X, list("pppp"), "the one class 'p'"),
        (CLASSIFIER, X, ["p", 1, "p", 1], "mixes text and numbers"),
        (CLASSIFIER, X, ["p", None, "q", "q"], "missing.* row 1"),
        (CLASSIFIER, X, np.eye(4), "argmax"),
        (bnnz.MLP((), likelihood=bnnz.Classification(2)), X, list("pqrr"), "has 2 classes"),
    ],
)
def test_bad_data(model, x, y, message, compilations):
    with pytest.raises(ValueError, match=message):
        fit(model, x, y)
    assert not compilations


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "nestd"}, ValueError, "'nested', 'polychord', 'smc'"),
        ({"backend": bnnz.Nested}, TypeError, r"Nested\(\)"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": 2**40}, ValueError, "seed"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"standardize": "yes"}, TypeError, "standardize"),
    ],
)
def test_bad_options(options, error, message, compilations):
    with pytest.raises(error, match=message):
        fit(NETWORK, X, Y, **options)
    assert not compilations


@pytest.mark.parametrize(
    ("backend", "width", "figures"),
    [
        ("nested", 50, "2,708 dimensions.* stop at 2,000"),
        ("polychord", 50, "2,708 dimensions.* stop at 2,000"),
        ("smc", 100, "10,408 dimensions.* stop at 10,000"),
    ],
)
def test_a_network_too_large_for_the_evidence(backend, width, figures, compilations):
    with pytest.raises(ValueError, match=rf"{figures}.*'hmc' or 'sghmc'"):
        fit(bnnz.MLP((width, width)), X["a"], Y, backend=backend)
    assert not compilations


@pytest.mark.parametrize(
    ("backend", "setting", "value"),
    [
        (bnnz.Nested, "num_live", 3),
        (bnnz.Nested, "moves", "hmc"),
        (bnnz.Nested, "num_replicates", 1),
        (bnnz.SMC, "target_ess", 1.0),
        (bnnz.SMC, "num_particles", 2),
        (bnnz.PolyChord, "num_repeats", 0),
    ],
)
def test_bad_backend_settings(backend, setting, value):
    with pytest.raises(ValueError, match=setting):
        backend(**{setting: value})
