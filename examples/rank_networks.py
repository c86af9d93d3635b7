"""Rank networks on Boston housing by their evidence, which never sees the test half."""

import argparse

import pandas as pd
from scipy.special import softmax

import bnnz

FIXED = {"prior": bnnz.NormalPrior(), "likelihood": bnnz.Regression(noise_scale=1.0)}
NETWORKS = {
    "linear, layer prior": bnnz.MLP(()),
    "(2,) relu, fixed prior": bnnz.MLP((2,), activation="relu", **FIXED),
    "(2,) tanh, single prior": bnnz.MLP((2,), prior=bnnz.HierarchicalPrior("single")),
    "(2,) tanh, layer prior": bnnz.MLP((2,)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="smc", choices=["smc", "nested", "polychord"])
    parser.add_argument("--split", default=7, type=int, choices=range(1, 11))
    arguments = parser.parse_args()
    train, test = bnnz.datasets.boston(split=arguments.split)

    rows = {}
    for name, network in NETWORKS.items():
        print(name, flush=True)
        posterior = bnnz.fit(network, *train, backend=arguments.backend)
        rows[name] = {
            "dimension": posterior.dimension,
            "log Z": posterior.log_evidence,
            "error": posterior.log_evidence_error,
            "test loss": posterior.score(*test)["mse"],
            "verdict": "ok" if posterior.diagnose().ok else "FLAGGED",
        }

    table = pd.DataFrame.from_dict(rows, orient="index").sort_values("log Z", ascending=False)
    table.insert(3, "weight", [f"{weight:.3g}" for weight in softmax(table["log Z"])])
    print(f"\nBoston housing, split {arguments.split}. The test loss is the whitened MSE.")
    print(table.round({"log Z": 2, "error": 2, "test loss": 3}).to_string())


if __name__ == "__main__":
    main()
