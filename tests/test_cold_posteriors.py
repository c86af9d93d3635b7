"""The examples' studies: backends agree on a network, and cold posteriors help where expected."""

import numpy as np
import pytest

from examples import small_cold_posteriors, temperature_sweep

# These runs are judged by their scores. Their verdicts are in docs/reference/benchmarks.md.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")]


def test_backends_agree_on_boston_along_a_likelihood_sweep():
    table = temperature_sweep.run_sweep().dropna(subset="temperature")
    spread = table.groupby("temperature")["mse"].agg(np.ptp)
    assert len(spread) == 5
    assert (spread <= 0.015).all()


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("Teacher, the true prior", 1),
        ("Teacher, curated labels", 0.25),
        ("Digits, N(0, 1) prior", 0.01),
        ("Digits, He prior", 1),
    ],
)
def test_best_temperature_of_the_small_settings(name, best):
    table = small_cold_posteriors.run_setting(name)
    assert table.groupby("temperature")["cross_entropy"].mean().idxmin() == best
