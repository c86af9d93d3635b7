"""The estimators at their defaults on three of scikit-learn's tables, beside simpler models.

docs/tables.md has the method and the current figures. Rows are kept as they come, so run it again
to resume, and delete the folder to start afresh.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bnnz
from bnnz._results.scores import by_confidence

TABLES = {
    "diabetes": datasets.load_diabetes,
    "wine": datasets.load_wine,
    "breast cancer": datasets.load_breast_cancer,
}
MODELS = ("bnnz", "linear", "Gaussian process", "5 MAP networks")


def fit(model: str, x: np.ndarray, y: np.ndarray, is_regression: bool) -> Any:
    """A bnnz result or ensemble, or a pipeline of scikit-learn's."""
    if model == "bnnz":
        kind = bnnz.sklearn.BNNRegressor if is_regression else bnnz.sklearn.BNNClassifier
        return kind().fit(x, y).result_
    if model == "5 MAP networks":
        # A fixed prior is the usual weight decay.
        likelihood = bnnz.Regression() if is_regression else bnnz.Classification()
        net = bnnz.MLP((4,), prior=bnnz.NormalPrior(), likelihood=likelihood)
        members = {s: bnnz.fit(net, x, y, backend="map", seed=s, progress=False) for s in range(5)}
        return bnnz.Ensemble(members, weights="equal")
    kernel = ConstantKernel() * RBF(x.shape[1] ** 0.5)
    if model == "linear":
        peer = BayesianRidge() if is_regression else LogisticRegressionCV(scoring="neg_log_loss")
    elif is_regression:
        peer = GaussianProcessRegressor(kernel + WhiteKernel(), normalize_y=True)
    else:
        peer = GaussianProcessClassifier(kernel)
    return make_pipeline(StandardScaler(), peer).fit(x, y)


def by_row(fitted: Any, x: np.ndarray, y: np.ndarray, is_regression: bool) -> dict[str, Any]:
    """Each test row's log density, and whether it was covered, or its top probability."""
    ours = fitted.predict(x) if isinstance(fitted, bnnz.Result | bnnz.Ensemble) else None
    if not is_regression:
        probabilities = ours.mean if ours else fitted.predict_proba(x)
        return {
            "log_density": np.log(probabilities[np.arange(len(y)), y]),
            "hit": probabilities.argmax(axis=1) == y,
            "confidence": probabilities.max(axis=1),
        }
    normal = None if ours else stats.norm(*fitted.predict(x, return_std=True))
    lower, upper = (ours or normal).interval(0.9)
    log_density = ours.log_prob(y) if ours else normal.logpdf(y)
    return {"log_density": log_density, "hit": (lower <= y) & (y <= upper), "confidence": np.nan}


def run(table: str, model: str) -> pd.DataFrame:
    """Five-fold cross-validation, in which every row is held out once."""
    x, y = TABLES[table](return_X_y=True)
    is_regression, folds = table == "diabetes", []
    splitter = (KFold if is_regression else StratifiedKFold)(5, shuffle=True, random_state=0)
    for train, test in splitter.split(x, y):
        start = time.process_time()
        with warnings.catch_warnings(record=True, action="always") as caught:
            fitted = fit(model, x[train], y[train], is_regression)
        rows = pd.DataFrame(by_row(fitted, x[test], y[test], is_regression), test)
        flagged = any(warning.category is bnnz.SamplingWarning for warning in caught)
        folds.append(
            rows.assign(fold=len(folds), seconds=time.process_time() - start, flagged=flagged)
        )
    return pd.concat(folds).sort_index()


def summarise(rows: pd.DataFrame, ours: pd.DataFrame) -> dict[str, float]:
    gain, folds = rows["log_density"] - ours["log_density"], rows.groupby("fold").first()
    summary = {"log_density": rows["log_density"].mean(), "gain": gain.mean(), "error": gain.sem()}
    if rows["confidence"].isna().all():
        summary["coverage_90"] = rows["hit"].mean()
    else:  # as two classes, the top one and nothing, so that a hit is the label 0
        top = np.c_[rows["confidence"], np.zeros(len(rows))]
        _, confidence, correct = by_confidence(top, 1 - rows["hit"].to_numpy(int))
        summary |= {
            "accuracy": rows["hit"].mean(),
            "ece": abs(correct - confidence).sum() / len(rows),
        }
    return summary | {"cpu_seconds": folds["seconds"].median(), "flagged": folds["flagged"].sum()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for table in TABLES:
        paths = {model: folder / f"{table} by {model}.csv" for model in MODELS}
        for model, path in paths.items():
            if not path.exists():
                run(table, model).to_csv(path, index=False)
        rows = {model: pd.read_csv(path) for model, path in paths.items()}
        summary = pd.DataFrame({model: summarise(rows[model], rows["bnnz"]) for model in MODELS})
        print(f"\n{table}\n{summary.T.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
