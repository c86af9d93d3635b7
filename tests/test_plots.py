"""The plots of predictions, relevance and progress draw the right numbers, on labelled axes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import bnnz
from tests.problems import Conjugate, fit

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(400, 3)), columns=["idle", "dose", "spare"])
Y = (10 + 3 * X["dose"] + RNG.normal(size=400)).rename("response")
LABELS = np.where(X["dose"] + RNG.logistic(size=400) / 2 > 0, "yes", "no")


@pytest.fixture(scope="module")
def regression():
    net = bnnz.MLP((), prior=bnnz.HierarchicalPrior("input", rate=0.01))
    return fit(net, X[:200], Y[:200], backend="smc")


@pytest.fixture(scope="module")
def classes():
    return fit(bnnz.MLP((), likelihood=bnnz.Classification()), X[:200], LABELS[:200], backend="smc")


def drawn(plot, *arguments, **options):
    """Every plot draws on the axes given, returns them, and labels them."""
    ax = Figure().subplots()
    assert plot(*arguments, **options, ax=ax) is ax
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    ax.figure.draw_without_rendering()
    return ax


def test_bands_of_a_regression(regression):
    ax = drawn(bnnz.plot.bands, regression, X, Y, along="dose", limits=(-5, 5), prob=0.8)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("dose", "response")
    grid, mean = ax.lines[0].get_data()
    typical = X.loc[((X - X.median()).abs() / X.std()).sum(axis=1).idxmin()]
    prediction = regression.predict(pd.DataFrame(dict(typical) | {"dose": grid}))
    np.testing.assert_allclose(mean, prediction.mean)
    outer, inner = (band.get_paths()[0].vertices[:, 1] for band in ax.collections)
    assert outer.max() == pytest.approx(prediction.interval(0.8)[1].max())
    # The posterior is nearly normal, and 1,000 draws give its 90% point to 0.054 of its sd.
    score = (inner.max() - mean[-1]) / prediction.epistemic_std[-1]
    assert score == pytest.approx(1.2816, abs=4 * 0.054)
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), np.c_[X["dose"], Y])


def test_an_ensembles_dark_band_spans_its_members_by_their_weights():
    nets = {s: bnnz.MLP((), prior=bnnz.NormalPrior(weight_scale=s)) for s in (0.01, 1)}
    members = {s: fit(n, X["dose"], Y, backend="map", standardize=s < 1) for s, n in nets.items()}
    ends = sorted(member.predict([5.0]).mean[0] for member in members.values())
    for weights, expected in (([0.5, 0.5], ends), ([0.01, 0.99], [ends[1]] * 2)):
        ensemble = bnnz.Ensemble(members, weights=weights)
        band = drawn(bnnz.plot.bands, ensemble, X["dose"], limits=(0, 5)).collections[1]
        right = [y for x, y in band.get_paths()[0].vertices if x == 5]
        np.testing.assert_allclose([min(right), max(right)], expected, rtol=1e-5)


def test_bands_of_classes_differ_without_colour(classes):
    no, yes = drawn(bnnz.plot.bands, classes, X, along=1).lines
    assert (no.get_label(), yes.get_label()) == ("no", "yes")
    assert no.get_linestyle() != yes.get_linestyle()
    np.testing.assert_allclose(no.get_ydata() + yes.get_ydata(), 1, atol=1e-5)
    assert (np.diff(yes.get_ydata()) > 0).all()


def test_calibration_agrees_with_the_scores(regression, classes):
    ax = drawn(bnnz.plot.calibration, regression, X[200:], Y[200:])
    shares = dict(ax.containers[0].lines[0].get_xydata())
    assert shares[0.9] == regression.score(X[200:], Y[200:])["coverage_90"]
    ax = drawn(bnnz.plot.calibration, regression, X[200:], Y[200:] + 5)
    assert ax.containers[0].lines[0].get_ydata().max() < 0.1

    ax = drawn(bnnz.plot.calibration, bnnz.Ensemble({"only": classes}), X[200:], LABELS[200:])
    probabilities = classes.predict(X[200:]).mean
    sure = probabilities.max(axis=1) >= 0.9
    right = (probabilities[:, 1] > 0.5) == (LABELS[200:] == "yes")
    expected = probabilities.max(axis=1)[sure].mean(), right[sure].mean()
    np.testing.assert_allclose(ax.containers[0].lines[0].get_xydata()[-1], expected)


def test_relevance_puts_the_input_that_matters_first(regression):
    ax = drawn(bnnz.plot.relevance, regression)
    assert ax.get_yticklabels()[0].get_text() == "dose"
    medians = np.median(regression.draws["weight_precision_1"] ** -0.5, axis=0)
    np.testing.assert_allclose(ax.lines[0].get_xdata(), np.sort(medians)[::-1], rtol=1e-5)


def test_progress_of_a_nested_run():
    result = Conjugate().fit(bnnz.Nested(num_live=200))
    depth, log_likelihood = drawn(bnnz.plot.progress, result).lines[-1].get_data()
    np.testing.assert_allclose(log_likelihood, result.weighted.log_likelihood)
    integral = np.trapezoid(np.exp(log_likelihood - depth), depth)
    assert np.log(integral) == pytest.approx(result.log_evidence, abs=0.01)


def test_prior_predictive_curves_on_new_axes():
    x = np.array([2.0, 0, 1])
    ax = bnnz.plot.prior_predictive(bnnz.prior_predictive(bnnz.MLP(()), x), x, num_draws=4)
    assert len(ax.lines) == 4
    np.testing.assert_allclose(np.diff([line.get_ydata() for line in ax.lines], 2), 0, atol=1e-5)
    pyplot.close(ax.figure)


def test_bad_input_leaves_no_figure(regression, classes):
    before = pyplot.get_fignums()
    for error, message, call in [
        (ValueError, "one of the inputs.*'dose'", lambda: bnnz.plot.bands(regression, X)),
        (ValueError, "rows", lambda: bnnz.plot.bands(regression, X, Y[:5], along="dose")),
        (ValueError, "rows", lambda: bnnz.plot.calibration(regression, X, Y[:5])),
        (ValueError, "input", lambda: bnnz.plot.relevance(classes)),
        (ValueError, "no nested run", lambda: bnnz.plot.progress(regression)),
        (TypeError, "what bnnz.fit returns", lambda: bnnz.plot.bands(regression.predict(X), X)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert pyplot.get_fignums() == before


@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize("name", ["$5-$10", "spend_$_2020_$", "_private"])
def test_users_names_are_drawn_as_text(name):
    rng = np.random.default_rng(0)
    x, y = pd.DataFrame({name: rng.normal(size=12)}), np.array([name, "other"] * 6)
    network = bnnz.MLP((), prior=bnnz.HierarchicalPrior("input"), likelihood=bnnz.Classification())
    result = fit(network, x, y, backend=bnnz.MAP(num_steps=10))
    row = {"log_evidence": 0.0, "mse": 1.0, "backend": name, "tempering": "full", "ok": True}
    table = pd.DataFrame([row | {"temperature": 1.0}], index=[name])
    for draw, count in (
        (lambda ax: bnnz.plot.bands(result, x, ax=ax), 2),
        (lambda ax: bnnz.plot.relevance(result, ax=ax), 1),
        (lambda ax: bnnz.plot.prior_predictive(result.predict(x), ax=ax), 1),
        (lambda ax: bnnz.plot.evidence(table, by="backend", ax=ax), 2),
        (lambda ax: bnnz.plot.sweep(table, ax=ax), 1),
    ):
        figure = Figure()
        draw(figure.subplots())
        figure.draw_without_rendering()
        texts = [
            text for text in figure.findobj(Text) if text.get_text() == name and text.get_visible()
        ]
        assert [text.get_parse_math() for text in texts] == [False] * count
    assert "mathjax_ignore" in result.diagnose()._repr_html_()


def test_the_names_of_close_rivals_do_not_cover_each_other():
    figures = {"log_evidence": [-36.0, -36.1, -36.2, -118], "mse": [0.39, 0.391, 0.4, 0.9]}
    table = pd.DataFrame(figures, index=["one layer", "two layers", "three", "far"])
    ax = bnnz.plot.evidence(table, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 4
