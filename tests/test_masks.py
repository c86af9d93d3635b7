"""Masked and scaled rows count as often as their weight, in every figure."""

import contextlib

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import special, stats

import bnnz
from bnnz._running.preparation import prepare
from tests.problems import assert_evidence, fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=40)
Y, KEPT = 50 + 10 * X + RNG.normal(0, 5, 40), np.arange(40) % 2 == 0
FILLED, TABLE = np.where(KEPT, Y, -999), np.c_[X, KEPT]
QUICK = bnnz.MAP(num_steps=3000, learning_rate=0.1)


def line(handler=lambda x, y: contextlib.nullcontext()):
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal().expand([2]))
        with handler(x, y):
            numpyro.sample("y", dist.Normal(w[0] + w[1] * x[:, 0], 0.5), obs=y)

    return model


BY_COLUMN = line(lambda x, y: handlers.mask(mask=x[:, 1] > 0))


@pytest.mark.parametrize(
    ("model", "copies"),
    [
        (BY_COLUMN, KEPT),
        (line(lambda x, y: handlers.mask(mask=KEPT)), KEPT),
        (line(lambda x, y: handlers.scale(scale=1.0 + KEPT)), 1 + KEPT),
    ],
    ids=["a column's mask", "a captured mask", "a scale"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_evidence_is_that_of_repeated_rows(model, copies, tmp_path):
    rows, y = np.repeat(np.arange(40), copies), np.where(copies, Y, -999)
    result = fit(model, TABLE, y, backend="smc", standardize=True)
    design = np.c_[np.ones(len(rows)), stats.zscore(X[rows])]
    marginal = stats.multivariate_normal(cov=design @ design.T + 0.25 * np.eye(len(rows)))
    assert_evidence(
        result, marginal.logpdf(stats.zscore(Y[rows])) - len(rows) * np.log(Y[rows].std())
    )

    mean = result.draws["w"][0] @ design.T * Y[rows].std() + Y[rows].mean()
    terms = np.bincount(rows, stats.norm.logpdf(Y[rows], mean, 0.5 * Y[rows].std()), 40)
    np.testing.assert_allclose(result.to_arviz().log_likelihood["y"][0, 0], terms, atol=1e-4)
    result.save(tmp_path / "saved")
    assert bnnz.load(tmp_path / "saved", model=model).log_evidence == result.log_evidence


@pytest.mark.parametrize(
    "model",
    [BY_COLUMN, line(lambda x, y: handlers.mask(mask=True if y is None else y > -900))],
    ids=["from x", "from y"],
)
def test_masked_rows_are_not_scored_but_are_predicted(model):
    result, plain = (
        fit(model, TABLE, FILLED, backend=QUICK),
        fit(line(), TABLE[KEPT], Y[KEPT], backend=QUICK),
    )
    test, expected = (TABLE[:11], FILLED[:11]), plain.score(TABLE[:11:2], Y[:11:2])
    assert result.score(*test) == pytest.approx(expected, rel=1e-3)
    assert bnnz.Ensemble([result], weights="equal").score(*test) == pytest.approx(
        expected, rel=1e-3
    )
    np.testing.assert_allclose(
        result.predict(TABLE).interval(), plain.predict(TABLE).interval(), 1e-3
    )
    assert (result.predict(TABLE).log_prob(FILLED)[~KEPT] == 0).all()


def test_single_entries_are_masked():
    def model(x, y=None):
        noise = dist.Normal(numpyro.sample("m", dist.Normal().expand([2])), 1.0)
        numpyro.sample("y", noise.expand(x.shape).mask(x > 0).to_event(1), obs=y)

    x = np.c_[KEPT, np.arange(40) < 30].astype(float)
    y = np.where(x, np.c_[Y, X], 999)
    result = fit(model, x, y, backend=QUICK, standardize=True)
    columns = Y[KEPT], X[:30]
    terms = [stats.norm.logpdf(column, column.mean(), column.std()).sum() for column in columns]
    assert result.score(x, y)["log_density"] == pytest.approx(sum(terms) / 35, abs=1e-4)


def test_a_masked_categorical_has_probabilities():
    def model(x, y=None):
        logits = x[:, :1] * numpyro.sample("w", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Categorical(logits=logits).mask(x[:, 1] > 0), obs=y)

    labels = np.digitize(X, [-0.5, 0.5])
    result = fit(model, TABLE, np.where(KEPT, labels, -1), backend=QUICK)
    expected = special.softmax(X[:, None] * result.draws["w"], axis=1)
    np.testing.assert_allclose(result.predict(TABLE).mean, expected, atol=1e-5)
    scores = result.score(TABLE, np.where(KEPT, labels, 9))
    assert scores["accuracy"] == np.mean((expected.argmax(1) == labels)[KEPT])
    with pytest.raises(ValueError, match="label -1 in row 0"):
        result.score(TABLE, np.full(40, -1))


def test_a_mask_that_standardising_changes_is_warned_of():
    with pytest.warns(UserWarning, match="changes when they are standardised"):
        prepare(line(lambda x, y: handlers.mask(mask=x[:, 1] != 0)), TABLE, Y, True)


def test_models_of_other_rows_or_of_a_function_of_y_do_not_compare():
    def logged(x, y=None):
        line()(x, jnp.log(y))

    for other, message in (
        (BY_COLUMN, "mask or scale the rows differently"),
        (logged, "no Jacobian"),
    ):
        fits = [fit(model, TABLE, Y, backend=QUICK) for model in (line(), other)]
        with pytest.warns(UserWarning, match=message):
            bnnz.Ensemble(fits, weights="equal")


def masked_factor():
    with handlers.mask(mask=np.array([True, False])):
        numpyro.factor("culprit", jnp.ones(2))


def test_a_masked_factor_is_still_a_factor():
    def model(x, y=None):
        masked_factor()
        line()(x, y)

    with pytest.raises(ValueError, match="'culprit' is a factor"):
        fit(model, TABLE, Y)
