"""Rank models by their evidence."""

import html
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bnnz._backends.base import Backend, as_backend, traits_of
from bnnz._core import records
from bnnz._core.errors import SamplingError, SamplingWarning, require_positive, warn
from bnnz._diagnostics import ranking
from bnnz._diagnostics.report import Check, Report, without_math
from bnnz._results.comparable import require_comparable
from bnnz._results.ensemble import Ensemble
from bnnz._running.job import Job, make_job, sharing_inputs
from bnnz._running.many import Results, checks_of, run_many, warning_of
from bnnz._running.pool.scheduler import about_job
from bnnz._studies.held_out import require_test
from bnnz._studies.refinement import refined

_BRIEF = ("dimension", "log_evidence", "log_evidence_error", "weight", "weight_error")
BOUNDS = ["lower_bound", "upper_bound"]


class Comparison:
    """Models ranked by their evidence, as returned by `compare` or `compare_widths`.

    Attributes:
        table: One row for each model, the best first, indexed by name or by width.
        results: The result of each model, by name, as `fit_many` returns them.
    """

    def __init__(self, table: pd.DataFrame, results: Results, checks: tuple[Check, ...]) -> None:
        self.table, self.results, self._checks = table, results, checks

    def ensemble(self, *, weights: Any = "evidence", prior: Any = None) -> Ensemble:
        """Return an `Ensemble` of all the models that gave a result.

        `weights` and `prior` are as for `Ensemble`.
        """

        def of_members(numbers: Any) -> Any:
            if not hasattr(numbers, "keys"):
                return numbers
            return {k: v for k, v in dict(numbers).items() if k not in self.results.failures}

        return Ensemble(self.results, weights=of_members(weights), prior=of_members(prior))

    def diagnose(self) -> Report:
        """Report whether the best model leads significantly, and every run passed its checks."""
        return Report(self._checks, "comparison")

    def __repr__(self) -> str:
        lines = [textwrap.fill(line, 100) for line in self._verdict().splitlines()]
        return "\n".join([self._brief().to_string(), *lines])

    def _repr_html_(self) -> str:
        lines = [f"<p>{html.escape(line)}</p>" for line in self._verdict().splitlines()]
        return without_math(self._brief().to_html() + "".join(lines))

    def _brief(self) -> pd.DataFrame:
        extra = self.table.columns.intersection([*BOUNDS, "effort", "mse", "cross_entropy"])
        columns = [*_BRIEF, *extra, "ok"]
        return self.table[columns].round(3).rename_axis(None)

    def _verdict(self) -> str:
        return self.diagnose().failures or self._checks[0].finding


