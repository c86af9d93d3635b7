"""Categories, text, dates and missing values, in pandas and in Polars."""

import datetime
import importlib.util
import io
import pickle
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import bnnz
from bnnz._running.preparation import prepare
from bnnz._tables.reading import read_columns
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
    with pytest.warns(UserWarning, match="such as 'pink'. The first is row 1"):
        prediction = result.predict(pd.DataFrame({"size": 0.0, "colour": ["green", "pink"]}))
    assert prediction.mean[0] == pytest.approx(3, abs=0.01)
    assert prediction.std[0] < 0.2 < 1 < prediction.std[1]


def test_bands_hold_the_other_columns_at_a_real_row(result):
    ax = bnnz.plot.bands(result, CODED, Y, along="size", ax=Figure().subplots())
    size, mean = ax.lines[0].get_data()
    assert min(np.abs(mean - 2 * size - shift).max() for shift in SHIFTS.values()) < 0.01
    with pytest.raises(ValueError, match="numbers or dates"):
        bnnz.plot.bands(result, CODED, along="colour")


def features(values):
    return read_columns(pd.DataFrame({"price": values}), True).numbers


def read_after(training, later):
    """The features of a later column, under the coding of a training one."""
    reader = read_columns(pd.DataFrame({"price": training}), True).reader
    return reader.numbers("x", pd.DataFrame({"price": later}), True)


def through_csv(values):
    text = pd.DataFrame({"price": values, "other": 0}).to_csv(index=False)
    return pd.read_csv(io.StringIO(text))["price"]


CAFE = "caf\u00e9"
SIMILAR = [
    ("cat", "Cat", "['cat', 'Cat']"),
    ("New York", "New  York", "['New York', 'New  York']"),
    (CAFE, unicodedata.normalize("NFD", CAFE), r"['caf\xe9', 'cafe\u0301']"),
]


@pytest.mark.parametrize(("one", "other", "shown"), [*SIMILAR, ("cat", "cat ", "['cat', 'cat ']")])
def test_labels_that_differ_only_in_spelling_are_named(one, other, shown):
    classifier = bnnz.MLP((), likelihood=bnnz.Classification())
    with pytest.warns(UserWarning, match="y holds .* only in case, spaces or Unicode") as caught:
        prepare(classifier, Y[:3], [one, other, "dog"], None)
    assert all(label in str(caught[0].message) for label in shown[1:-1].split(", "))
    with pytest.raises(ValueError, match=r"row 1, which training never saw.* only in case"):
        prepare(classifier, Y[:2], [one, "dog"], None)[1].y.encode([one, other.upper()])


@pytest.mark.parametrize(("one", "other", "shown"), SIMILAR)
@pytest.mark.parametrize("dtype", [object, "category"])
def test_levels_that_differ_only_in_spelling_are_named(one, other, shown, dtype):
    with pytest.warns(UserWarning, match="'price' of x holds") as caught:
        features(pd.Series([one, other] * 3, dtype=dtype))
    assert shown in str(caught[0].message)
    with pytest.warns(UserWarning, match="1 row is spelled otherwise"):
        found = read_after(pd.Series([one, "dog"] * 3, dtype=dtype), ["dog", other])
    assert found.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("training", "later"),
    [
        (["1", "2", "A", "B"], ["1", "2"]),
        (["1", "2", "3", "4+"], ["1", "3", None]),
        (["01", "02", "A", "B"], ["02", "01"]),
        (["00501", "10001", "90210"], ["00501", "90210"]),
        (["1.5", "A", "B", "C"], ["1.5"]),
        (["True", "False", "unknown"], ["False", "True"]),
        (["TRUE", "FALSE", "unknown"], ["FALSE", "TRUE", None]),
        (pd.Categorical(pd.cut([1, 9], 2)), pd.Categorical(pd.cut([9, 1], 2))),
    ],
)
def test_levels_match_whatever_type_a_later_file_gives_them(training, later):
    training = pd.concat([pd.Series(training)] * 5)
    expected = read_after(training, later)
    assert (expected[pd.notna(later)].sum(axis=1) == 1).all()
    np.testing.assert_array_equal(read_after(training, through_csv(later)), expected)


