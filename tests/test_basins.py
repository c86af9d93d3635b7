"""Basins that annealing misses, in more dimensions than the search for peaks can serve."""

import dataclasses
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bnnz
from bnnz._backends.base import Outcome
from bnnz._backends.evidence.basins import account, bridge, cells
from bnnz._backends.evidence.basins.cells import Space
from bnnz._backends.evidence.basins.census import Weighed
from bnnz._backends.evidence.basins.ledger import Ledger
from bnnz._backends.evidence.smc.outcome import smc_outcome
from bnnz._compile.blocks import take
from bnnz._diagnostics.report import Check
from bnnz._kernels import population
from bnnz._running.preparation import prepare
from bnnz._target.target import Target, map_points, positions_of
from tests.problems import (
    Conjugate,
    assert_evidence,
    assert_identical,
    failed,
    fit,
    fit_function,
    reference,
)

pytestmark = pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
NET = bnnz.MLP((2,))
QUICK = bnnz.SMC(num_particles=64, num_replicates=4, target_ess=0.98)
HARD, EASY = (bnnz.datasets.boston(split=split)[0] for split in (4, 7))


def images(values, layer, has_signs):
    """Every order of a hidden layer's units, with every choice of their signs."""
    width = values[f"bias_{layer}"].shape[1]
    for order in map(list, itertools.permutations(range(width))):
        for signs in map(np.array, itertools.product([1, -1][: 1 + has_signs], repeat=width)):
            moved = {
                f"weight_{layer}": values[f"weight_{layer}"][:, order] * signs[:, None],
                f"bias_{layer}": values[f"bias_{layer}"][:, order] * signs,
                f"weight_{layer + 1}": values[f"weight_{layer + 1}"][..., order] * signs,
            }
            if np.ndim(values.get(scales := f"weight_precision_{layer + 1}")) == 2:
                moved[scales] = values[scales][:, order]
            yield values | moved


@pytest.mark.parametrize(
    ("activation", "prior"),
    [("tanh", bnnz.HierarchicalPrior("input")), ("relu", bnnz.LaplacePrior())],
)
def test_mirror_images_share_a_density_and_a_cell_and_just_one_faces_its_centre(activation, prior):
    net = bnnz.MLP((3, 2), activation=activation, prior=prior)
    target, _ = prepare(net, HARD.x[:60], HARD.y[:60], None)
    space, rng = Space(target), np.random.default_rng(0)
    position = rng.normal(0, 0.5, (6, target.dimension)).astype(np.float32)
    is_bias = np.repeat(["bias" in s.name for s in target.program.latents], target.site_sizes)
    position[-1] -= 20 * is_bias * (activation == "relu")  # all its units are dead
    values = map_points(Target.values, target, position)
    every = [
        positions_of(target, both)
        for first in images(values, 1, activation == "tanh")
        for both in images(first, 2, activation == "tanh")
    ]
    centre, points = take(space.described(position), 0), space.described(np.concatenate(every))
    assert space.log_copies(centre) == pytest.approx(np.log(len(every)))
    assert (space.faces(points, centre).reshape(-1, 6).sum(axis=0) == 1).all()
    densities = jax.jit(population.evaluate)(target, np.concatenate(every))[1:]
    for figure in (space.distance(points, centre), *densities):
        assert np.allclose(np.reshape(figure, (-1, 6)), figure[:6], rtol=1e-4, atol=1e-3)


def test_a_lone_basin_weighed_apart_gives_the_whole_evidence(monkeypatch):
    monkeypatch.setattr(account, "_ROUGH", 0.0)
    result, known = fit(NET, *EASY, backend=QUICK), reference("network_evidence").iloc[1]
    assert (known["hidden"], known["prior"], known["split"]) == ("2", "layer", 7)
    assert result.diagnostics["annealed_log_evidence"] != result.log_evidence
    assert_evidence(result, known["log_evidence"], known["error"], most=0.25)


@pytest.fixture(scope="module")
def mended():
    return fit(NET, *HARD, backend=QUICK)


def test_smc_counts_in_a_basin_that_all_its_replicates_missed(mended):
    assert mended.diagnose().ok
    # By bridge sampling, from long HMC chains with the precisions integrated out.
    assert_evidence(mended, -175.25, 0.05, most=0.3)
    assert mended.log_evidence > mended.diagnostics["annealed_log_evidence"] + 8
    lower, upper = mended.log_evidence_bounds
    assert lower < mended.log_evidence < upper < lower + 2
    # The broad basin fits with a log-likelihood near -130. The draws must be of the other.
    points, weights, log_likelihood = mended.weighted
    assert weights @ log_likelihood > -100
    residuals = (mended.predict(HARD.x).mean - HARD.y).ravel()
    assert residuals.std() == pytest.approx(weights @ points["noise_precision"] ** -0.5, rel=0.1)


