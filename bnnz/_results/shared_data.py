"""Training data that the results in one folder share, in files named by their content."""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from bnnz._core import archive

_FOLDER, _KIND, _VERSION = "data", "bnnz data", 1
_LEAST_BYTES = 2**16  # a smaller table stays in each result, which then stands alone


def put(result: Path, array: np.ndarray) -> np.ndarray | str:
    """Return what the file `result` stores for an array: the array, or a shared file's digest."""
    if array.nbytes < _LEAST_BYTES:
        return array
    digest = hashlib.sha256(repr((array.dtype.str, array.shape)).encode())
    digest.update(np.ascontiguousarray(array).data)
    try:
        archive.read(path := _file(result, digest.hexdigest()), _KIND, _VERSION)
    except (FileNotFoundError, ValueError):  # a copy that was cut short must not spoil new results
        archive.write(path, _KIND, _VERSION, array)
    return digest.hexdigest()


def get(result: Path, kept: Any) -> Any:
    """The inverse of `put`. Anything but a digest is passed on, for the caller to check."""
    if not (isinstance(kept, str) and re.fullmatch("[0-9a-f]{64}", kept)):
        return kept
    if not (path := _file(result, kept)).exists():
        raise FileNotFoundError(
            f"{result} comes from a directory of fits, whose training data are stored in {path}, "
            f"but that file is missing. Copy the folder {_FOLDER!r} along with the result, or "
            "repeat the call that filled the directory, which restores the data without "
            "refitting."
        )
    return archive.read(path, _KIND, _VERSION)


def _file(result: Path, digest: str) -> Path:
    return result.resolve().parent / _FOLDER / f"{digest}.bnnzdata"
