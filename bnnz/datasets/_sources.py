"""Where a data set's files come from: an archive, a folder, or a download that is kept."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from bnnz._core.errors import expanded_path, needing_extra


class Data(NamedTuple):
    """Inputs and targets, with one row per case."""

    x: Any
    y: Any


def locate(path: Any, url: str, checksum: str) -> Path:
    """The user's path, or else the official archive, which is downloaded the first time.

    The checksum is SHA-256, unless it starts with another name, as in "md5:".
    """
    if path is not None:
        return expanded_path("path", path).resolve(strict=True)
    with needing_extra("deep", "Downloading a data set"):
        import pooch

    cache = Path(os.environ.get("BNNZ_DATA") or pooch.os_cache("bnnz")).expanduser()
    try:
        name = url.rpartition("/")[2]
        return Path(pooch.retrieve(url, checksum, name, cache, progressbar=True))
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not download {url} to {cache}: {error} Get it in another way and pass its "
            "path, or set BNNZ_DATA to another folder."
        ) from error


def files(path: Path, wanted: Callable[[PurePosixPath], object]) -> Iterator[tuple[Any, bytes]]:
    """The path and the bytes of each wanted file in a folder, a tar or a zip, in any order.

    Nothing is unpacked to the disk. Hidden files, such as those that macOS adds, are passed over.
    """

    def takes(name: PurePosixPath) -> bool:
        return not any(part.startswith((".", "__")) for part in name.parts) and bool(wanted(name))

    if path.is_dir():
        for folder, _, names in os.walk(path, followlinks=True):
            within = PurePosixPath(Path(folder).relative_to(path).as_posix())
            for name in names:
                if takes(within / name):
                    yield within / name, Path(folder, name).read_bytes()
        return
    try:
        if not tarfile.is_tarfile(path):
            with zipfile.ZipFile(path) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir() and takes(PurePosixPath(entry.filename)):
                        yield PurePosixPath(entry.filename), zipped.read(entry)
            return
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                if member.isfile() and takes(PurePosixPath(member.name)):
                    yield PurePosixPath(member.name), archive.extractfile(member).read()  # type: ignore[union-attr]
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a tar or zip archive, or is damaged ({error}).") from error


def by_half(
    path: Path, found: list[tuple[PurePosixPath, Any]], classes: tuple[str, ...]
) -> list[Data]:
    """The training and the test rows, from files named <half>/<class>/<file>.

    The rows are shuffled, always alike, so that the first n of them are a fair sample.
    """
    if len(roots := {name.parent.parent.parent for name, _ in found}) > 1:
        raise ValueError(f"{path} holds several copies: {sorted(map(str, roots))}. Pass one.")
    halves = []
    for half in ("train", "test"):
        rows = sorted((row for row in found if row[0].parts[-3] == half), key=lambda row: row[0])
        if missing := [c for c in classes if c not in {name.parent.name for name, _ in rows}]:
            raise ValueError(f"{path} has no files in {half}/{missing[0]}.")
        rows = [rows[row] for row in np.random.RandomState(0).permutation(len(rows))]
        labels = np.array([classes.index(name.parent.name) for name, _ in rows])
        halves.append(Data([content for _, content in rows], labels))
    return halves


def is_in_class_folder(name: PurePosixPath, classes: tuple[str, ...]) -> bool:
    """Whether a file's path ends in <train or test>/<class>/<file>."""
    return name.parent.name in classes and name.parent.parent.name in ("train", "test")
