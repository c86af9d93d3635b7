"""What a chain or an optimiser costs: its work in one compiled call, and its memory."""

import numpy as np

from bnnz._compile.options import on_accelerator
from bnnz._target.target import Target


def gradients_per_call(target: Target, num_rows: int) -> int:
    """Estimate how many gradients can be computed in a fraction of a second."""
    program = target.program
    per_row = target.dimension + (30 * program.footprint if program.convolves else 0)
    work, most = 3e9, 10_000
    # On an accelerator, a deep network's many small kernels have a fixed cost.
    if on_accelerator():
        work, most = 1e13, 250 if program.convolves else most
    return int(np.clip(work / (per_row * (num_rows + 16)), 1, most))


def draw_bytes(target: Target, count: int) -> float:
    """The bytes of the draws, which are held three times: by chain, stacked, and as values."""
    return 3 * count * target.point_bytes + reading_bytes(target, count)


def reading_bytes(target: Target, count: int) -> float:
    """The bytes of the temperature table: ten columns, and a row per tensor plus a total."""
    return 80 * count * (len(target.program.latents) + 1)