def test_class_labels_match_whatever_type_a_later_file_gives_them():
    classifier = bnnz.MLP((), likelihood=bnnz.Classification())
    encoding = prepare(classifier, Y[:3], ["1", "2", "A"], None)[1]
    assert encoding.y.encode(through_csv(["2", "1"])).tolist() == [1, 0]


def test_unseen_levels_give_one_warning_with_counts(result):
    x = CODED.assign(shape=pd.Categorical(["round", "flat"] * 75))
    ensemble = bnnz.Ensemble([fit(LINEAR, x, Y, backend=MAP)] * 2, weights="equal")
    new = x.assign(colour=[f"c{n}" for n in range(150)], shape=["round"] * 148 + ["a", "b"])
    with pytest.warns(UserWarning, match="'colour', 150 rows.*\n.*'shape', 2 rows") as caught:
        ensemble.predict(new)
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", [object, "category"])
def test_each_of_200_shops_has_its_own_dummy(dtype):
    shops = np.append(np.arange(200), RNG.integers(190, size=1800))  # the last ten occur once
    found = features(pd.Series([f"shop {number}" for number in shops], dtype=dtype))
    np.testing.assert_array_equal(found, np.eye(200)[shops])


def test_a_column_that_only_names_the_rows_warns():
    with pytest.warns(UserWarning, match="'price' of x has 150 values.* 150 rarest"):
        assert features([f"id{number}" for number in range(150)]).shape == (150, 1)
    with pytest.warns(UserWarning, match="'price' of x is read as 100 categories"):
        features([f"N{n // 3}A{n % 3 % 2}" for n in range(150)])


def test_too_many_levels_are_refused_before_any_dummy_is_made(compilations):
    x = pd.DataFrame({"size": 0.0, "id": pd.Categorical(np.arange(30_000))})
    with pytest.raises(ValueError, match="'id' of x has 30,000 levels, and the limit is 10,000"):
        fit(LINEAR, x, np.arange(30_000.0))
    assert not compilations


@pytest.mark.parametrize("as_given", [lambda x: x, lambda x: x.drop(columns="colour").to_numpy()])
def test_a_column_that_was_constant_has_no_effect(as_given):
    x = CODED.assign(site=0.1)
    fitted = fit(LINEAR, as_given(x), Y, backend=bnnz.HMC(num_chains=2))
    ensemble = bnnz.Ensemble([fitted] * 2, weights="equal")
    before = ensemble.predict(as_given(x))
    with pytest.warns(
        UserWarning, match=r"constant or empty in training: \[('site'|1)\]"
    ) as caught:
        after = ensemble.predict(as_given(x.assign(site=50.0)))
    assert len(caught) == 1
    np.testing.assert_allclose((after.mean, after.std), (before.mean, before.std), atol=1e-6)


@pytest.mark.parametrize("later", [3.0, "text", pd.Timestamp("2020")])
def test_a_column_that_was_empty_has_no_effect(later):
    x = TABLE.assign(notes=np.nan)
    fitted = fit(LINEAR, read_columns(x, True), Y, backend=MAP)
    with pytest.warns(UserWarning, match=r"constant or empty in training: \['notes'\]") as caught:
        after = fitted.predict(x.assign(notes=later)).mean
    assert len(caught) == 1
    np.testing.assert_array_equal(after, fitted.predict(x).mean)


@pytest.mark.parametrize("count", [1, 19, 60])
@pytest.mark.parametrize("name", ["size", "colour"])
def test_training_and_prediction_treat_a_missing_value_alike(name, count):
    x = TABLE.copy()
    x.loc[: count - 1, name] = None
    table = read_columns(x, True)
    np.testing.assert_array_equal(table.reader.numbers("x", x, True), table.numbers)


