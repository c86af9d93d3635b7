"""The calibrations that files of format 2 hold give coherent predictions."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import integrate

import bnnz
from bnnz._results.calibrated import Sharpness, Spread
from bnnz._results.ensemble import calibrated

DATA = Path(__file__).parent / "data"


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


def test_draws_that_are_sure_of_different_classes_go_on_disagreeing():
    shares, draws = np.array([0.8, 0.2]), np.eye(2)[:, None]
    blend = SimpleNamespace(shape=(1,), discrete=True, num_points=2)
    blend.moments = lambda: (shares[None],)
    blend.weighted_moments = lambda: [(shares, (draws, 0 * draws))]
    np.testing.assert_allclose(Sharpness(3.0)(blend).moments()[0], [shares])
