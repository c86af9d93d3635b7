"""The one verb."""

import dataclasses
from collections.abc import Callable
from typing import Any

from bnnz._backends import as_backend
from bnnz._backends.base import Backend, Sampler
from bnnz._core.encoding import Encoding
from bnnz._core.errors import require_flag, require_seed
from bnnz._core.temperature import Temperature, as_temperature
from bnnz._results.result import Result, warn_if_failed
from bnnz._running.driver import drive
from bnnz._running.preparation import prepare


def fit(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    backend: Backend | str = "nested",
    temperature: Temperature | float = 1.0,
    seed: int = 0,
    standardize: bool | None = None,
    progress: bool = True,
) -> Result:
    """Sample a model's posterior, and compute its evidence where the backend can.

    Args:
        model: An `MLP`, or any NumPyro function `model(x, y=None)` with continuous latents.
        x: The inputs, one row per case: an array, a list, a Series or a DataFrame.
        y: The targets or class labels, likewise.
        backend: A backend's settings, such as `Nested(num_live=2000)`, or its name in lower case.
        temperature: A `Temperature`, or one number for both likelihood and prior. 1 is Bayes.
        seed: The same seed gives the same result, on any number of cores.
        standardize: Whiten x, and y where it is real-valued. None does so for `MLP` and not for
            your own model. Priors then refer to whitened units; results are in yours.
        progress: Show a progress bar.

    Raises:
        ValueError, TypeError: For bad input, before anything is compiled.
        SamplingError: If the run can give no result.

    Warns:
        SamplingWarning: If the run fails a check. See `Result.diagnose`.

    Example:
        >>> import bnnz
        >>> train, test = bnnz.datasets.boston(split=7)
        >>> posterior = bnnz.fit(bnnz.MLP(()), *train, backend="smc", progress=False)
        >>> round(posterior.score(*test)["mse"], 1)
        0.4
    """
    settings, temperature = as_backend(backend), as_temperature(temperature)
    require_seed(seed)
    require_flag("progress", progress)
    target, encoding = prepare(model, x, y, standardize)
    return warn_if_failed(run(settings._prepare(target.at(temperature)), encoding, seed, progress))


def run(sampler: Sampler, encoding: Encoding, seed: int, progress: bool) -> Result:
    """Drive a prepared sampler to its result."""
    outcome = drive(
        sampler.rounds(), sampler.target, seed, type(sampler.settings).__name__, progress
    )
    settings = dataclasses.replace(sampler.settings, **outcome.tuned)
    return Result(outcome, sampler.target, encoding, settings, seed)