def test_polars_and_the_estimators_fit_alike(result):
    frame = pl.DataFrame(TABLE.to_dict("list")).with_columns(pl.col("colour").cast(pl.Categorical))
    again = fit(LINEAR, frame, pl.Series(Y.to_numpy()), backend=MAP)
    np.testing.assert_allclose(again.predict(frame).mean, result.predict(CODED).mean, atol=1e-4)
    model = BNNRegressor((), prior=bnnz.NormalPrior(), backend=MAP)
    with pytest.warns(UserWarning, match="noise's prior"):
        assert model.fit(frame, Y.to_numpy()).score(frame, Y.to_numpy()) > 0.99


def test_a_category_of_numbers_is_a_category():
    x, y = pd.Series([1, 2, 5] * 20, dtype="category"), [1.0, 7.0, 2.0] * 20
    np.testing.assert_allclose(
        fit(LINEAR, x, y, backend=MAP).predict([5, 2]).mean, [2, 7], atol=0.01
    )


AMOUNTS = RNG.integers(60, 180, 300)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "1,5", "2,25"], "numbers as text: row 1 holds '1,5'"),
        (["1,5", "2,5"] * 50, "numbers as text"),
        (["1.5", "?", "2"], r"row 1 holds '\?'"),
        ([*map(str, range(20)), "?"] * 20, r"row 20 holds '\?'"),
        ([1.5, 2.5, "n/a"], "row 2 holds 'n/a'"),
        (["$1,200", "$900", "$900"], "numbers as text"),
        (["5%", "7%", None], "numbers as text"),
        (["?", "?", "?", "?", "1,5", "2,5"], "numbers as text"),
        (["01/02/2020", "03/02/2020"], "day or the month first"),
        (["1/2/20", "3/2/20"] * 9, "as text: row 0 holds '1/2/20'"),
        ([f"{n}.5 kg" for n in range(12)], "amounts or dates as text: row 0 holds '0.5 kg'"),
        ([f"{n}km/h" for n in AMOUNTS], "amounts or dates as text"),
        ([f"USD {n}" for n in AMOUNTS], "amounts or dates as text"),
        ([f"{n} minutes" for n in AMOUNTS], "amounts or dates as text"),
        (["2020-02-27", "2020-02-30"], "Row 1 holds '2020-02-30'"),
        (["2020-02-27 10:00", "2020-02-28 10:00Z"], "with and without a time zone: row 0"),
        (["12:30", "13:30", "45:10"], "times of day.* Row 2 holds '45:10'"),
        ([1.0, np.inf], "infinite in row 1"),
    ],
)
def test_what_is_no_category_is_named(values, message):
    with pytest.raises(ValueError, match=f"'price'.*{message}"):
        AutoBNNRegressor().fit(pd.DataFrame({"price": values}), np.arange(len(values)) / 2)


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd"],
        ["18-24", "25-34", "65+"],
        ["(0, 10]", "(10, 20]"],
        ["$10,000-$20,000", "$20,000-$30,000"],
        ["Jan", "May", "March"],
        ["0", "1", "2", "3+"],
        ["2 door", "4 door"],
    ],
)
def test_labels_with_digits_or_names_of_months_are_categories(levels):
    np.testing.assert_array_equal(features(levels * 3), np.tile(np.eye(len(levels)), (3, 1)))


