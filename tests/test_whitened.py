"""SGHMC on a large dense network, whose masses follow the directions of each layer's inputs."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import bnnz
from bnnz._backends.base import make_sampler
from bnnz._backends.chains.sghmc import by_tensor, directions, run, settings
from bnnz._running.preparation import prepare
from bnnz._target import rows
from tests.problems import assert_identical, failed, fit

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
NUM_ROWS, NUM_INPUTS, NUM_OUTPUTS = 2000, 30, 8
NET = bnnz.MLP((), prior=bnnz.NormalPrior(), likelihood=bnnz.Regression(noise_scale=1.0))
WHITENED = bnnz.SGHMC(batch_size=100, num_chains=1, preconditioner="directions")
SHORT = dataclasses.replace(WHITENED, cycle_length=300, num_cycles=4)
NOISELESS = dataclasses.replace(
    WHITENED, batch_size=NUM_ROWS, cycle_length=100, schedule="constant"
)


def regression():
    """As with pixels, a few mixtures of the inputs have nearly all their variance."""
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(NUM_INPUTS, NUM_INPUTS)))[0]
    x = rng.normal(size=(NUM_ROWS, NUM_INPUTS)) * np.r_[10, 5, [0.3] * (NUM_INPUTS - 2)] @ axes
    noise = rng.normal(size=(NUM_ROWS, NUM_OUTPUTS))
    return x, x @ rng.normal(size=(NUM_INPUTS, NUM_OUTPUTS)) + noise


X, Y = regression()


def sample(backend=SHORT, **options):
    return fit(NET, X, Y, backend=backend, standardize=False, **options)


def scores(result, temperature):
    """The draws along the exact posterior's axes, in its sds, as (draw, output, axis)."""
    design = np.column_stack([X, np.ones(NUM_ROWS)])
    precision = design.T @ design + np.eye(NUM_INPUTS + 1)
    curvatures, axes = np.linalg.eigh(precision)
    draws = np.dstack([result.draws["weight_1"], result.draws["bias_1"]])
    offsets = draws - np.linalg.solve(precision, design.T @ Y).T
    return offsets @ axes * np.sqrt(curvatures / temperature)


@pytest.mark.parametrize(
    ("temperature", "backend"),
    [
        (1, dataclasses.replace(WHITENED, cycle_length=2000)),
        (0.1, dataclasses.replace(WHITENED, cycle_length=2000)),
        (1, dataclasses.replace(WHITENED, cycle_length=2000, integrator="euler")),
        (1, NOISELESS),
        (0.001, NOISELESS),
    ],
)
def test_every_direction_has_its_exact_mean_and_variance(temperature, backend):
    result = sample(backend, temperature=temperature)
    found = scores(result, temperature)
    # Four errors, were only half of the draws independent.
    count = len(found) / 2
    assert abs(found.mean(axis=0)).max() < 4 / count**0.5
    variances = np.mean(found**2, axis=(0, 1))
    np.testing.assert_allclose(variances, 1, atol=4 * (2 / count / NUM_OUTPUTS) ** 0.5)
    assert variances.mean() == pytest.approx(1, abs=4 * (2 / count / found[0].size) ** 0.5)
    assert not [name for name in failed(result) if "temperature" in name or "interval" in name]


def slowest_travel(backend=SHORT, temperature=1):
    """Along the flattest axes from one draw to the next. Independent draws would give 1."""
    found = scores(sample(backend, temperature=temperature), temperature)
    return np.mean(np.diff(found, axis=0)[..., :5] ** 2) / 2


def test_one_mass_for_each_tensor_leaves_the_flat_directions_behind(monkeypatch):
    with_directions = slowest_travel()
    monkeypatch.setattr(directions, "_INPUTS_PER_ROW", 0)
    assert with_directions > 10 * slowest_travel()


def test_with_all_the_rows_a_cold_chain_is_not_slowed():
    whole = dataclasses.replace(NOISELESS, num_burn_in=20, num_cycles=20)
    batched = dataclasses.replace(whole, batch_size=100)
    assert slowest_travel(whole, 0.001) > 0.5 > 10 * slowest_travel(batched, 0.001)


def test_with_all_the_rows_a_chain_that_goes_on_is_warm_at_once():
    first = sample(dataclasses.replace(NOISELESS, num_burn_in=10, num_cycles=1, num_chains=4))
    brief = dataclasses.replace(NOISELESS, cycle_length=10, num_burn_in=1, num_cycles=1)
    again = sample(dataclasses.replace(brief, num_chains=4), start=first, seed=1)
    error = (2 / (4 * first.dimension)) ** 0.5
    assert again.diagnostics["kinetic_temperature"] == pytest.approx(1, abs=4 * error)


def test_with_all_the_rows_inputs_that_never_vary_keep_their_prior():
    backend = dataclasses.replace(NOISELESS, num_cycles=50)
    weights = fit(NET, 0 * X, Y, backend=backend, standardize=False).draws["weight_1"]
    assert weights.var() == pytest.approx(1, abs=4 * (4 / weights.size) ** 0.5)


