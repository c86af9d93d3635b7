"""The two sweeps, and an experiment for each hypothesis. Each gives a table."""

import math

import numpy as np
import pandas as pd

import bnnz
from cold.presets import Preset
from cold.runs import Run, Study, optimised, sampled

HE = bnnz.NormalPrior(weight_scale=2**0.5, bias_scale=0.05, fan_in=True)
PRIORS = {
    "N(0, 1)": bnnz.NormalPrior(),
    "Fan-in scaled": HE,
    "Laplace, sd 1": bnnz.LaplacePrior(weight_scale=0.5**0.5, bias_scale=0.5**0.5),
    "Student-t, sd 1": bnnz.StudentTPrior(df=3, weight_scale=3**-0.5, bias_scale=3**-0.5),
}


def cifar10(study: Study, preset: Preset) -> pd.DataFrame:
    """The ResNet's test scores against temperature."""
    return study.table({"SGHMC": sampled(preset.cifar10), "MAP": optimised(preset.cifar10)})


def imdb(study: Study, preset: Preset) -> pd.DataFrame:
    """The same for the CNN-LSTM."""
    return study.table({"SGHMC": sampled(preset.imdb), "MAP": optimised(preset.imdb)})


def simulation(study: Study, preset: Preset) -> pd.DataFrame:
    """1. Are the dynamics simulated badly? Leave out the preconditioner, the cycles, or both."""
    problem = preset.hypotheses.but(temperatures=(1,))
    return study.table(
        {
            "Both": sampled(problem),
            "Cycles": sampled(problem, preconditioner="none"),
            "Preconditioner": sampled(problem, schedule="constant"),
            "Neither": sampled(problem, preconditioner="none", schedule="constant"),
        }
    )


def bias(study: Study, preset: Preset) -> pd.DataFrame:
    """2. Does the lack of an accept step matter? Compare with HMC, where the model is true."""
    draws, classes = preset.teacher_draws, bnnz.Classification(3)
    paper = {"momentum_decay": 0.9, "batch_size": 32, "cycle_length": 400, "num_chains": 2}
    backends = {
        "SGHMC": preset.hypotheses.sghmc(num_cycles=draws, **paper),
        "HMC": bnnz.HMC(num_chains=2, num_draws=5 * draws, num_warmup=500, num_leapfrog=100),
    }
    jobs, tests = {}, {}
    for depth in (1, 2, 3):
        network = bnnz.MLP((10,) * depth, activation="relu", prior=HE, likelihood=classes)
        for seed in range(preset.num_teachers):
            (x, y), tests[depth, seed] = bnnz.datasets.teacher(network.hidden, seed=seed)
            for label, backend in backends.items():
                for level in preset.hypotheses.temperatures:
                    jobs[depth, seed, label, level] = dict(
                        model=network,
                        x=x,
                        y=y,
                        backend=backend,
                        temperature=level,
                        seed=seed,
                        standardize=False,
                    )
    results = study.fit_all(jobs)
    return pd.DataFrame(
        dict(zip(("layers", "seed", "backend", "temperature"), name, strict=True))
        | {"tempering": "full", **result.score(*tests[name[:2]]), "ok": result.diagnose().ok}
        for name, result in results.items()
    )


def batches(study: Study, preset: Preset) -> pd.DataFrame:
    """3. Is it the noise of minibatches? Change their size, for as many steps."""
    problem, series = preset.hypotheses, {}
    for size in preset.batch_sizes:
        epochs = problem.epochs_per_cycle * size / problem.batch_size
        series[f"Batch {size}"] = sampled(problem.but(batch_size=size, epochs_per_cycle=epochs))
    return study.table(series)


def draws(study: Study, preset: Preset) -> pd.DataFrame:
    """4. Does T = 1 only need more draws? Score the runs by their last few draws."""
    problem = preset.hypotheses.but(num_draws=preset.most_draws)
    runs = sampled(problem.but(temperatures=(1, preset.cold)))
    study.results(runs)
    rows = []
    for run in runs:
        result, total = study.result(run), run.problem.num_draws
        for count in np.unique(np.geomspace(1, total, 6).round().astype(int)):
            scores = result.score(*study.data(problem)[1], draws=slice(-count, None))
            rows.append({"temperature": run.temperature, "seed": run.seed, "draws": count} | scores)
    return pd.DataFrame(rows)


def likelihood(study: Study, preset: Preset) -> pd.DataFrame:
    """5. Is it that batch norm and augmentation are no true likelihood? Do without them."""
    problem = preset.hypotheses
    return study.table(
        {
            "Dirty: batch norm, augmentation": sampled(problem),
            "Clean: FRN, no augmentation": sampled(problem.with_network(norm="frn", augment=False)),
        }
    )


def priors(study: Study, preset: Preset) -> pd.DataFrame:
    """6. Is it the prior? Change its family and scale, and temper it and the likelihood apart."""
    ends = preset.hypotheses.but(temperatures=(1, preset.cold))
    series = {name: sampled(ends.with_network(prior=prior)) for name, prior in PRIORS.items()}
    series |= {f"{part.title()} alone": sampled(ends, part) for part in ("likelihood", "prior")}
    return study.table(series)


def starts(study: Study, preset: Preset) -> pd.DataFrame:
    """7. Does sampling lose what SGD's usual start gives? Run SGD from posterior draws."""
    problem = preset.hypotheses
    warm = sampled(problem.but(temperatures=(1,)))
    from_draws = [Run(problem, problem.sgd(), math.nan, run.seed, start=run) for run in warm]
    return study.table({"Usual start": optimised(problem), "From a draw at T = 1": from_draws})


EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (cifar10, imdb, simulation, bias, batches, draws, likelihood, priors, starts)
}
