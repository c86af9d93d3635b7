"""PolyChord's resume file, made small enough for a checkpoint.

Nearly all of that text is phantom points: the slice chains' intermediate ones, which only help to
shape later moves. The file has the current shape too, and a run soon has new ones. So they are left
out.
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
