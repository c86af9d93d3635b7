"""The correction of an automatic ensemble's doubt: that it is coherent, and that it is found."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import integrate, special, stats

import bnnz
from bnnz._results.calibrated import Sharpness, Spread
from bnnz._results.ensemble import calibrated
from bnnz._results.left_out import LeftOut
from bnnz._studies import calibration

DATA = Path(__file__).parent / "data"
DF = 5


def ensembles(name, correction):
    """A stored result's inputs, and ensembles of it without the correction and with it."""
    result = bnnz.load(DATA / f"format_2_{name}.bnnz")
    x = result._parts.encoding.x.decode(np.asarray(result._target.x))[:6]
    plain, other = (bnnz.Ensemble([result] * 2, weights=[1, 2]) for _ in range(2))
    return x, plain, calibrated(other, correction)


def test_a_stretched_prediction_is_one_distribution():
    x, plain, stretched = ensembles("regression", Spread(np.array(0.5), np.array(1e9)))
    before, after = plain.predict(x), stretched.predict(x)
    np.testing.assert_allclose(after.mean, before.mean)
    np.testing.assert_allclose(after.std, before.std / 2)
    low, high = after.interval(0.8)
    grid = np.linspace(low, high, 41)
    masses = integrate.simpson(np.exp([after.log_prob(y) for y in grid]), x=grid, axis=0)
    np.testing.assert_allclose(masses, 0.8, atol=1e-3)
    draws = after.sample(20_000)
    np.testing.assert_allclose(((low < draws) & (draws < high)).mean(axis=0), 0.8, atol=0.012)
    functions = after.sample(20_000, noise=False)
    np.testing.assert_allclose(functions.std(axis=0), after.epistemic_std, rtol=0.05)


def test_doubt_beyond_that_of_the_training_rows_is_not_narrowed():
    x, plain, stretched = ensembles("regression", Spread(np.array(0.5), np.array(1e-6)))
    np.testing.assert_allclose(stretched.predict(x).std, plain.predict(x).std, rtol=1e-3)


@pytest.mark.parametrize("power", [0.6, 1.0, 2.0])
def test_a_sharpened_prediction_is_one_distribution(power):
    x, plain, sharpened = ensembles("classes", Sharpness(power))
    before, after = plain.predict(x), sharpened.predict(x)
    expected = after.mean
    assert np.sign(np.round(expected - before.mean, 5)[0, before.mean[0].argmax()]) == np.sign(
        power - 1
    )
    labels, functions = after.sample(20_000), after.sample(20_000, noise=False)
    for column, label in enumerate(after.classes):
        log_probs = after.log_prob(np.full(len(x), label))
        np.testing.assert_allclose(np.exp(log_probs), expected[:, column], rtol=1e-4)
        np.testing.assert_allclose((labels == label).mean(axis=0), expected[:, column], atol=0.015)
    assert functions.min() >= 0
    np.testing.assert_allclose(functions.sum(axis=2), 1, rtol=1e-5)
    np.testing.assert_allclose(functions.mean(axis=0), expected, atol=0.01)
    np.testing.assert_allclose(functions.std(axis=0), after.epistemic_std, atol=0.01)
    low, high = after.interval(0.8)
    assert ((low - 1e-3 <= functions) & (functions <= high + 1e-3)).mean(axis=0).min() > 0.78


@pytest.mark.parametrize(
    ("name", "correction"),
    [("regression", Spread(np.array(0.5), np.array(2.0))), ("classes", Sharpness(2.0))],
)
def test_a_correction_is_saved_and_shown(name, correction, tmp_path):
    x, _, ensemble = ensembles(name, correction)
    ensemble.save(tmp_path / "saved")
    loaded = bnnz.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.predict(x).std, ensemble.predict(x).std)
    assert str(correction) in repr(loaded)


@pytest.mark.parametrize("truth", [0.7, 1.0, 2.0])
def test_the_power_that_made_the_labels_is_found(truth):
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.standard_normal((5000, 3))
    y = np.argmax(truth * logits + rng.gumbel(size=logits.shape), axis=1)
    means = np.repeat(special.softmax(logits, axis=1)[None], 4, axis=0)
    member = LeftOut(y, np.log(means[:, np.arange(len(y)), y]), means, means * (1 - means), 4, 1.0)
    assert calibration.sharpness([member], np.ones(1)).power == pytest.approx(truth, rel=0.08)


def test_draws_that_are_sure_of_different_classes_go_on_disagreeing():
    shares, draws = np.array([0.8, 0.2]), np.eye(2)[:, None]
    blend = SimpleNamespace(shape=(1,), discrete=True, num_points=2)
    blend.moments = lambda: (shares[None],)
    blend.weighted_moments = lambda: [(shares, (draws, 0 * draws))]
    np.testing.assert_allclose(Sharpness(3.0)(blend).moments()[0], [shares])


def test_a_rare_class_among_many_rows_keeps_its_rate():
    """The 5,000 rows that are looked at hold one case, where 5 are due."""
    y, means = np.arange(5000) == 0, np.tile([0.999, 0.001], (4, 5000, 1))
    member = LeftOut(y, np.log(np.where(y, *means.T[::-1].swapaxes(1, 2))), means, means, 4, 0.005)
    assert 0.001 ** calibration.sharpness([member], np.ones(1)).power == pytest.approx(
        0.001, rel=0.05
    )


def chains(y, means, parameters_per_row):
    """The stretch of four chains with these means, and Student-t noise of scale 1."""
    fits, variances = stats.t(DF, means).logpdf(y), np.full(means.shape, DF / (DF - 2))
    member = LeftOut(y, fits, means, variances, 4, parameters_per_row)
    return calibration.spread([member], np.ones(1), DF).factor


@pytest.mark.parametrize("truth", [1.0, 1.5])
def test_the_scale_that_made_the_residuals_is_found(truth):
    y = truth * np.random.default_rng(0).standard_t(DF, 4000)
    assert chains(y, np.zeros((400, len(y))), 0.0) == pytest.approx(truth, rel=0.07)


def test_a_true_posterior_that_follows_its_rows_is_not_narrowed():
    """Each row has a mean of its own, with a prior of N(0, 1), so its residual flatters it."""
    rng, grid = np.random.default_rng(0), np.linspace(-6, 6, 601)
    y = rng.standard_normal(2000) + rng.standard_t(DF, 2000)
    posterior = special.softmax(stats.t(DF, grid).logpdf(y[:, None]) - grid**2 / 2, axis=1)
    means = np.transpose([rng.choice(grid, 400, p=row) for row in posterior])
    assert chains(y, means, 1.0) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("parameters_per_row", [0.0, 10.0])
def test_residuals_that_look_small_never_narrow_the_intervals(parameters_per_row):
    """Those of a network with more weights than rows do, whatever it makes of new rows."""
    y = 0.3 * np.random.default_rng(0).standard_t(DF, 1000)
    assert chains(y, np.zeros((400, len(y))), parameters_per_row) == 1
