"""What a chain or an optimiser costs: its work in one compiled call, and its memory."""

import numpy as np

from bnnz._compile.options import on_accelerator
from bnnz._target.target import Target


def gradients_per_call(target: Target, num_rows: int) -> int:
    """About how many gradients take a fraction of a second."""
    program = target.program
    per_row = target.dimension + (30 * program.footprint if program.convolves else 0)
    work, most = 3e9, 10_000
    if on_accelerator():  # where a deep network's many small kernels take their time in any case
        work, most = 1e13, 250 if program.convolves else most
    return int(np.clip(work / (per_row * (num_rows + 16)), 1, most))


def draw_bytes(target: Target, count: int) -> float:
    """Draws are held as the chains' positions, as one array of those, and as values."""
    return 3 * count * target.point_bytes + reading_bytes(target, count)


def reading_bytes(target: Target, count: int) -> float:
    """The thermometers' table has ten columns, and a row for each tensor and for them all."""
    return 80 * count * (len(target.program.latents) + 1)
