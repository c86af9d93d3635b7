"""Categories, text, dates and gaps, in pandas and in Polars."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import bnnz
from bnnz._core.columns import Columns
from bnnz._running.preparation import prepare
from bnnz._running.reading import read_columns
from bnnz.sklearn import AutoBNNRegressor, BNNRegressor
from tests.problems import fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG, MAP = np.random.default_rng(0), bnnz.MAP(num_steps=3000)
LINEAR = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Regression(noise_scale=0.05))
SHIFTS = {"red": 0.0, "green": 3.0, "blue": -2.0}
TABLE = pd.DataFrame({"size": RNG.normal(size=150), "colour": RNG.choice(list(SHIFTS), 150)})
CODED = TABLE.astype({"colour": "category"})
Y = 2 * TABLE["size"] + TABLE["colour"].map(SHIFTS)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = tmp_path_factory.mktemp("columns") / "fit"
    fit(LINEAR, CODED, Y, backend=MAP).save(path)
    return bnnz.load(path)


def test_categories_are_coded_by_value(result):
    rows = pd.DataFrame({"colour": ["blue", "green"], "size": [0, 1]})
    for x in (rows, rows.astype({"colour": "category"}), pl.DataFrame(rows.to_dict("list"))):
        np.testing.assert_allclose(result.predict(x).mean, [-2, 5], atol=0.01)
    table = result.importance()
    assert table.loc["colour", "importance"] == pytest.approx(
        Y.sub(2 * TABLE["size"]).std(), rel=0.1
    )


def test_an_unseen_category_averages_over_the_others(result):
    with pytest.warns(UserWarning, match="'pink' in row 1, which training never saw"):
        prediction = result.predict(pd.DataFrame({"size": 0.0, "colour": ["green", "pink"]}))
    assert prediction.mean[0] == pytest.approx(3, abs=0.01)
    assert prediction.std[0] < 0.2 < 1 < prediction.std[1]


def test_bands_hold_the_other_columns_at_a_real_row(result):
    ax = bnnz.plot.bands(result, CODED, Y, along="size", ax=Figure().subplots())
    size, mean = ax.lines[0].get_data()
    assert min(np.abs(mean - 2 * size - shift).max() for shift in SHIFTS.values()) < 0.01
    with pytest.raises(ValueError, match="numbers or dates"):
        bnnz.plot.bands(result, CODED, along="colour")


def test_labels_that_differ_by_a_space_are_named():
    with pytest.warns(UserWarning, match=r"y holds \['cat', 'cat '\]"):
        prepare(bnnz.MLP((), likelihood=bnnz.Classification()), Y[:3], ["cat", "cat ", "dog"], None)


def test_a_column_that_only_names_the_rows_warns():
    names = pd.DataFrame({"bird": [f"N{n // 3}A{n % 3 % 2}" for n in range(150)]})
    with pytest.warns(UserWarning, match="'bird' of x has 100 values"):
        Columns.learn(names, True)


def test_polars_and_the_estimators_fit_alike(result):
    frame = pl.DataFrame(TABLE.to_dict("list")).with_columns(pl.col("colour").cast(pl.Categorical))
    again = fit(LINEAR, frame, pl.Series(Y.to_numpy()), backend=MAP)
    np.testing.assert_allclose(again.predict(frame).mean, result.predict(CODED).mean, atol=1e-4)
    model = BNNRegressor((), prior=bnnz.NormalPrior(), backend=MAP)
    with pytest.warns(UserWarning, match="noise's prior"):
        assert model.fit(frame, Y.to_numpy()).score(frame, Y.to_numpy()) > 0.99


def test_numbers_as_categories_stay_numbers_and_warn():
    with pytest.warns(UserWarning, match="read as numbers"):
        assert (
            fit(LINEAR, pd.Series([1, 2, 5], dtype="category"), [1, 2, 5], backend=MAP).dimension
            == 2
        )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "1,5", "2,25"], "numbers as text: row 1 holds '1,5'"),
        (["1.5", "?", "2"], r"row 1 holds '\?'"),
        ([1.5, 2.5, "n/a"], "row 2 holds 'n/a'"),
        (["$1,200", "$900", "$900"], "numbers as text"),
        (["5%", "7%", None], "numbers as text"),
        (["?", "?", "?", "?", "1,5", "2,5"], "numbers as text"),
        (["01/02/2020", "03/02/2020"], "dates as text"),
        ([f"{n}.5 kg" for n in range(12)], "with a unit: row 0 holds '0.5 kg'"),
        (["2020-02-27", "2020-02-30"], "Row 1 holds '2020-02-30'"),
        ([1.0, np.inf], "infinite in row 1"),
    ],
)
def test_what_is_no_category_is_named(values, message):
    with pytest.raises(ValueError, match=f"'price'.*{message}"):
        AutoBNNRegressor().fit(pd.DataFrame({"price": values}), np.arange(len(values)) / 2)


DAYS = pd.Series(pd.date_range("2020-01-01", periods=40, freq="11D"))


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (DAYS, DAYS.dt.strftime("%Y-%m-%d")),
        (DAYS, DAYS.dt.date),
        (DAYS, DAYS.dt.to_period("D")),
        (DAYS, DAYS.dt.tz_localize("Europe/Paris")),
        (DAYS, pl.Series(list(DAYS.dt.date))),
        (pd.Series(["a", "b", "a", "b", None]), pd.Series([" a", "b ", "a", "b", ""])),
        (pd.Series([1.0, np.nan, 3.0]), pd.Series([1, None, 3], dtype="Int64")),
        (pd.Series([1.0, np.nan, 0.0]), pd.Series([True, None, False])),
        (pd.Series([1.0, np.nan, 0.5]), pd.to_timedelta(pd.Series([24, None, 12]), "h")),
    ],
)
def test_a_column_reads_alike_however_it_was_typed(clean, typed):
    np.testing.assert_allclose(*(read_columns(own, True).numbers for own in (clean, typed)))


@given(st.lists(st.sampled_from(["a", "b", "c", "d", None]), min_size=1), st.randoms())
def test_a_rows_coding_ignores_the_other_rows(values, random):
    column = pd.Series(["a", "a", *values], dtype=object)
    reader, order = read_columns(column, True).reader, random.sample(range(len(column)), 2)
    whole, some = (reader.numbers("x", own, True) for own in (column, column.iloc[order]))
    np.testing.assert_array_equal(whole[order], some)


@pytest.mark.parametrize(
    "labels",
    [
        [datetime.date(2020, 1, 1), datetime.date(2021, 2, 3)],
        pd.period_range("2020Q1", periods=2, freq="Q"),
        pd.date_range("2020", periods=2, tz="Asia/Tokyo"),
        pd.date_range("2020", periods=2),
    ],
)
def test_dates_are_saved_as_names_and_as_labels(labels, tmp_path):
    x = pd.DataFrame([[1.0, 0.0], [0.0, 1.0]] * 2, columns=labels)
    y, net = pd.Series(list(labels) * 2), bnnz.MLP((), likelihood=bnnz.Classification())
    fit(net, x, y, backend=MAP).save(tmp_path / "fit")
    assert bnnz.load(tmp_path / "fit").score(x.iloc[:, ::-1], y)["accuracy"] == 1


@pytest.mark.end_to_end
def test_an_automatic_fit_takes_a_messy_table(tmp_path):
    rng = np.random.default_rng(1)
    when = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(1000, size=150), "D")
    x = TABLE.assign(when=when, dose=rng.normal(size=150))
    y = Y + 2 * x["dose"] + (when - when.min()).days / 500 + 0.2 * rng.normal(size=150)
    x.loc[:39, "dose"] = np.nan
    model = pickle.loads(pickle.dumps(AutoBNNRegressor().fit(x, y)))
    rows = x[40:]
    assert model.score(rows, y[40:]) > 0.97
    sd = model.predict(rows, return_std=True)[1]
    for name in ("size", "dose", "colour"):  # only the second had gaps in training
        assert np.median(model.predict(rows.assign(**{name: None}), return_std=True)[1] / sd) > 2
    with pytest.warns(UserWarning, match="never saw"):
        assert np.isfinite(model.predict_interval(rows.assign(colour="pink"))).all()
    model.result_.save(tmp_path / "fit")
    np.testing.assert_allclose(
        bnnz.load(tmp_path / "fit").predict(x).mean, model.predict(x), atol=1e-5
    )
    assert set(model.result_.importance().index) == set(x)
    for table in (x, x.astype({"when": str})):
        ax = bnnz.plot.bands(model.result_, table, y, along="when", ax=Figure().subplots())
        assert ax.lines[0].get_xdata().dtype.kind == "M"
