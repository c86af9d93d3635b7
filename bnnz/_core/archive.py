"""Files of plain values and arrays: a zip of one JSON manifest and NumPy's .npy files.

docs/reference/format.md describes the layout. Nothing is pickled, so reading a file runs no code
from it.
"""

import datetime
import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bnnz._core.errors import expanded_path

_MANIFEST = "manifest.json"
_OPENED_BY = {"bnnz result": "Open it with load.", "bnnz checkpoint": "Resume it with fit."}
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
)


def as_path(path: Any, name: str = "path") -> Path:
    """A user's path, with any ~ expanded. It must name a file."""
    expanded = expanded_path(name, path)
    if os.fspath(path).endswith(("/", os.sep)) or expanded.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give the name of a file.")
    return expanded


def write(path: Path, kind: str, version: int, content: Any) -> None:
    """Replace the file at `path` in one step, so that it is never seen half written."""
    arrays: dict[str, np.ndarray] = {}
    manifest = {"format": kind, "version": version, "content": encode(content, arrays)}
    path = path.resolve()  # a link is followed, not replaced
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False))
                for name, array in arrays.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, kind: str, newest: int, part: str | None = None) -> Any:
    """The content of a file of this kind, or one entry of it.

    Raises:
        ValueError: For a file of any other kind, or a newer one.
    """
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:

                def array(name: str) -> np.ndarray:
                    with archive.open(name) as member:
                        values = np.lib.format.read_array(member, allow_pickle=False)
                        member.read()  # the checksum is tested at the end
                    return values

                manifest = json.loads(archive.read(_MANIFEST))
                found, version = manifest["format"], manifest["version"]
                if found == kind and version <= newest:
                    content = manifest["content"]
                    return _decode(content["dict"][part] if part else content, array)
        except (*DAMAGE, OSError, NotImplementedError, RuntimeError) as error:
            raise damaged(path, kind, error) from error
    if found != kind:
        raise ValueError(
            f"{path} is not a {kind} file, but a {found}. {_OPENED_BY.get(str(found), '')}"
        )
    raise ValueError(
        f"{path} has format version {version}, and this bnnz reads up to {newest}. Upgrade bnnz."
    )


def damaged(path: Path, kind: str, cause: Exception) -> ValueError:
    """The error for a file that cannot be read."""
    return ValueError(f"{path} is not a {kind} file, or is damaged or cut short ({cause}).")


def encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON in which every object is {tag: payload}, so that no key of a dict can pass for a tag."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, tuple | list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"dict": {key: encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, datetime.datetime | np.datetime64):
        return {"timestamp": pd.Timestamp(value).isoformat()}
    if isinstance(value, datetime.date | datetime.time):
        return {"date" if isinstance(value, datetime.date) else "time": value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"timedelta": pd.Timedelta(value).isoformat()}
    if isinstance(value, pd.Period):
        return {"period": [value.start_time.isoformat(), value.freqstr]}
    if isinstance(value, pd.Interval):
        return {"interval": encode((value.left, value.right, value.closed), arrays)}
    if isinstance(value, pd.DataFrame):
        columns = {name: np.asarray(column) for name, column in value.items()}
        return {"table": encode(columns, arrays)}
    if not isinstance(value, np.ndarray):
        raise TypeError(
            f"{value!r}, of type {type(value).__name__}, cannot be saved. Use text, numbers "
            "or dates for column names and labels."
        )
    if value.dtype == object:
        text = value.size and all(isinstance(item, str) for item in value.flat)
        return {"objects": encode(value.astype(str) if text else value.tolist(), arrays)}
    arrays[name := f"arrays/{len(arrays)}.npy"] = value
    return {"array": name}


def _decode(value: Any, array: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, array) for item in value)
    if not isinstance(value, dict):
        return value
    ((tag, payload),) = value.items()
    readers: dict[str, Callable[[], Any]] = {
        "float": lambda: float(payload),
        "dict": lambda: {key: _decode(item, array) for key, item in dict(payload).items()},
        "timestamp": lambda: pd.Timestamp(payload),
        "date": lambda: datetime.date.fromisoformat(payload),
        "time": lambda: datetime.time.fromisoformat(payload),
        "timedelta": lambda: pd.Timedelta(payload),
        "period": lambda: pd.Period(*payload),
        "interval": lambda: pd.Interval(*_decode(payload, array)),
        "table": lambda: pd.DataFrame(_decode(payload, array)),
        "objects": lambda: np.array(_decode(payload, array), dtype=object),
        "array": lambda: array(payload),
    }
    return readers[tag]()