def compare(
    models: Mapping[Any, Callable[..., Any]],
    x: Any,
    y: Any,
    *,
    backend: Backend | str = "nested",
    test: tuple[Any, Any] | None = None,
    seed: int = 0,
    standardize: bool | None = None,
    directory: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool = True,
    time_limit: float | None = None,
    allow_nan: bool = False,
    sample_weight: Any = None,
) -> Comparison:
    """Fit several models to the same data, and rank them by evidence (marginal likelihood).

    Args:
        models: A dict that maps names to networks or to your own models.
        x, y, seed, standardize, allow_nan, sample_weight: As for `fit`.
        backend: A backend that estimates the evidence: "nested", "smc" or "polychord", or an
            instance of `Nested`, `SMC` or `PolyChord`.
        test: Held-out data `(x, y)` on which to score each model. It does not affect the ranking.
        directory, executor, progress: As for `fit_many`.
        time_limit: The number of seconds to spend on deciding which model is best. After one fit of
            each model, the leader and the models that could overtake it are fitted again with more
            effort, for as long as another round is expected to end in time. The result then depends
            on the speed of the machine.

    Returns:
        An object with `table`, `results`, `ensemble()` and `diagnose()`. The table has the columns
        `dimension`, `log_evidence` and `log_evidence_error`. `weight` is the model's posterior
        probability, and `weight_error` is its standard deviation due to the errors of the
        evidences. `probability_best` is the probability that the model's evidence is the highest.
        `within_noise` is true if another model is within two combined standard errors. `SMC` adds
        `lower_bound` and `upper_bound`. A time limit adds `effort`, as a multiple of the first
        fit's effort, and `test` adds the scores. The last columns are `backend`, `seed`, `ok`,
        `warning` and `seconds`. A model that gave no result comes last, with its error message in
        `warning`.

    Raises:
        SamplingError: If no model gave a result.

    Warns:
        SamplingWarning: If the errors or the bounds leave it uncertain which model is best, or if a
            run failed a check or gave no result.

    Examples:
        >>> import bnnz
        >>> train, test = bnnz.datasets.boston(split=7)
        >>> nets = {"fixed noise": bnnz.MLP((), likelihood=bnnz.Regression(noise_scale=1.0))}
        >>> nets["learned noise"] = bnnz.MLP(())
        >>> ranking = bnnz.compare(nets, *train, backend="smc", progress=False)
        >>> ranking.table.index[0]
        'learned noise'
    """
    if not isinstance(models, Mapping):
        raise TypeError(
            f"models must be a dict of models by name, such as {{'small': MLP((2,))}}, not "
            f"{type(models).__name__}."
        )
    if not models:
        raise ValueError("models is empty. Give one or more models.")
    if not traits_of(settings := as_backend(backend)).gives_evidence:
        raise ValueError(
            f"{records.name_of(settings)} gives no evidence estimate. Use backend='nested' or "
            "'smc', or average the results of fit_many with Ensemble(results, weights='equal')."
        )
    require_positive("time_limit", time_limit, optional=True)
    jobs = {}
    seen: dict[Any, Any] = {}
    for name, model in models.items():
        with about_job(name):
            job = make_job(
                model,
                x,
                y,
                backend=settings,
                seed=seed,
                standardize=standardize,
                allow_nan=allow_nan,
                sample_weight=sample_weight,
            )
            jobs[name] = sharing_inputs(job, seen)
            if test is not None:
                require_test(test, jobs[name])
    require_comparable("Models", jobs)

    def run(some: Mapping[Any, Job]) -> Results:
        return run_many(some, directory, executor, "Compare", progress)

    results, efforts = refined(jobs, run, time_limit, directory) if time_limit else (run(jobs), {})
    if not results:
        name, error = next(iter(results.failures.items()))
        raise SamplingError(f"No model gave a result. In {name!r}: {error}") from error
    table = tabulate(jobs, results, efforts, test)
    finished = table.iloc[: len(results)]
    bounds = finished.reindex(columns=BOUNDS).to_numpy().T
    noise = ranking.REPEATED_NOISE if max(efforts.values(), default=1) > 1 else ranking.NOISE
    values, errors = _evidences(table)
    checks = (ranking.check_ranking(list(finished.index), values, errors, bounds, noise),)
    comparison = Comparison(table, results, checks + checks_of(results))
    if failures := comparison.diagnose().failures:
        warn(failures, SamplingWarning)
    return comparison


def tabulate(
    jobs: dict[Any, Job], results: Results, efforts: dict[Any, int], test: tuple[Any, Any] | None
) -> pd.DataFrame:
    """The table of a `Comparison`."""
    rows = []
    for name, job in jobs.items():
        row: dict[str, Any] = {"dimension": job.target.dimension}
        seed = job.seed
        if name in results:
            result = results[name]
            seed = result.seed
            row["log_evidence"] = result.log_evidence
            row["log_evidence_error"] = result.log_evidence_error
            row |= dict(zip(BOUNDS, result.log_evidence_bounds or (), strict=False))
            row |= {"effort": efforts[name]} if efforts else {}
            row |= {} if test is None else result.score(*test)
        warning = warning_of(results, name)
        row |= {"backend": records.name_of(job.backend).lower(), "seed": seed}
        rows.append(
            row | {"ok": not warning, "warning": warning, "seconds": results.seconds.get(name)}
        )
    fullest = max(rows, key=len)
    table = pd.DataFrame(
        rows, pd.Index(list(jobs), name="name", tupleize_cols=False), list(fullest)
    )
    table = table.sort_values("log_evidence", ascending=False, kind="stable")
    for place, (name, column) in enumerate(
        ranking.model_weights(*_evidences(table)).items(), start=3
    ):
        blank = False if column.dtype == bool else np.nan
        table.insert(place, name, np.pad(column, (0, len(results.failures)), constant_values=blank))
    return table


def _evidences(table: pd.DataFrame) -> np.ndarray:
    return table[["log_evidence", "log_evidence_error"]].dropna().to_numpy().T
