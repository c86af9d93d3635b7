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
        path: The file. No code in it is run.
        model: The function that was fitted, if it was your own. A built-in one rebuilds itself.
            For an ensemble it may be a dict of them, by member.

    Raises:
        ValueError: If the file is damaged, foreign or newer, or `model` is not the one fitted.
    """
    found = storage.read(archive.as_path(path), model)
    if not isinstance(found, storage.Members):
        return Result(*found)
    results = {name: Result(*parts) for name, parts in found.parts.items()}
    return calibrated(
        Ensemble(results, weights=found.weights, prior=found.prior), found.calibration
    )
