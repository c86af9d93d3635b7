"""Test loss against the likelihood's temperature on Boston housing, for three samplers."""

import argparse

import pandas as pd
from matplotlib import pyplot

import bnnz

NETWORK = bnnz.MLP((2,))


def run_sweep(seeds: tuple[int, ...] = (0, 1)) -> pd.DataFrame:
    train, test = bnnz.datasets.boston(split=7)
    return bnnz.sweep(
        NETWORK,
        *train,
        test=test,
        temperatures=[0.03, 0.1, 0.3, 1, 3],
        tempering="likelihood",
        backends=["nested", "hmc", "sghmc", "map"],
        seeds=seeds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="temperature_sweep.png")
    figure_path = parser.parse_args().figure
    table = run_sweep()
    print(table.groupby(["backend", "temperature"], dropna=False)[["mse", "ok", "seconds"]].mean())
    train, _ = bnnz.datasets.boston(split=7)
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    bnnz.plot.sweep(table, score="mse", ax=left)
    bnnz.plot.thermometers(bnnz.fit(NETWORK, *train, backend="sghmc"), ax=right)
    figure.savefig(figure_path)


if __name__ == "__main__":
    main()
