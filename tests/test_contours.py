"""The quadrature and the insertion test, on exact nested runs that need no sampler."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bnnz._diagnostics import evidence
from bnnz._diagnostics.contours import Contours

# The likelihood at enclosed prior mass X is exp(-X / WIDTH), so Z is WIDTH.
WIDTH = 1e-5


def exact_run(rng, num_live=200, batch=50, reach=1.0):
    """With `reach` below 1, new points miss the innermost prior mass, as a sticky sampler's do."""
    mass, birth = rng.uniform(size=num_live), np.full(num_live, np.nan)
    dead = []
    while mass.max() > WIDTH * 1e-3:
        dying = np.argsort(-mass)[:batch]
        dead.append((mass[dying], birth[dying]))
        contour = mass[dying].min()
        mass[dying], birth[dying] = contour * rng.uniform(1 - reach, 1, batch), contour
    mass, birth = map(np.concatenate, zip(*dead, (mass, birth), strict=True))
    order = np.argsort(-mass)
    return Contours(-mass[order] / WIDTH, -birth[order] / WIDTH)


@pytest.mark.parametrize("batch", [10, 50, 150])
def test_evidence_and_its_error_are_calibrated(batch):
    rng = np.random.default_rng(0)
    runs = [exact_run(rng, batch=batch) for _ in range(200)]
    errors = np.array([run.error() for run in runs])
    scores = ([run.integrate()[0] for run in runs] - np.log(WIDTH)) / errors
    assert abs(scores.mean()) < 3 / 200**0.5
    assert scores.std() == pytest.approx(1, abs=3 / 400**0.5)


def test_error_of_the_mean_log_likelihood_is_calibrated():
    rng = np.random.default_rng(0)
    runs = [exact_run(rng) for _ in range(200)]
    scores = [(run.integrate()[1] @ run.death + 1) / run.mean_error() for run in runs]
    assert np.std(scores) == pytest.approx(1, abs=3 / 400**0.5)


def test_kl_divergence():
    run = exact_run(np.random.default_rng(0), num_live=2000, batch=200)
    log_evidence, weights = run.integrate()
    divergence = evidence.kl_divergence(run.death, weights, log_evidence)
    assert divergence == pytest.approx(-np.log(WIDTH) - 1, abs=3 * run.error())


def test_insertion_test_is_uniform_on_exact_runs_and_flags_sticky_ones():
    rng = np.random.default_rng(0)
    p_values = [exact_run(rng).insertion_p_value() for _ in range(100)]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3
    sticky = exact_run(rng, reach=0.5).insertion_p_value()
    assert not evidence.check_insertion(sticky, "").ok


@given(st.integers(0, 2**32 - 1), st.integers(4, 40), st.floats(-1e6, 1e6))
def test_widths_sum_to_one_and_a_shift_moves_log_evidence(seed, num_live, shift):
    run = exact_run(np.random.default_rng(seed), num_live, num_live // 4)
    shifted = Contours(run.death + shift, run.birth + shift)
    assert np.exp(run.log_width).sum() == pytest.approx(1)
    assert shifted.integrate()[0] - run.integrate()[0] == pytest.approx(shift, abs=1e-3)


def test_replicate_check_flags_scatter_beyond_the_ideal():
    noise = np.random.default_rng(0).normal(size=8)
    assert evidence.check_replicates(0.3 * noise, 0.3 / 8**0.5, "").ok
    assert not evidence.check_replicates(3.0 * noise, 0.3 / 8**0.5, "").ok


def test_a_mergers_shortfall_is_zero_for_sound_runs_and_large_if_a_mode_is_lost():
    sound = np.random.default_rng(0).normal(0, 0.7, 400)
    # The sample variance has an error of 0.035, of which half counts.
    assert evidence.shortfall(sound, sound.mean(), 0.7 / 20) < 3 * 0.0175
    lost = np.array([-8.0, -8.0, -8.0, 0.0])
    assert evidence.shortfall(lost, lost.mean(), 0.3) == pytest.approx(
        6 - np.log(4) - 0.135, abs=0.01
    )
