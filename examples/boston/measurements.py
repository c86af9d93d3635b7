"""From the fits to one table, with a row for each network, ensemble or baseline on each split."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import bnnz
from boston.fits import DATA, Fits
from boston.networks import ENSEMBLES, SPLITS


def measure(fits: Fits) -> pd.DataFrame:
    """The table from which all the others are made."""
    return pd.DataFrame([{"split": s, **row} for s in SPLITS for row in _rows(fits, s)])


def failed_checks(run: Any) -> str:
    checks = run.diagnose().table
    return " ".join(checks["check"][~checks["ok"]])


def describe(result: bnnz.Result, split: int) -> dict[str, Any]:
    """The columns that one fit of a network gives."""
    (train, test), scales = DATA[split], _prior_scales(result)
    return {
        **_evidence_and_loss(result, test),
        "train_mse": _mse(result, train),
        "dimension": result.dimension,
        "num_scales": len(scales),
        "scale": np.mean(scales) if scales else None,
        "failed_checks": failed_checks(result),
    }


def _rows(fits: Fits, split: int) -> Iterator[dict[str, Any]]:
    _, test = DATA[split]
    results = {name: fits.best(name, split) for name in fits.names}
    for name, result in results.items():
        survey, refit = ("survey", name, split), ("refit", name, split)
        yield {
            "kind": "network",
            "name": name,
            **describe(result, split),
            "survey_log_evidence": fits.survey[survey].log_evidence
            if refit in fits.refit
            else None,
            "seconds": fits.survey.seconds[survey] + fits.refit.seconds.get(refit, 0),
        }
        if (adam := ("adam", name, split)) in fits.adam:
            loss, seconds = _mse(fits.adam[adam], test), fits.adam.seconds[adam]
            yield {"kind": "adam", "name": name, "test_mse": loss, "seconds": seconds}
    for name, members in ENSEMBLES.items():
        if not results.keys() >= set(members):
            continue
        chosen = [results[member] for member in members]
        yield {
            "kind": "ensemble",
            "name": name,
            **_evidence_and_loss(bnnz.Ensemble(chosen), test),
            "equal_weights_test_mse": _mse(bnnz.Ensemble(chosen, weights="equal"), test),
        }


def _evidence_and_loss(posterior: Any, test: Any) -> dict[str, float]:
    scores = posterior.score(*test)
    return {
        "test_mse": scores["mse"],
        "test_mse_error": scores["mse_error"],
        "log_evidence": posterior.log_evidence,
        "log_evidence_error": posterior.log_evidence_error,
    }


def _mse(posterior: Any, data: Any) -> float:
    return float(np.mean((posterior.predict(data.x).mean - data.y) ** 2))


def _prior_scales(result: bnnz.Result) -> list[float]:
    """The posterior mean of each of the weights' and biases' prior standard deviations."""
    points, weights, _ = result.weighted
    sites = [site for site in points if "precision" in site and site != "noise_precision"]
    return [scale for site in sites for scale in np.ravel(weights @ points[site] ** -0.5)]
