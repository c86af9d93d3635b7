"""The time of intervals against that of means, and of a refit with a few more rows.

docs/reference/benchmarks.md has the method and the current figures. Rows are kept as they come: run
it again to resume.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.datasets import make_friedman1
from studies.records import Row, run_studies

import bnnz
from bnnz.sklearn import AutoBNNClassifier, AutoBNNRegressor

REFITS = {
    "default": bnnz.MCLMC(),
    "short": bnnz.MCLMC(num_chains=4, num_draws=25, thinning=40),
}


def intervals(kind: str) -> list[Row]:
    """A default automatic estimator, fitted to 500 rows. Times are warm."""
    x, y = make_friedman1(500, noise=1, random_state=0)
    model: Any = AutoBNNRegressor() if kind == "regression" else AutoBNNClassifier()
    model.fit(x, y if kind == "regression" else np.digitize(y, [12, 17]))
    new, rows = np.random.default_rng(1).random((40_000, x.shape[1])), []
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for count in (1, 1000, 10_000, 40_000):
        events.clear()
        means, ends = (
            _seconds(lambda f=f, count=count: f(new[:count]), 30 if count == 1 else 3)
            for f in (model.predict, model.predict_interval)
        )
        compiled = sum(name.endswith("backend_compile_duration") for name in events)
        rows.append(
            {"rows": count, "predict": means, "interval": ends, "ratio": ends / means}
            | {"compilations": compiled}
        )
    return rows


def refit(settings: str) -> list[Row]:
    """`MLP((16, 16))` on about 100 rows, which gain three at a time."""
    (x, y), fits = make_friedman1(112, noise=1, random_state=0), [None]

    def fit() -> None:
        count, backend = 94 + 3 * len(fits), REFITS[settings]
        network, table = bnnz.MLP((16, 16)), (x[:count], y[:count])
        fits.append(bnnz.fit(network, *table, backend=backend, start=fits[-1], progress=False))

    return [{"seconds": _seconds(fit, 5)}]


def _seconds(work: Callable[[], Any], count: int) -> float:
    """The median CPU time of so many calls, after a first."""
    work()
    readings = [time.process_time()]
    for _ in range(count):
        work()
        readings.append(time.process_time())
    return float(np.median(np.diff(readings)))


STUDIES: dict[str, list[Row]] = {
    "intervals": [{"kind": "regression"}, {"kind": "classes"}],
    "refit": [{"settings": name} for name in REFITS],
}


def _measure(study: str, **job: Any) -> list[Row]:
    warnings.simplefilter("ignore")
    return globals()[study](**job)


if __name__ == "__main__":
    run_studies(__doc__, STUDIES, _measure, "predictions.jsonl")
