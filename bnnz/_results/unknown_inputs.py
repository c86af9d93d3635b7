"""Predictions for rows with missing inputs, averaged over values from similar training rows."""

import numpy as np
from scipy.spatial.distance import cdist

from bnnz._compile.blocks import take
from bnnz._results.blend import Blend
from bnnz._results.blockwise import make_mixture
from bnnz._tables.encoding import Numbers
from bnnz._tables.labels import Labels
from bnnz._target.target import Target

_NUM_DONORS = 16
_MOST_CANDIDATES = 5000
# the fewest points per donor row for the posterior's points to be split among the donors
_LEAST_POINTS = 8


def completions(training: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Copies of x, with each missing value from the training rows nearest in the other columns."""
    rng, is_missing = np.random.default_rng(0), np.isnan(x)
    candidates = rng.permutation(training)[:_MOST_CANDIDATES]  # so that ties fall at random
    copies = np.repeat(x[None], min(_NUM_DONORS, len(candidates)), axis=0)
    for row in np.flatnonzero(is_missing.any(axis=1)):
        known = ~is_missing[row]
        distances = cdist(x[None, row, known], candidates[:, known])[0]
        donors = candidates[np.argsort(distances, kind="stable")[: len(copies)]]
        copies[:, row, ~known] = donors[:, ~known]
    return copies


def averaged(
    target: Target,
    points: dict[str, np.ndarray],
    weights: np.ndarray,
    x: np.ndarray,
    encoding: Numbers | Labels,
) -> Blend:
    """Average the predictions over imputed copies of x.

    The posterior's points are split among the copies, so a complete row gets its usual prediction.
    """
    copies, used = completions(np.asarray(target.x), x), np.flatnonzero(weights)
    stride = len(copies) if len(used) >= _LEAST_POINTS * len(copies) else 1
    shares = [used[number % stride :: stride] for number in range(len(copies))]
    masses = np.array([weights[share].sum() for share in shares])
    mixtures = [
        make_mixture(target, take(points, share), weights[share] / mass, copy)
        for share, mass, copy in zip(shares, masses, copies, strict=True)
    ]
    return Blend(mixtures, [encoding] * len(copies), masses)