def test_a_huge_error_of_the_run_does_not_hide_the_basin(monkeypatch):
    def with_huge_error(*arguments):
        outcome = smc_outcome(*arguments).adding([], forward_error=20.0)
        return dataclasses.replace(outcome, log_evidence_error=20.0)

    monkeypatch.setattr("bnnz._backends.evidence.smc.settings.smc_outcome", with_huge_error)
    assert_evidence(fit(NET, *HARD, backend=QUICK), -175.25, 0.05, most=0.3)


def outcome_of(error, *checks):
    return Outcome({}, np.zeros(1), {}, checks, log_evidence=-100.0, log_evidence_error=error)


def bridge_of(mass, mixed):
    outcome = outcome_of(0.6, Check("frozen", mixed, 1.0, "", ""))
    return Weighed(mass, 0.1 if mixed else 3.0, outcome, None, None, 1.0)


def ledger_of(scouted, weighed, draws, run_error=0.6):
    """A run's at -100. `weighed` has (log mass, whether the bridge mixed), by basin."""
    found = SimpleNamespace(
        basins=[SimpleNamespace(rough_log_mass=mass) for mass in scouted],
        centres=[[None]] * (len(scouted) + 1),
        cells=lambda draws: draws,
        fit_cell=lambda *_: None,
        log_others=-np.inf,
        space=SimpleNamespace(mirrors=True),
    )
    ledger = Ledger(outcome_of(run_error), found, np.array(draws), np.full(len(scouted), 100))
    ledger.masses = {number: bridge_of(*figures) for number, figures in weighed.items()}
    return ledger


def verdict_of(ledger):
    ledger.mended = lambda *_, is_final: "mended" if is_final else "bounded"
    with pytest.raises(StopIteration) as end:
        next(account._judged(ledger, None, account.Effort(16), is_rough=False))
    if isinstance(judged := end.value.value, Outcome):
        return "passed" if judged.checks[-1].ok else "flagged"
    return judged


def test_a_bridge_that_fails_and_finds_no_mass_is_not_taken_for_minor():
    assert ledger_of([-106], {0: (-106, False)}, [0, 0, 0, 1]).unsound() == [0]
    assert ledger_of([-90, -87], {0: (-90, True), 1: (-96, False)}, [2]).unsound() == [1]
    assert not ledger_of([-90, -96], {0: (-90, True), 1: (-96, False)}, [2]).unsound()


def test_a_heavy_basin_that_cannot_be_weighed_leaves_the_run_in_doubt():
    assert ledger_of([-95, -103], {}, [1]).doubtful() == [0]
    assert ledger_of([-95], {0: (-101, False)}, [1]).doubtful() == [0]
    assert not ledger_of([-95], {0: (-101, True)}, [1]).doubtful()
    assert not ledger_of([-90, -87], {0: (-90, True)}, [2]).is_complete()
    assert ledger_of([-90, -96], {0: (-90, True)}, [2]).is_complete()


@pytest.mark.parametrize(
    ("bridges", "verdict"),
    [
        ([(-100, True)], "passed"),
        ([(-100, False), (-100, True)], "passed"),  # the scout overrated the basin
        ([(-100, False), (-100, False)], "flagged"),
        ([(-95, True), (-95, True)], "mended"),
        ([(-100, False), (-95, True), (-95, True)], "mended"),
        ([(-95, True), (-95, False), (-95, True)], "mended"),  # the slow one failed by chance
        ([(-95, False), (-95, False)], "bounded"),
    ],
)
def test_a_failed_bridge_gets_one_more_try_where_the_verdict_rests_on_it(bridges, verdict):
    ledger, paces = ledger_of([-95], {}, [0]), []

    def weighed(number, count, slowness):
        paces.append(slowness)
        yield from ()
        return bridge_of(*bridges[len(paces) - 1])

    ledger.found.weighed = weighed
    assert (verdict_of(ledger), paces) == (verdict, [1, 4, 4][: len(bridges)])


def test_lighter_basins_are_not_weighed_again_while_the_heaviest_stays_in_doubt():
    ledger, slow = ledger_of([-94, -95, -96], {}, [3]), []

    def weighed(number, count, slowness):
        slow.extend([number] * (slowness > 1))
        yield from ()
        return bridge_of(-110, False)

    ledger.found.weighed = weighed
    assert (verdict_of(ledger), slow) == ("flagged", [0])