DAYS = pd.Series(pd.date_range("2020-01-01", periods=40, freq="11D"))
MONTHS = pd.Series(pd.date_range("2020-01-01", periods=40, freq="MS"))
HOURS = pd.Series(pd.date_range("2020-01-01", periods=40, freq="7h"))
INSTANTS = pd.Series(pd.date_range("2020-02-01", periods=400, freq="7h", tz="America/Denver"))
TIMES = pd.Series([datetime.time(9, 5), None, datetime.time(17, 30)])


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        *(
            (DAYS, DAYS.dt.strftime(form))
            for form in ("%Y-%m-%d", "%b %d, %Y", "%d %B %Y", "%d.%m.%Y", "%m/%d/%Y", "%Y/%m/%d")
        ),
        *((MONTHS, MONTHS.dt.strftime(form)) for form in ("%Y-%m", "%b-%Y", "%B %Y", "%m/%Y")),
        (HOURS, HOURS.dt.strftime("%Y-%m-%dT%H:%M:%SZ")),
        (HOURS, HOURS.dt.strftime("%Y-%m-%d %H:%M+01:00")),
        (DAYS, DAYS.dt.date),
        (DAYS, DAYS.dt.to_period("D")),
        (DAYS, DAYS.dt.tz_localize("Europe/Paris")),
        (DAYS, pl.Series(list(DAYS.dt.date))),
        (TIMES, pd.Series(["9:05", "", "17:30"])),
        (TIMES, pd.Series(["09:05:00", None, "5:30 PM"])),
        (TIMES, pl.Series(list(TIMES))),
        (pd.Series(["a", "b", "a", "b", None]), pd.Series([" a", "b ", "a", "b", ""])),
        (pd.Series(["1", "A"] * 2), pd.Series([1, "A", "1", "A"])),
        (pd.Series([1.0, np.nan, 3.0]), pd.Series([1, None, 3], dtype="Int64")),
        (pd.Series([1.5, np.nan, 3.0]), pd.Series(["1.5", " ", "3"])),
        (pd.Series([1.5, np.nan, 3.0]), pd.Series([Decimal("1.5"), None, Decimal(3)])),
        (pd.Series([1.5, np.nan, 3.0]), pl.Series([Decimal("1.5"), None, Decimal("3.0")])),
        (pd.Series([1.0, np.nan, 0.0]), pd.Series([True, None, False])),
        (pd.Series([1.0, np.nan, 0.0]), pd.Series([True, None, False], dtype="boolean")),
        (pd.Series([1.0, np.nan, 0.5]), pd.to_timedelta(pd.Series([24, None, 12]), "h")),
    ],
)
def test_a_column_reads_alike_however_it_was_typed(clean, typed):
    table = read_columns(typed, True)
    np.testing.assert_allclose(table.numbers, read_columns(clean, True).numbers)
    np.testing.assert_allclose(table.reader.numbers("x", typed, True), table.numbers)


def test_decimals_are_numbers_everywhere():
    exact = pd.Series([Decimal("1.5"), Decimal(2), Decimal(4)])
    found, expected = (prepare(LINEAR, own, own, None)[0] for own in (exact, exact.astype(float)))
    np.testing.assert_equal(np.array([found.x[:, 0], found.y]), np.array([expected.y] * 2))


@pytest.mark.skipif(not importlib.util.find_spec("pyarrow"), reason="PyArrow is not installed")
def test_columns_that_pyarrow_holds():
    import pyarrow as pa

    frame = pd.DataFrame(
        {
            "text": ["a", "b", None] * 2,
            "whole": [1, None, 3] * 2,
            "flag": [True, None, False] * 2,
            "decimal": [Decimal("1.5"), None, Decimal("3.0")] * 2,
            "instant": INSTANTS[:6],
            "date": DAYS[:6].dt.date,
            "time": list(TIMES) * 2,
            "duration": pd.to_timedelta([1, 2, None] * 2, "h"),
        }
    )
    held = pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype)
    for other in (held, frame.astype({"text": "string[pyarrow]"})):
        assert read_columns(other, True).reader == read_columns(frame, True).reader
        np.testing.assert_array_equal(*(read_columns(own, True).numbers for own in (other, frame)))


FORMS_OF_INSTANTS = [
    INSTANTS,
    INSTANTS.dt.tz_convert("UTC"),
    INSTANTS.dt.tz_convert(datetime.timezone(datetime.timedelta(hours=5.5))),
    through_csv(INSTANTS),  # whose offset changes with daylight saving
    INSTANTS.dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    pd.Series([t.tz_convert(("Asia/Tokyo", "UTC")[t.hour % 2]) for t in INSTANTS], dtype=object),
]


