"""The verdict on the predictions, its remedies, and the notice of a long run."""

import itertools

import numpy as np
import pytest

import bnnz
from bnnz._diagnostics import settling, thermometers
from bnnz._diagnostics.report import Check, Report
from bnnz._running import notice
from tests.problems import Conjugate, failed, fit

EFFORT = settling.Effort(4, "num_draws", 100)
RNG = np.random.default_rng(0)
X = RNG.uniform(-3, 3, 100)
Y = np.sin(3 * X) + 0.05 * RNG.normal(size=100)
NETWORK = bnnz.MLP((16,), likelihood=bnnz.Regression(noise_rate=1e-4))


def judged(means, variances=1.0):
    found = settling.differences(means, variances * np.ones(means.shape), False)
    return settling.check(found, EFFORT)


def test_the_gap_between_chains_is_the_rms_over_all_halvings():
    means = RNG.normal(size=(4, 10, 5))
    sd = np.sqrt(means.var(axis=(0, 1)) + 1)
    chains = means.mean(axis=1) / sd
    halves = [list(half) for half in itertools.combinations(range(4), 2)]
    squares = [(chains[h].mean(0) - np.delete(chains, h, 0).mean(0)) ** 2 for h in halves]
    found = settling.differences(means, np.ones(means.shape), True)
    assert found.between_chains == pytest.approx(np.sqrt(np.mean(squares)))


def test_the_remedy_fits_the_fault():
    noise = RNG.normal(size=(4, 100, 50))
    assert judged(noise).ok
    apart = judged(noise + 3 * RNG.normal(size=(4, 1, 50)))
    drifting = judged(noise + np.linspace(0, 4, 100)[:, None])
    narrowing = judged(0 * noise, np.linspace(3, 0.1, 100)[:, None])
    assert (apart.ok, drifting.ok, narrowing.ok) == (False, False, False)
    assert "num_chains=" in apart.remedy
    assert all("start=result and num_draws=" in c.remedy for c in (drifting, narrowing))


@pytest.mark.parametrize(("reading", "remedy"), [(2.0, "cool"), (0.5, "warm")])
def test_a_thermometers_remedy_has_its_direction(reading, remedy):
    readings = reading * RNG.chisquare(500, (2, 50, 1)) / 500
    table = thermometers.tabulate({"w": 500}, np.ones(50), np.ones(50, bool), readings, readings)
    checks = thermometers.summarise(table, "cool", "warm")[1]
    assert {(check.ok, check.remedy) for check in checks} == {(False, remedy)}


def test_a_good_run_of_a_network_passes_and_a_starved_one_fails():
    good = fit(NETWORK, X, Y, backend="mclmc")
    grid = np.linspace(-2.9, 2.9, 100)
    assert np.std(good.predict(grid).mean - np.sin(3 * grid)) < 0.05
    low_effort = bnnz.MCLMC(num_draws=20, thinning=10)
    with pytest.warns(bnnz.SamplingWarning, match="predictions"):
        result = fit(NETWORK, X, Y, backend=low_effort)
    assert not result.diagnose().predictions_settled
    assert "times" in failed(result)["predictions"]


def test_unmixed_chains_spare_settled_predictions_but_a_nan_does_not():
    unmixed, nan = Check("r_hat", False, 2, "", "", True), Check("nan", False, 1, "", "")
    settled = Check("predictions", True, 0.1, "", "")
    report = Report((unmixed, settled))
    assert (report.ok, report.posterior_exact, report.predictions_settled) == (False, False, True)
    assert "predictions have settled" in report.failures
    assert not Report((unmixed,)).predictions_settled
    assert not Report((nan, settled)).predictions_settled


def test_a_long_run_is_announced_once_and_a_quick_one_never(recwarn):
    for seconds, expected in ((300, 0), (7 * 3600, 1)):
        now = [0.0]
        watch = notice.Notice("Nested", "Try this.", lambda now=now: now[0])
        for now[0] in np.arange(0, 20, 0.2):
            watch(max(0, now[0] - 6) / seconds)
        assert len(recwarn) == expected
    assert str(recwarn[0].message).endswith("Nested will take about 7 hours more. Try this.")


def test_fit_gives_the_notice_without_a_progress_bar(monkeypatch):
    for name in ("_FIRST_LOOK", "_LEAST_WATCH", "_LONG"):
        monkeypatch.setattr(notice, name, 0.0)
    with pytest.warns(UserWarning, match="HMC will take about .* backend='mclmc'"):
        Conjugate().fit("hmc")
