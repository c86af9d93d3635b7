"""Do a cross-validated temperature, and an inferred one, land where a sweep on test rows is best?

It needs scikit-learn. Stop it at any time, and run it again to resume.
"""

import warnings

import numpy as np

import bnnz
from small_cold_posteriors import HE, digits

TEMPERATURES = [0.01, 0.1, 1]
BACKEND = bnnz.MCLMC(num_chains=4, thinning=100)


def settings() -> dict[str, tuple]:
    """A network, its training rows and its test rows, by name."""

    def network(hidden: tuple[int, ...], prior: bnnz.NormalPrior, count: int) -> bnnz.MLP:
        return bnnz.MLP(
            hidden, activation="relu", prior=prior, likelihood=bnnz.Classification(count)
        )

    return {
        "teacher": (network((10, 10), HE, 3), *bnnz.datasets.teacher()),
        "digits": (network((32, 32), bnnz.NormalPrior(), 10), *next(digits())),
    }


def main() -> None:
    warnings.simplefilter("ignore", bnnz.SamplingWarning)  # the tables have the verdicts
    for name, (network, train, test) in settings().items():
        options = {"temperatures": TEMPERATURES, "standardize": False, "directory": f"runs/{name}"}
        choice = bnnz.choose_temperature(network, *train, backend=BACKEND, **options)
        swept = bnnz.sweep(network, *train, test=test, backends=[BACKEND], **options)
        print(f"\n{name}\n{choice}\nOn the test rows:")
        print(swept[["temperature", "log_density", "ok"]].round(3).to_string(index=False))
        for tempering, site in [("full", "temperature"), ("prior", "prior_temperature")]:
            model = bnnz.InferredTemperature(network, tempering=tempering)
            result = bnnz.fit(model, *train, backend=BACKEND, standardize=False)
            lower, median, upper = np.quantile(result.draws[site], [0.05, 0.5, 0.95])
            print(
                f"Inferred {site}: {median:.2g}, from {lower:.2g} to {upper:.2g}. Test log density "
                f"{result.score(*test)['log_density']:.3f}. Passed: {result.diagnose().ok}",
                flush=True,
            )


if __name__ == "__main__":
    main()
