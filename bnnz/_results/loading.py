"""Read a saved result or ensemble."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from bnnz._core import archive
from bnnz._results import storage
from bnnz._results.ensemble import Ensemble, calibrated
from bnnz._results.result import Result

Model = Callable[..., Any]


def load(path: str | os.PathLike[str], *, model: Model | Mapping[Any, Model] | None = None) -> Any:
    """Read the `Result` or `Ensemble` that `save` wrote, in this or any earlier release.

    Args:
        path: The file to read. Loading never runs code from the file.
        model: The model function that was fitted, if it was your own. A built-in network is rebuilt
            from the file. For an ensemble, this may be a dict of functions by member name.

    Raises:
        ValueError: If the file is damaged, is not a bnnz result or has a newer format, or if
            `model` is not the model that was fitted.
    """
    found = storage.read(archive.as_path(path), model)
    if not isinstance(found, storage.Members):
        return Result(*found)
    results = {name: Result(*parts) for name, parts in found.parts.items()}
    return calibrated(
        Ensemble(results, weights=found.weights, prior=found.prior), found.calibration
    )