def test_a_huge_error_of_the_run_does_not_let_a_far_lower_mass_replace_it():
    assert not ledger_of([-107], {0: (-107, True)}, [0], run_error=4.0).is_complete()
    assert ledger_of([-101], {0: (-101, True)}, [0], run_error=4.0).is_complete()


def test_a_deep_network_gets_the_missed_mass_but_no_pass(monkeypatch):
    """Only a few climbers in a thousand reach its best basin, so the run is made to lack others."""

    def lowered(*arguments):
        outcome = smc_outcome(*arguments)
        return dataclasses.replace(outcome, log_evidence=outcome.log_evidence - 10)

    monkeypatch.setattr("bnnz._backends.evidence.smc.settings.smc_outcome", lowered)
    result = fit(bnnz.MLP((2, 2)), *EASY, backend=QUICK)
    assert result.log_evidence > result.diagnostics["annealed_log_evidence"] + 3
    assert "lower bound" in failed(result)["modes"]


def test_a_mended_run_is_saved_and_resumed_as_any_other(mended, tmp_path, monkeypatch):
    mended.save(tmp_path / "net.bnnz")
    assert_identical(bnnz.load(tmp_path / "net.bnnz"), mended)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bridge, "forward_replicates", interrupt)
        fit(NET, *HARD, backend=QUICK, checkpoint=tmp_path / "run")
    assert_identical(fit(NET, *HARD, backend=QUICK, checkpoint=tmp_path / "run"), mended)


def test_a_nested_run_that_missed_it_is_flagged_and_keeps_its_figure(mended):
    result = fit(NET, *HARD, backend=bnnz.Nested(num_live=100))
    assert "backend='smc'" in failed(result)["modes"]
    assert result.log_evidence == pytest.approx(result.retemper(1.0).log_evidence)
    assert result.log_evidence < mended.log_evidence - 5


def test_a_linear_model_has_no_mirror_images(monkeypatch):
    monkeypatch.setattr(account, "_ROUGH", 0.0)
    problem = Conjugate(num_weights=32)
    prior, noise = bnnz.NormalPrior(), bnnz.Regression(noise_scale=problem.noise_sd)
    net = bnnz.MLP((), prior=prior, likelihood=noise)
    result = fit(net, problem.x, problem.y, backend=QUICK, standardize=False)
    covariance = problem.x @ problem.x.T + 1 + problem.noise_sd**2 * np.eye(len(problem.y))
    assert "annealed_log_evidence" in result.diagnostics
    assert_evidence(result, stats.multivariate_normal(cov=covariance).logpdf(problem.y), most=0.1)


@pytest.mark.parametrize("reach", [cells._REACH, 1e6], ids=["outlined", "outlined too widely"])
def test_a_users_model_gets_the_mass_but_no_pass(reach, monkeypatch):
    """A spike on a slab, with 91% of the mass. Its mirror images, were there any, are unknown."""
    monkeypatch.setattr(cells, "_REACH", reach)

    def spike_and_slab(theta, x):
        spike, slab = (dist.Normal(0, sd).log_prob(theta).sum() for sd in x)
        return jnp.logaddexp(np.log(0.5) + spike, np.log(0.5) + slab)

    sds = np.array([0.05, 0.4])
    parts = 32 * stats.norm.logpdf(0, 0, np.hypot(1, sds)) + np.log(0.5)
    result = fit_function(spike_and_slab, "smc", 32, x=tuple(sds))
    assert result.diagnostics["annealed_log_evidence"] == pytest.approx(parts[1], abs=0.2)
    assert_evidence(result, special.logsumexp(parts), most=0.2)
    assert "lower bound" in failed(result)["modes"]
    in_spike = np.mean(result.draws["theta"].std(axis=1) < 0.15)
    assert in_spike == pytest.approx(special.softmax(parts)[0], abs=0.04)


def test_a_light_basin_that_was_never_met_may_have_many_images():
    """Sixteen spikes, which differ in four signs, hold twice the slab's mass between them."""

    def spikes_and_slab(theta, x):
        left, right = (dist.Normal(centre, 0.05).log_prob(theta[:4]) for centre in (-x[1], x[1]))
        spikes = jnp.logaddexp(left, right).sum() + dist.Normal(0, 0.05).log_prob(theta[4:]).sum()
        return jnp.logaddexp(x[0] + spikes, dist.Normal(0, 0.4).log_prob(theta).sum())

    spike = stats.norm.logpdf([0.26] * 4 + [0] * 28, 0, np.hypot(1, 0.05)).sum()
    slab = 32 * stats.norm.logpdf(0, 0, np.hypot(1, 0.4))
    result = fit_function(spikes_and_slab, "smc", 32, x=(slab - spike + np.log(2 / 16), 0.26))
    assert "lower bound" in failed(result)["modes"]
