"""CIFAR-10."""

import io
import os
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from bnnz._core.errors import needing_extra
from bnnz.datasets._sources import Data, by_half, files, is_in_class_folder, locate

_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
_SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_BATCHES = ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"])
_SIDE = 32


def cifar10(path: str | os.PathLike[str] | None = None) -> tuple[Data, Data]:
    """CIFAR-10: 50,000 training and 10,000 test images, of ten classes.

    Args:
        path: The official archive, in its Python or binary version, or a folder that holds its
            batches. It may also be a folder or archive of images, with paths such as
            `train/airplane/0001.png`. By default the official archive is downloaded once, to the
            folder named by the environment variable `BNNZ_DATA`, or else to your cache folder.

    Returns:
        `(train, test)`, each a named tuple `(x, y)`. x is float32 in [0, 1], of shape (rows, 32,
        32, 3). y runs from 0 to 9, for airplane, automobile, bird, cat, deer, dog, frog, horse,
        ship and truck. The rows are in random order, so the first n form a random subset.

    Reference:
        Krizhevsky (2009), Learning multiple layers of features from tiny images.
    """
    source = locate(path, _URL, _SHA256)
    found = list(files(source, lambda name: _is_batch(name) or _is_image(name)))
    if batches := {name.stem: (name, content) for name, content in found if _is_batch(name)}:
        halves = [_from_batches(source, batches, names) for names in _BATCHES]
    elif found:
        images = [(name, _decode(source, name, content)) for name, content in found]
        halves = by_half(source, images, _CLASSES)
    else:
        raise ValueError(
            f"{source} holds neither CIFAR-10's batches, such as data_batch_1, nor images in "
            "folders such as train/airplane."
        )
    train, test = (Data(np.divide(x, 255, dtype=np.float32, order="C"), y) for x, y in halves)
    return train, test


def _is_batch(name: PurePosixPath) -> bool:
    return name.suffix in ("", ".bin") and any(name.stem in names for names in _BATCHES)


def _is_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in (".jpeg", ".jpg", ".png") and is_in_class_folder(name, _CLASSES)


def _from_batches(source: Path, batches: dict[str, Any], names: list[str]) -> Data:
    if missing := [name for name in names if name not in batches]:
        raise ValueError(f"{source} lacks {', '.join(missing)}.")
    parts = [_read_batch(source, *batches[name]) for name in names]
    return Data(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _read_batch(source: Path, name: PurePosixPath, content: bytes) -> Data:
    try:
        if name.suffix == ".bin":
            rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * _SIDE**2)
            pixels, labels = rows[:, 1:], rows[:, 0].astype(int)
        else:
            batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
            pixels, labels = batch["data"], np.array(batch["labels"], int)
        if not len(labels) or not np.isin(labels, range(len(_CLASSES))).all():
            raise ValueError("its labels do not run from 0 to 9")
        return Data(pixels.reshape(len(labels), 3, _SIDE, _SIDE).transpose(0, 2, 3, 1), labels)
    except (
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{name} in {source} is not a batch of CIFAR-10 ({error}).") from error


class _ArraysOnly(pickle.Unpickler):
    """The official batches are pickles, which could otherwise name any code to run."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "dtype": np.dtype,
            "ndarray": np.ndarray,
            "_reconstruct": np.empty(0).__reduce__()[0],
        }
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return allowed[name]


def _decode(source: Path, name: PurePosixPath, content: bytes) -> np.ndarray:
    with needing_extra("deep", "Reading images"):
        from PIL import Image

    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]) as image:
            if image.size != (_SIDE, _SIDE):
                raise ValueError(f"{name} in {source} has the size {image.size}, not 32 by 32.")
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise ValueError(f"{name} in {source} is not an image, or is damaged.") from error
