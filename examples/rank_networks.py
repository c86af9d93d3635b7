"""Rank networks on Boston housing by their evidence, which never sees the test half."""

import argparse

import bnnz

FIXED = {"prior": bnnz.NormalPrior(), "likelihood": bnnz.Regression(noise_scale=1.0)}
NETWORKS = {
    "(2,) tanh, layer prior": bnnz.MLP((2,)),
    "(2,) tanh, single prior": bnnz.MLP((2,), prior=bnnz.HierarchicalPrior("single")),
    "(2,) relu, fixed prior": bnnz.MLP((2,), activation="relu", **FIXED),
    "linear, layer prior": bnnz.MLP(()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="smc", choices=["smc", "nested", "polychord"])
    parser.add_argument("--split", default=7, type=int, choices=range(1, 11))
    arguments = parser.parse_args()
    train, test = bnnz.datasets.boston(split=arguments.split)
    ranking = bnnz.compare(NETWORKS, *train, backend=arguments.backend, test=test)
    print(f"\nBoston housing, split {arguments.split}. mse is the test loss of the standardised y.")
    print(ranking)


if __name__ == "__main__":
    main()