def test_with_all_the_rows_a_cold_weight_keeps_its_laplace_prior():
    net = dataclasses.replace(NET, prior=bnnz.LaplacePrior())
    x = X[:100] * (np.arange(NUM_INPUTS) > 9)
    backend = dataclasses.replace(NOISELESS, batch_size=100, cycle_length=500)
    result = fit(net, x, Y[:100], backend=backend, standardize=False, temperature=0.01)
    sizes = abs(result.draws["weight_1"][..., :10]) / 0.01
    assert sizes.mean() == pytest.approx(1, abs=4 * (2 / sizes.size) ** 0.5)


def test_with_all_the_rows_new_chains_of_a_hierarchy_do_not_run_away():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3))
    y = np.sin(2 * x[:, 0]) + x[:, 1] / 2 + 0.3 * rng.normal(size=100)
    backend = dataclasses.replace(
        SHORT, batch_size=100, num_chains=8, num_burn_in=10, schedule="constant"
    )
    precisions = fit(bnnz.MLP((4,)), x, y, backend=backend).draws["weight_precision_1"]
    assert np.log(precisions).min() > -4  # HMC has 0.5 ± 0.5


def test_a_small_models_chance_heat_is_no_burst():
    backend = dataclasses.replace(SHORT, cycle_length=10, num_cycles=3000, num_burn_in=100)
    result = fit(NET, X[:200, :1], Y[:200, 0], backend=backend)
    assert result.diagnostics["num_divergences"] == 0


def test_a_wide_layers_precision_starts_without_a_divergence():
    net = bnnz.MLP((100,), likelihood=NET.likelihood)
    sampler = make_sampler(SHORT, prepare(net, X, Y, None)[0])
    for seed in range(4):
        state = sampler.advance(sampler.advance(sampler.start(0, jax.random.key(seed))))
        assert state.caution == 1


def test_its_learning_rate_can_be_given_again_with_either_kind_of_mass():
    first = sample()
    tuned = first.backend
    slower = dataclasses.replace(tuned, learning_rate=tuned.learning_rate / 4)
    assert sample(slower).diagnostics["learning_rate"] < 1.001 * slower.learning_rate  # a ceiling
    plain = sample(dataclasses.replace(tuned, preconditioner="frozen"), start=first)
    assert plain.diagnostics["num_divergences"] == 0
    assert plain.diagnostics["kinetic_temperature"] == pytest.approx(1, abs=0.2)  # four errors


def test_a_cold_chain_with_little_friction_is_left_to_cool():
    result = sample(dataclasses.replace(SHORT, momentum_decay=0.99), temperature=0.001)
    assert np.isfinite(result.draws["weight_1"]).all()


def test_a_cold_chain_that_goes_on_is_not_heated_again():
    longer = dataclasses.replace(SHORT, num_burn_in=10)
    first = sample(longer, temperature=0.001)
    readings = sample(longer, temperature=0.001, start=first).diagnostics["thermometers"]
    assert readings.query("tensor == 'weight_1'")["kinetic"].max() < 0.002


def test_its_checkpoint_gives_the_same_run(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    result = sample(SHORT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.SGHMCSampler, "_end_cycle", interrupt)
        sample(SHORT, checkpoint=tmp_path / "run")
    assert_identical(sample(SHORT, checkpoint=tmp_path / "run"), result)


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.01},
        {"preconditioner": "adaptive"},
        {"preconditioner": "none"},
        {"batch_size": NUM_ROWS},
        {"num_annealing": 1},
        {"integrator": "euler"},
    ],
    ids=str,
)
def test_settings_that_mean_one_mass_for_each_tensor_keep_it(change, monkeypatch):
    monkeypatch.setattr(settings, "_MOST_ANNEALED", 100)
    target, default = prepare(NET, X, Y, None)[0], bnnz.SGHMC(batch_size=100)
    assert make_sampler(default, target).settings.preconditioner == "directions"
    sampler = make_sampler(dataclasses.replace(default, **change), target)
    assert isinstance(sampler.preconditioner, by_tensor.ByTensor)


def test_directions_need_two_rows_and_no_annealing():
    with pytest.raises(ValueError, match="no annealing"):
        sample(dataclasses.replace(SHORT, num_annealing=1))
    with pytest.raises(ValueError, match="two rows or more"):
        fit(NET, X[:1], Y[:1], backend=dataclasses.replace(SHORT, batch_size=1), standardize=False)


def test_a_burst_of_heat_between_draws_is_taken_back_and_counted(monkeypatch):
    simulate, calls = run.simulate_each, []

    def with_burst(target, stretches, *rest):
        (phase,) = simulate(target, stretches, *rest)
        if stretches[0].steps.factor[1] < 1 and not calls:  # within a sampling cycle
            calls.append(None)
            return [phase._replace(momentum=optax.tree.scale(1.7, phase.momentum))]
        return [phase]

    assert sample().diagnostics["num_divergences"] == 0
    monkeypatch.setattr(run, "simulate_each", with_burst)
    assert sample().diagnostics["num_divergences"] == 1


@pytest.mark.parametrize("size", [250, 300])
def test_a_gradient_in_blocks_is_the_whole_gradient(size):
    target = prepare(bnnz.MLP((3,)), X, Y, None)[0].for_descent()
    target = target.at(bnnz.Temperature(likelihood=0.3, prior=0.5))
    point = target.split(np.random.default_rng(0).normal(size=target.dimension).astype("f4"))
    blocked, whole = (target.join(rows.score_in_blocks(target, point, n)) for n in (size, None))
    np.testing.assert_allclose(blocked, whole, rtol=1e-3, atol=1e-5 * abs(whole).max())
