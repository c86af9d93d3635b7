"""Models whose rows depend on each other: autoregressions, walks, hidden Markov models and GPs."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import bnnz
from bnnz._model import inspection
from tests.problems import assert_evidence, fit, needs_polychord
from tests.stored import MOVES, autoregression, hidden_markov

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TIMES = np.arange(10.0)
Y = np.array([1.9, 2.3, 1.4, 2.2, 3.4, 2.1, 2.8, 1.2, 2.5, 3.0])
GRID = np.linspace(-6, 6, 1201)
SAMPLING_ERROR = 8000**-0.5  # of a mean, in standard deviations, where predictions draw at random


def lagged(x, y=None):
    """The same model with no loop, which can predict only if it is given y."""
    a = numpyro.sample("a", dist.Normal())
    last = jnp.zeros(len(x)) if y is None else jnp.append(0, y[:-1])
    numpyro.sample("y", dist.Normal(a * last), obs=y)


@pytest.fixture(scope="module", params=[autoregression, lagged])
def fitted(request):
    result = fit(request.param, TIMES[:7], Y[:7], backend="map")
    return result, result.draws["a"][0]


def test_each_row_is_scored_given_the_rows_before_it(fitted):
    result, a = fitted
    exact = stats.norm.logpdf(Y, a * np.append(0, Y[:-1]))
    for rows in (slice(7), slice(7, None), slice(None)):
        np.testing.assert_allclose(result.predict(TIMES[rows]).log_prob(Y[rows]), exact[rows], 1e-4)
    scores = result.score(TIMES[7:], Y[7:])
    assert scores["mse"] == pytest.approx(np.mean((Y[7:] - a * Y[6:-1]) ** 2), rel=1e-4)
    assert bnnz.Ensemble([result], weights="equal").score(TIMES[7:], Y[7:]) == pytest.approx(scores)
    separate = result.score(TIMES[7:], Y[7:], fresh="y")["log_density"]
    assert separate == pytest.approx(np.mean([stats.norm.logpdf(Y[7]), *exact[8:]]), rel=1e-4)


def assert_forecast(prediction, a, last):
    powers = a ** np.arange(1, 4)
    sds = np.sqrt(np.cumsum((powers / a) ** 2))
    np.testing.assert_allclose(prediction.mean[-3:], last * powers, atol=8 * SAMPLING_ERROR)
    np.testing.assert_allclose(prediction.std[-3:], sds, rtol=4 * SAMPLING_ERROR)


def test_a_forecast_starts_from_the_last_observed_value(fitted):
    result, a = fitted
    assert_forecast(result.predict(TIMES[7:]), a, Y[6])
    assert_forecast(result.predict(TIMES), a, Y[6])
    paths = result.predict(TIMES[7:]).sample(4000)
    steps = paths[:, 1:] - a * paths[:, :-1]
    np.testing.assert_allclose(np.cov(steps.T), np.eye(2), atol=4 * (2 / 4000) ** 0.5)


def test_a_forecast_by_missing_values_at_the_end():
    result = fit(
        autoregression, TIMES, np.where(TIMES < 7, Y, np.nan), backend="map", allow_nan=True
    )
    a = Y[:6] @ Y[1:7] / (1 + Y[:6] @ Y[:6])
    assert result.draws["a"][0] == pytest.approx(a, abs=1e-3)
    assert_forecast(result.predict(TIMES), a, Y[6])


def test_a_missing_value_inside_a_series_is_integrated_out(tmp_path):
    y = np.where(TIMES == 4, np.nan, Y)
    result = fit(autoregression, TIMES, y, backend="smc", allow_nan=True)
    logs = np.nansum(stats.norm.logpdf(y, np.outer(GRID, np.append(0, y[:-1]))), axis=1)
    logs += stats.norm.logpdf(Y[5], GRID**2 * Y[3], np.hypot(1, GRID)) + stats.norm.logpdf(GRID)
    assert_evidence(result, special.logsumexp(logs) + np.log(GRID[1] - GRID[0]), most=0.1)
    mean = special.softmax(logs) @ (GRID * (Y[3] + Y[5]) / (1 + GRID**2))
    result.save(tmp_path / "fit")
    loaded = bnnz.load(tmp_path / "fit", model=autoregression)
    assert loaded.draws["y_missing"].mean() == pytest.approx(mean, abs=4 * 0.75 / 200**0.5)
    assert np.isfinite(loaded.score(TIMES, y)["log_density"])


def from_its_first_value(x, y=None):
    a = numpyro.sample("a", dist.Normal())

    def step(last, now):
        return numpyro.sample("y", dist.Normal(a * last), obs=now), None

    scan(step, 0.0 if y is None else y[0], y, length=len(x))


def from_its_mean(x, y=None):
    a = numpyro.sample("a", dist.Normal())
    last = jnp.zeros(len(x)) if y is None else jnp.append(y.mean(), y[:-1])
    numpyro.sample("y", dist.Normal(a * last), obs=y)


def given_its_first_row(x, y=None):
    a = numpyro.sample("a", dist.Normal())
    last = jnp.zeros(len(x)) if y is None else jnp.roll(y, 1)
    numpyro.sample("y", dist.Normal(a * last).mask(jnp.arange(len(x)) > 0), obs=y)


@pytest.mark.parametrize("model", [from_its_first_value, from_its_mean, given_its_first_row])
def test_a_series_may_start_from_y_itself(model):
    result = fit(model, TIMES[:7], Y[:7], backend="map")
    (a,), prediction = result.draws["a"], result.predict(TIMES[7:])
    assert_forecast(prediction, a, Y[6])
    np.testing.assert_allclose(
        prediction.log_prob(Y[7:]), stats.norm.logpdf(Y[7:], a * Y[6:9]), 1e-4
    )


@pytest.mark.parametrize("x", [TIMES % 3 == 1, np.zeros(10)], ids=["periodic", "constant"])
def test_rows_follow_on_if_x_does_not_tell_the_time(x):
    result = fit(lagged, x[:6], Y[:6], backend="map")
    assert_forecast(result.predict(x[6:9]), result.draws["a"][0], Y[5])


def test_a_stretch_of_the_training_rows_is_known_by_its_times(fitted):
    result, a = fitted
    np.testing.assert_allclose(result.predict(TIMES[2:5]).mean, a * Y[1:4], rtol=1e-4)
    assert_forecast(result.predict(TIMES[5:]), a, Y[6])
    exact = stats.norm.logpdf(Y[5:], a * Y[4:9])
    np.testing.assert_allclose(result.predict(TIMES[5:]).log_prob(Y[5:]), exact, rtol=1e-4)


def test_other_times_start_afresh_and_skipped_times_are_named(fitted):
    result, a = fitted
    with pytest.warns(UserWarning, match="start afresh"):
        assert_forecast(result.predict(TIMES[:3] + 0.5), a, 0)
    with pytest.warns(UserWarning, match="start afresh"):
        result.score(TIMES[:3] + 0.5, Y[7:])
    with pytest.warns(UserWarning, match="include every step"):
        result.predict(TIMES[8:])


def test_a_distribution_that_is_computed_from_all_of_y_is_warned_of():
    def model(x, y=None):
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("y", dist.Normal(a * x, 1.0 if y is None else y.std()), obs=y)

    with pytest.warns(UserWarning, match="not only from its earlier rows"):
        fit(model, TIMES, Y, backend="map").predict(TIMES)


def test_a_missing_count_inside_a_series_is_refused():
    def counts(x, y=None):
        a = numpyro.sample("a", dist.LogNormal())
        numpyro.sample("y", dist.Poisson(a + jnp.append(0, y[:-1]) / 2), obs=y)

    with pytest.raises(ValueError, match="missing in row 4, and later rows depend on it"):
        fit(counts, TIMES, np.where(TIMES == 4, np.nan, Y.round()), allow_nan=True)


def walk_in_a_loop(x, y=None):
    def step(last, _):
        return (numpyro.sample("z", dist.Normal(last, 0.5)),) * 2

    numpyro.sample("y", dist.Normal(scan(step, 0.0, x)[1]), obs=y)


def walk_as_an_event(x, y=None):
    z = numpyro.sample("z", dist.GaussianRandomWalk(0.5, len(x)))
    numpyro.sample("y", dist.Normal(z), obs=y)


def walk_by_a_sum(x, y=None):
    steps = numpyro.sample("steps", dist.Normal(0, 0.5).expand([len(x)]))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("z", jnp.cumsum(steps))), obs=y)


@pytest.mark.parametrize("model", [walk_in_a_loop, walk_as_an_event, walk_by_a_sum])
def test_a_latent_walk_goes_on_from_its_fitted_end(model):
    result = fit(model, TIMES[:7], Y[:7], backend="map")
    sds = np.sqrt(1 + 0.25 * np.arange(1, 4))
    for prediction, start in [
        (result.predict(TIMES[7:]), result.draws["z"][0, -1]),
        (result.predict(TIMES), result.draws["z"][0, -1]),
        (result.predict(TIMES[7:], fresh="y"), 0),
    ]:
        np.testing.assert_allclose(prediction.mean[-3:], start, atol=4 * SAMPLING_ERROR)
        np.testing.assert_allclose(prediction.std[-3:], sds, rtol=4 * SAMPLING_ERROR)
    np.testing.assert_allclose(result.predict(TIMES[2:5]).mean, result.draws["z"][0, 2:5], 1e-4)
    with pytest.warns(UserWarning, match="y differs from the training y"):
        result.score(TIMES[:3], Y[7:])


def test_a_latent_walk_with_no_time_is_taken_to_go_on():
    with pytest.warns(UserWarning, match="taken to follow the training rows"):
        fit(walk_by_a_sum, np.zeros(10), Y, backend="map").predict(np.zeros(3))


@pytest.mark.parametrize("model", [autoregression, walk_by_a_sum])
def test_an_input_that_the_model_never_reads_has_no_importance(model):
    result = fit(model, TIMES, Y, backend="map")
    for each in (result, bnnz.Ensemble([result], weights="equal")):
        assert each.importance()["importance"].item() == 0


def test_a_second_prediction_of_one_size_does_not_inspect_the_model_again(monkeypatch):
    result = fit(autoregression, TIMES, Y, backend="map")
    result.predict(TIMES + len(TIMES), fresh="y")
    monkeypatch.setattr(inspection, "_inspect", lambda *_: pytest.fail("It was inspected."))
    assert result.predict(TIMES + 2 * len(TIMES), fresh="y").mean.shape == TIMES.shape


def test_a_latent_with_a_short_memory_goes_on_too():
    def model(x, y=None):
        steps = numpyro.sample("steps", dist.Normal().expand([len(x)]))
        numpyro.sample("y", dist.Normal(steps + jnp.append(0, steps[:-1])), obs=y)

    result = fit(model, np.arange(60.0), np.resize(Y, 60), backend="map")
    found = result.predict(np.arange(62.0)).mean[-2:]
    np.testing.assert_allclose(found, [result.draws["steps"][0, -1], 0], atol=6 * SAMPLING_ERROR)


@pytest.mark.parametrize("model", [autoregression, walk_by_a_sum, hidden_markov])
def test_random_folds_of_a_series_are_refused(model):
    with pytest.raises(ValueError, match="random folds would break up"):
        bnnz.choose_temperature(model, TIMES, Y)


STATES_Y = np.array([-0.3, 0.1, 2.4, 1.8, 0.9, 2.6])
PATHS = np.array(list(itertools.product((0, 1), repeat=6)))


def hidden_markov_posterior():
    """The log evidence, and the posterior of the slope on the grid and the path, by brute force."""
    logs = np.log(MOVES[np.insert(PATHS[:, :-1], 0, 0, axis=1), PATHS]).sum(axis=1)
    logs = logs + stats.norm.logpdf(STATES_Y, np.multiply.outer(GRID, PATHS)).sum(axis=2)
    logs += stats.norm.logpdf(GRID)[:, None]
    return special.logsumexp(logs) + np.log(GRID[1] - GRID[0]), special.softmax(logs)


@pytest.mark.parametrize(
    "backend",
    [
        "smc",
        *(pytest.param(b, marks=pytest.mark.end_to_end) for b in ("nested", "hmc")),
        *(pytest.param(b, marks=pytest.mark.slow) for b in ("sghmc", "mclmc")),
        pytest.param("polychord", marks=[needs_polychord, pytest.mark.slow]),
    ],
)
def test_a_hidden_markov_model_has_its_exact_posterior(backend):
    result = fit(hidden_markov, TIMES[:6], STATES_Y, backend=backend)
    log_evidence, weights = hidden_markov_posterior()
    if result.log_evidence is not None:
        assert_evidence(result, log_evidence, most=0.1)
    mean = weights.sum(axis=1) @ GRID
    error = np.sqrt(weights.sum(axis=1) @ (GRID - mean) ** 2 / 200)
    assert result.draws["a"].mean() == pytest.approx(mean, abs=4 * error)
    chances, states = weights.sum(axis=0), result.draws["state"]
    np.testing.assert_allclose(states.mean(axis=0), chances @ PATHS, atol=4 * 0.5 / 200**0.5)
    switches = np.abs(np.diff(states)).mean(axis=0)
    np.testing.assert_allclose(switches, chances @ np.abs(np.diff(PATHS)), atol=4 * 0.5 / 200**0.5)
    forecast = GRID @ weights @ MOVES[PATHS[:, -1], 1]
    assert result.predict(TIMES[:7]).mean[-1] == pytest.approx(forecast, abs=4 * error)


def test_a_first_state_and_a_second_chain_are_drawn_with_the_rest():
    def model(x, y=None):
        numpyro.sample("a", dist.Normal())

        def step(last, now):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(MOVES)[last]))
            outlier = numpyro.sample("outlier", dist.Bernoulli(0.2))
            numpyro.sample("y", dist.Normal(2.0 * state, 0.5 + outlier), obs=now)
            return state, None

        scan(step, numpyro.sample("first", dist.Bernoulli(0.7)), y, length=len(x))

    draws, y = fit(model, TIMES[:3], STATES_Y[:3], backend="smc").draws, STATES_Y[:3]
    cases = np.array(list(itertools.product((0, 1), repeat=7)))
    states, outliers = cases[:, :4], cases[:, 4:]
    terms = stats.norm.pdf(y, 2 * states[:, 1:], 0.5 + outliers) * stats.bernoulli.pmf(
        outliers, 0.2
    )
    chances = (terms * MOVES[states[:, :-1], states[:, 1:]]).prod(axis=1)
    chances *= stats.bernoulli.pmf(states[:, 0], 0.7)
    found = np.c_[draws["first"], draws["state"], draws["outlier"]]
    error = 0.5 / len(found) ** 0.5
    assert error < 0.03
    np.testing.assert_allclose(found.mean(axis=0), chances @ cases / chances.sum(), atol=4 * error)


def kernel(a, b, length):
    return jnp.exp(-((a[:, None] - b) ** 2) / (2 * length**2))


def marginal_process(x, y=None):
    length = numpyro.sample("length", dist.LogNormal())
    numpyro.sample("y", dist.MultivariateNormal(1.0, kernel(x, x, length) + jnp.eye(len(x))), obs=y)


NEW = np.array([2.5, 3.5, 30.0])


def conditional(length, values, noise):
    """The mean and covariance at the new times, given values less their mean at the old ones."""
    across = np.asarray(kernel(NEW, TIMES, length), float)
    gain = np.linalg.solve(kernel(TIMES, TIMES, length) + noise * np.eye(10), across.T).T
    return gain @ values, kernel(NEW, NEW, length) + noise * np.eye(3) - gain @ across.T


def test_a_gaussian_process_is_conditioned_on_the_training_rows():
    result = fit(marginal_process, TIMES, Y, backend="smc")
    lengths = np.exp(np.linspace(-4, 5, 181))
    logs = [
        stats.multivariate_normal(cov=kernel(TIMES, TIMES, each) + np.eye(10)).logpdf(Y - 1)
        for each in lengths
    ]
    weights = special.softmax(logs + stats.norm.logpdf(np.log(lengths)))
    means, matrices = map(np.array, zip(*(conditional(e, Y - 1, 1) for e in lengths), strict=True))
    mean = weights @ means
    matrix = np.tensordot(weights, matrices, 1) + np.cov(means.T, aweights=weights, ddof=0)
    prediction = result.predict(NEW)
    error = np.sqrt(weights @ (means - mean) ** 2 / 200)
    assert np.all(abs(prediction.mean - 1 - mean) < 4 * error)
    np.testing.assert_allclose(prediction.std**2, np.diag(matrix), atol=0.05)
    np.testing.assert_allclose(np.cov(prediction.sample(8000).T), matrix, atol=0.13)  # four errors
    sds = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
    exact = np.log(weights @ stats.norm.pdf(Y[:3], 1 + means, sds))
    np.testing.assert_allclose(prediction.log_prob(Y[:3]), exact, atol=0.05)


def test_a_student_process_widens_by_its_residuals():
    def model(x, y=None):
        matrix = kernel(x, x, numpyro.sample("length", dist.LogNormal())) + jnp.eye(len(x))
        joint = dist.MultivariateStudentT(5.0, jnp.ones(len(x)), jnp.linalg.cholesky(matrix))
        numpyro.sample("y", joint, obs=y)

    result = fit(model, TIMES, Y, backend="map")
    (length,) = result.draws["length"]
    mean, matrix = conditional(length, Y - 1, 1)
    distance = (Y - 1) @ np.linalg.solve(kernel(TIMES, TIMES, length) + np.eye(10), Y - 1)
    exact = stats.t(15, 1 + mean, np.sqrt(np.diag(matrix) * (5 + distance) / 15))
    np.testing.assert_allclose(result.predict(NEW).log_prob(Y[:3]), exact.logpdf(Y[:3]), rtol=1e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_a_latent_gaussian_process_is_conditioned_on_its_fitted_values(centred):
    def model(x, y=None):
        matrix = kernel(x, x, 1.0) + 0.01 * jnp.eye(len(x))
        if centred:
            f = numpyro.sample("f", dist.MultivariateNormal(0.0, matrix))
        else:
            z = numpyro.sample("z", dist.Normal().expand([len(x)]))
            f = numpyro.deterministic("f", jnp.linalg.cholesky(matrix) @ z)
        numpyro.sample("y", dist.Normal(f), obs=y)

    result = fit(model, TIMES, Y, backend="map")
    mean, matrix = conditional(1.0, result.draws["f"][0], 0.01)
    prediction = result.predict(NEW)
    np.testing.assert_allclose(prediction.mean, mean, atol=4 * SAMPLING_ERROR)
    np.testing.assert_allclose(prediction.std**2, 1 + np.diag(matrix), rtol=4 * SAMPLING_ERROR)


def test_a_process_that_is_not_of_each_row_alone_says_that_it_is_not_conditioned():
    result = fit(lambda x, y=None: marginal_process(x / x.std(), y), TIMES, Y, backend="map")
    with pytest.warns(UserWarning, match="cannot condition"):
        np.testing.assert_allclose(result.predict(NEW).mean, 1)
