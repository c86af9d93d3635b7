"""Four small classification problems, two with a cold posterior effect and two without.

Each is swept with SGHMC at its default settings. The digits come from scikit-learn.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib import pyplot
from sklearn.datasets import load_digits

import bnnz

Split = tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

TEMPERATURES = (1, 0.25, 0.01)
HE = bnnz.NormalPrior(weight_scale=2**0.5, bias_scale=0.05, fan_in=True)


def teachers(num_votes: int) -> Iterator[Split]:
    """Data from six networks drawn from the He prior. A row is kept if all its votes agree."""
    for seed in range(6):
        yield bnnz.datasets.teacher((10, 10), num_votes=num_votes, seed=seed)


def digits() -> Iterator[Split]:
    x, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [300])
    yield (x[train] / 16, y[train]), (x[test] / 16, y[test])


SETTINGS = {
    "Teacher, the true prior": (lambda: teachers(1), (10, 10), 3, HE, "full"),
    "Teacher, curated labels": (lambda: teachers(4), (10, 10), 3, HE, "likelihood"),
    "Digits, N(0, 1) prior": (digits, (32, 32), 10, bnnz.NormalPrior(), "full"),
    "Digits, He prior": (digits, (32, 32), 10, HE, "full"),
}


def run_setting(name: str) -> pd.DataFrame:
    """The sweeps of one setting. Each of its data sets stands as one seed."""
    splits, hidden, num_classes, prior, tempering = SETTINGS[name]
    likelihood = bnnz.Classification(num_classes)
    network = bnnz.MLP(hidden, activation="relu", prior=prior, likelihood=likelihood)
    return pd.concat(
        bnnz.sweep(
            network,
            *train,
            test=test,
            temperatures=TEMPERATURES,
            tempering=tempering,
            seeds=[seed],
            standardize=False,
        )
        for seed, (train, test) in enumerate(splits())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="small_cold_posteriors.png")
    figure_path = parser.parse_args().figure
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 6.5), layout="constrained")
    for name, ax in zip(SETTINGS, axes.flat, strict=True):
        table = run_setting(name)
        print(name, table.groupby("temperature")[["cross_entropy", "ok"]].mean().T, sep="\n")
        bnnz.plot.sweep(table, score="cross_entropy", ax=ax).set_title(name)
    figure.savefig(figure_path)


if __name__ == "__main__":
    main()
