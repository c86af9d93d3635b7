"""PolyChord's resume file, made small enough for a checkpoint.

Nearly all of the file consists of phantom points, the intermediate points of the slice chains,
which only help to shape later moves. They are left out, because the file also holds the current
shape and a resumed run soon makes new ones.
"""

import zlib
from pathlib import Path

import numpy as np

_COUNTS, _POINTS = b"=== Number of phantom points", b"=== phantom points"


def read(path: Path) -> np.ndarray:
    """The file without its phantom points, compressed."""
    kept, title = [], b""
    with path.open("rb") as file:
        for line in file:
            if line.startswith(b"==="):
                title = line
            elif title.startswith(_COUNTS):
                line = b"".join(b"%12d" % 0 for _ in line.split()) + b"\n"
            elif title.startswith(_POINTS) and not line.startswith(b"---"):
                continue
            kept.append(line)
    return np.frombuffer(zlib.compress(b"".join(kept), 1), np.uint8)


def write(path: Path, content: np.ndarray) -> None:
    """Put back what `read` gave."""
    path.write_bytes(zlib.decompress(content.tobytes()))