@pytest.mark.parametrize("training", FORMS_OF_INSTANTS)
def test_the_same_instants_read_alike_in_any_zone(training):
    for later in FORMS_OF_INSTANTS:
        np.testing.assert_allclose(read_after(training, later), features(training), atol=1e-9)


def test_the_training_zone_is_saved(tmp_path):
    x, y = pd.DataFrame({"when": INSTANTS}), np.sin(INSTANTS.dt.hour * np.pi / 12)
    fit(LINEAR, read_columns(x, True), y, backend=MAP).save(tmp_path / "fit")
    loaded, in_utc = bnnz.load(tmp_path / "fit"), x.assign(when=INSTANTS.dt.tz_convert("UTC"))
    np.testing.assert_allclose(loaded.predict(in_utc).mean, y, atol=0.01)
    ax = bnnz.plot.bands(loaded, x, y, ax=Figure().subplots())
    assert ax.lines[1].get_xdata()[0] == np.datetime64("2020-02-01")


def test_a_zone_on_one_side_only_is_named():
    local = INSTANTS.dt.tz_localize(None)
    with pytest.warns(UserWarning, match="'price'.* read as local time in America/Denver"):
        np.testing.assert_array_equal(read_after(INSTANTS, local), features(INSTANTS))
    with pytest.raises(ValueError, match="'price' of x has a time zone, but had none"):
        read_after(local, INSTANTS)


def test_later_dates_keep_the_training_order_of_day_and_month():
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        texts = DAYS.dt.strftime(form)
        np.testing.assert_array_equal(read_after(texts, texts[3:4]), features(DAYS)[3:4])


@given(st.lists(st.sampled_from(["a", "b", "c", "d", None]), min_size=1), st.randoms())
def test_a_rows_coding_ignores_the_other_rows(values, random):
    column = pd.Series([*"aabbccdd", *values], dtype=object)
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
    for name in ("size", "dose", "colour"):  # only the second had missing values in training
        assert np.median(model.predict(rows.assign(**{name: None}), return_std=True)[1] / sd) > 2
    with pytest.warns(UserWarning, match="not in the training data"):
        assert np.isfinite(model.predict_interval(rows.assign(colour="pink"))).all()
    model.result_.save(tmp_path / "fit")
    np.testing.assert_allclose(
        bnnz.load(tmp_path / "fit").predict(x).mean, model.predict(x), atol=1e-5
    )
    assert set(model.result_.importance().index) == set(x)
    for table in (x, x.astype({"when": str})):
        ax = bnnz.plot.bands(model.result_, table, y, along="when", ax=Figure().subplots())
        assert ax.lines[0].get_xdata().dtype.kind == "M"


@pytest.mark.end_to_end
def test_an_automatic_fit_learns_from_few_missing_values():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    y = x["a"] + 0.3 * rng.normal(size=200) + 10 * (x.index < 19)
    x.loc[:18, "b"] = np.nan
    new = pd.DataFrame({"a": [0.0], "b": [np.nan]})
    assert AutoBNNRegressor().fit(x, y).predict(new) == pytest.approx(10, abs=4 * 0.3 / 19**0.5)


@pytest.mark.end_to_end
def test_an_automatic_fit_gives_each_of_200_shops_its_effect():
    """With five rows a shop, the best estimates of the effects have an rms error of 0.13."""
    rng = np.random.default_rng(0)
    shops, effects = np.repeat(np.arange(200), 5), rng.normal(size=200)
    x = pd.DataFrame({"shop": [f"shop {number}" for number in shops]})
    model = AutoBNNRegressor().fit(x, effects[shops] + 0.3 * rng.normal(size=1000))
    assert np.std(model.predict(x[::5]) - effects) < 0.2
