"""Fashion-MNIST."""

import gzip
import os
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from bnnz.datasets._sources import Data, files, locate

_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
_MD5 = {  # as its authors publish them, for each file with .gz
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
_SIDE, _NUM_CLASSES = 28, 10
_UNSIGNED_BYTES = 0x800  # an IDX file starts with this, plus its number of axes


def fashion_mnist(path: str | os.PathLike[str] | None = None) -> tuple[Data, Data]:
    """Fashion-MNIST: 60,000 training and 10,000 test images of clothes, of ten classes.

    Args:
        path: A folder, tar or zip with the four official files, such as `train-images-idx3-ubyte`,
            with or without .gz. By default they are downloaded once, as for `cifar10`.

    Returns:
        `(train, test)`, each a named tuple `(x, y)`. x is float32 in [0, 1], of shape (rows, 28,
        28, 1). For an `MLP`, pass `x.reshape(len(x), -1)`. y runs from 0 to 9, for T-shirt,
        trousers, pullover, dress, coat, sandal, shirt, sneaker, bag and ankle boot.

    Reference:
        Xiao, Rasul and Vollgraf (2017), arXiv:1708.07747.
    """
    if path is None:
        kept = {n: locate(None, f"{_URL}/{n}.gz", f"md5:{md5}") for n, md5 in _MD5.items()}
        found = {name: file.read_bytes() for name, file in kept.items()}
        source = next(iter(kept.values())).parent
    else:
        found = _read(source := locate(path, _URL, ""))
    if missing := [name for name in _MD5 if name not in found]:
        raise ValueError(f"{source} lacks {', '.join(missing)}, with or without .gz.")
    train, test = (_half(source, found, half) for half in ("train", "t10k"))
    return train, test


def _stem(name: PurePosixPath) -> str:
    """Some tools unpack a file as train-images.idx3-ubyte."""
    return name.name.removesuffix(".gz").replace(".", "-")


def _read(source: Path) -> dict[str, bytes]:
    found = list(files(source, lambda name: _stem(name) in _MD5))
    # MNIST's own files have the same names. A file may also lie in a folder of its name.
    homes = {n.parent.parent if _stem(n.parent) in _MD5 else n.parent for n, _ in found}
    if len(homes) > 1:
        raise ValueError(f"{source} holds several copies: {sorted(map(str, homes))}. Pass one.")
    return {_stem(name): content for name, content in found}


def _half(source: Path, found: dict[str, bytes], half: str) -> Data:
    x = _array(source, found, f"{half}-images-idx3-ubyte", (_SIDE, _SIDE))
    y = _array(source, found, f"{half}-labels-idx1-ubyte", ())
    if len(x) != len(y) or (y >= _NUM_CLASSES).any():
        raise ValueError(f"In {source}, the {half} images do not each have a label from 0 to 9.")
    return Data(np.divide(x[..., None], 255, dtype=np.float32), y.astype(int))


def _array(source: Path, found: dict[str, bytes], name: str, row: tuple[int, ...]) -> np.ndarray:
    try:
        content = gzip.decompress(found[name]) if found[name][:2] == b"\x1f\x8b" else found[name]
        kind, *shape = header = np.frombuffer(content, ">u4", 2 + len(row))
        if kind != _UNSIGNED_BYTES + len(shape) or tuple(shape[1:]) != row:
            raise ValueError(f"its header is {header.tolist()}")
        return np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(shape)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise ValueError(
            f"{name} in {source} is another kind of file, or is damaged ({error})."
        ) from error
