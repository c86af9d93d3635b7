"""The automatic estimators on real tables, beside CatBoost, BART and a linear model.

docs/reference/benchmarks.md has the method and the current figures. Each fit has a new process and
one core, so its CPU time includes compilation. Rows are kept as they come: run it again to resume.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from studies import real_tables, table_peers
from studies.real_tables import SOURCES, Split
from studies.records import Row, collect, timed

HALVES = {"reported": real_tables.REPORTED, "tuning": real_tables.TUNING}
METHODS = ("bnnz", "catboost", "bart", "linear")
LEVELS = (np.arange(200) + 0.5) / 200  # of the quantiles from which the CRPS is computed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--records", type=Path, default=Path("build/benchmarks/tables.jsonl"))
    arguments = parser.parse_args()
    jobs = [
        {"table": table, "method": method}
        for table, source in HALVES[arguments.half].items()
        for method in arguments.methods
        if not (source.has_classes and method == "bart")
    ]
    runs = collect(arguments.records, _measure, jobs, cores=1)
    runs.to_csv(arguments.records.with_suffix(".csv"), index=False, float_format="%.5g")
    for figure, best in {"log_density": "max", "crps": "min", "rmse": "min"}.items():
        _show(figure, runs.pivot_table(figure, "table", "method", best, sort=False))
    likeliest = runs.loc[runs.groupby(["table", "method"], sort=False)["log_density"].idxmax()]
    for figure in ("coverage_90", "cpu_seconds"):
        _show(figure, likeliest.pivot_table(figure, "table", "method", sort=False))


def _show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format)}")


def _measure(table: str, method: str) -> list[Row]:
    data = real_tables.read_split(table)
    with warnings.catch_warnings(action="ignore"):  # the verdict is recorded
        if SOURCES[table].has_classes:
            return [timed(lambda: _classify(method, data))]
        if method == "bnnz":
            return [timed(lambda: _regress(data))]
        offsets = [None, *[_log_offset(data)] * bool(min(data.y.min(), data.y_test.min()) >= 0)]
        return [timed(lambda c=c: _regress_by_peer(method, data, c)) for c in offsets]


def _classify(method: str, data: Split) -> Row:
    verdict = {}
    if method == "bnnz":
        from bnnz.sklearn import AutoBNNClassifier

        model = AutoBNNClassifier().fit(data.x, data.y)
        probabilities = model.predict_proba(data.x_test)
        verdict = {"passed": model.result_.diagnose().ok}
    else:
        probabilities = getattr(table_peers, f"{method}_classes")(*data[:3])
    is_true = data.y_test[:, None] == np.unique(data.y)
    return {"log_density": np.log(probabilities[is_true]).mean(), **verdict}


def _regress(data: Split) -> Row:
    from bnnz.sklearn import AutoBNNRegressor

    result = AutoBNNRegressor().fit(data.x, data.y).result_
    prediction = result.predict(data.x_test)
    quantiles = np.quantile(prediction.sample(4000), LEVELS, axis=0)
    scores = _scores(data, prediction.log_prob(data.y_test), prediction.mean, quantiles)
    return scores | {"passed": result.diagnose().ok}


def _regress_by_peer(method: str, data: Split, offset: float | None) -> Row:
    """Where y is often zero, all the probability below half its least positive value is zero's."""
    y = data.y if offset is None else np.log(data.y + offset)
    forecast = getattr(table_peers, method)(data.x, y, data.x_test)._replace(offset=offset)
    log_density, quantiles = forecast.log_prob(data.y_test), forecast.quantiles(LEVELS)
    if np.mean(data.y == 0) > 0.05 and data.y.min() == 0:
        edge = np.full(len(data.y_test), data.y[data.y > 0].min() / 2)
        log_density = np.where(data.y_test == 0, np.log(forecast.cdf(edge)), log_density)
        quantiles = np.where(quantiles < edge, 0, quantiles)
    scores = _scores(data, log_density, forecast.mean, quantiles)
    return scores | {"target": "raw" if offset is None else "log"}


def _log_offset(data: Split) -> float:
    """What to add to y before its log: its least positive value, if it is ever zero."""
    return float(data.y[data.y > 0].min() * (min(data.y.min(), data.y_test.min()) == 0))


def _scores(data: Split, log_density: Any, mean: np.ndarray, quantiles: np.ndarray) -> Row:
    y = data.y_test
    lower, upper = np.quantile(quantiles, [0.05, 0.95], axis=0, method="nearest")
    return {
        "log_density": float(log_density.mean()),
        "crps": float(2 * np.mean(((y < quantiles) - LEVELS[:, None]) * (quantiles - y))),
        "rmse": float(np.sqrt(np.mean((mean - y) ** 2))),
        "coverage_90": float(np.mean((lower <= y) & (y <= upper))),
        "test_rows": len(y),
    }


if __name__ == "__main__":
    main()
