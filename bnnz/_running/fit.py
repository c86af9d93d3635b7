"""The one verb."""

import warnings
from collections.abc import Callable
from typing import Any

from bnnz._backends import as_backend
from bnnz._backends.base import Backend
from bnnz._core.errors import SamplingWarning, require_count, require_flag
from bnnz._results.result import Result
from bnnz._running.driver import drive
from bnnz._running.preparation import prepare


def fit(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    backend: Backend | str = "nested",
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
    settings = as_backend(backend)
    require_count("seed", seed, 0)
    if seed >= 2**32:
        raise ValueError(f"seed must be below 2**32, not {seed}.")
    require_flag("progress", progress)
    if standardize is not None:
        require_flag("standardize", standardize)
    target, encoding = prepare(model, x, y, standardize)
    sampler = settings._prepare(target)
    result = Result(drive(sampler, seed, progress), target, encoding, sampler.settings, seed)
    if not result.diagnose().ok:
        warnings.warn(result.diagnose().failures, SamplingWarning, stacklevel=2)
    return result
