"""One notion of the same model serves compiled code, checkpoints, directories and `load`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bnnz
from bnnz._running import job
from bnnz._running.preparation import prepare
from tests.problems import fit, fit_many

X, Y = np.linspace(1, 2, 6), np.linspace(2, 4, 6)
QUICK = bnnz.MAP(num_steps=3000)
pytestmark = pytest.mark.usefixtures("runs")


def line(shift=lambda x: 0.0, infer=None, name="w"):
    def model(x, y=None):
        mean = numpyro.sample(name, dist.Normal(0, 2), infer=infer) * x
        numpyro.sample("y", dist.Normal(mean + (shift(x) if y is None else 0), 0.5), obs=y)

    return model


def extra(scale):
    return line(lambda x: numpyro.sample("extra", dist.Normal(0, scale)))


def as_job(model):
    return {"model": model, "x": X, "y": Y, "backend": QUICK}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (line(), line(lambda x: 5.0), "predicts otherwise"),
        (extra(1.0), extra(10.0), "predicts otherwise"),
        (line(), line(infer={"tempered": False}), "'w' has infer={'tempered': False}"),
        (line(), line(name="v"), "latent sites are"),
    ],
    ids=["prediction", "a latent of prediction", "infer", "a site's name"],
)
def test_a_difference_counts_everywhere(first, second, message, tmp_path, monkeypatch):
    assert prepare(first, X, Y, None)[0].program != prepare(second, X, Y, None)[0].program
    fit(**as_job(first), checkpoint=tmp_path / "run").save(tmp_path / "saved")
    fit_many({0: as_job(first)}, directory=tmp_path)
    with pytest.raises(ValueError, match="code or captured values differ"):
        fit(**as_job(second), checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="code or captured values differ"):
        fit_many({0: as_job(second)}, directory=tmp_path)
    with pytest.raises(ValueError, match=message):
        bnnz.load(tmp_path / "saved", model=second)
    monkeypatch.setitem(job._versions(), "the version of jax", "99")
    with pytest.raises(ValueError, match=message):
        fit_many({0: as_job(second)}, directory=tmp_path)


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [((lambda x: 0.0, lambda x: 5.0), 5), ((lambda x: 6.0, lambda x: float(len(x))), -4)],
    ids=["on any rows", "on other rows than those of training"],
)
def test_each_model_has_its_own_compiled_predictor(shifts, expected):
    first, second = (fit(**as_job(line(shift))).predict(X[:2]).mean for shift in shifts)
    np.testing.assert_allclose(second - first, expected, atol=1e-5)


def test_load_takes_the_same_model_written_otherwise(tmp_path):
    def rewritten(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 2), infer={"tempered": True, "event_dims": []})
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", jnp.dot(x, w)), 0.5), obs=y)

    result = fit(**as_job(line()))
    result.save(tmp_path / "saved")
    loaded = bnnz.load(tmp_path / "saved", model=rewritten)
    np.testing.assert_allclose(loaded.predict(X).mean, result.predict(X).mean, rtol=1e-6)


def test_a_model_that_could_not_predict_is_saved_and_may_be_mended(tmp_path):
    def needs_y(x, y=None):
        mean = numpyro.sample("w", dist.Normal(0, 2)) * x
        numpyro.sample("y", dist.Normal(mean.reshape(y.shape), 0.5), obs=y)

    fit(**as_job(needs_y)).save(tmp_path / "saved")
    assert bnnz.load(tmp_path / "saved", model=line()).predict(X).mean.shape == (6,)


def test_a_subclassed_classifier_is_loaded(tmp_path):
    class Own(bnnz.NormalPrior):
        pass

    network = bnnz.MLP((), prior=Own(), likelihood=bnnz.Classification())
    result = fit(network, X, list("aabbcc"), backend=QUICK)
    result.save(tmp_path / "saved")
    loaded = bnnz.load(tmp_path / "saved", model=network)
    np.testing.assert_array_equal(loaded.predict(X).mean, result.predict(X).mean)


def test_callbacks_are_known_by_their_primitives_and_not_by_a_name():
    def calling(x):
        return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    assert prepare(line(name="w_callback"), X, Y, None)[0].program.thread_safe
    programs = [prepare(line(calling), X, Y, None)[0].program for _ in range(2)]
    assert programs[0] != programs[1]


def test_heavy_predictions_keep_their_rows_together_if_the_noise_mixes_them(monkeypatch):
    def model(x, y=None):
        mean = numpyro.sample("w", dist.Normal(0, 2)) * x
        numpyro.sample("y", dist.Normal(mean, jnp.roll(x, 1)), obs=y)

    result, x = fit(**as_job(model)), np.linspace(1, 9, 40)
    monkeypatch.setattr(type(result._target.program), "block_size", 16)
    np.testing.assert_allclose(result.predict(x).std, np.roll(x, 1), rtol=1e-5)
