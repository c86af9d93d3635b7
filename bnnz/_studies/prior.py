"""What a model predicts before it sees the targets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bnnz._core.errors import require_count, require_seed
from bnnz._core.memory import require_memory
from bnnz._model.execution import random_key_data
from bnnz._networks.base import conventions_of
from bnnz._results.blockwise import make_mixture
from bnnz._results.prediction import Prediction, Rows
from bnnz._running.preparation import prepare
from bnnz._tables import frames, pairing
from bnnz._target.origin import values_from_prior
from bnnz._target.rows import blocks_of
from bnnz._target.statistics import with_statistics
from bnnz._target.target import map_points


def prior_predictive(
    model: Callable[..., Any],
    x: Any,
    y: Any = None,
    *,
    num_draws: int = 100,
    seed: int = 0,
    standardize: bool | None = None,
    allow_nan: bool = False,
) -> Prediction:
    """Return the prior predictive distribution of y at x. `plot.prior_predictive` draws it.

    A Flax parameter with a flat prior keeps its initial value. The batch-norm statistics of each
    draw are computed from x.

    Args:
        model, x, standardize, allow_nan: As for `fit`.
        y: The targets. They are used only to find the class labels or the units of y.
        num_draws: The number of networks drawn from the prior.
        seed: The random seed. The same seed gives the same networks.

    Examples:
        >>> import bnnz
        >>> prediction = bnnz.prior_predictive(bnnz.MLP((4,)), [0.0, 1.0, 2.0])
        >>> prediction.sample(5).shape
        (5, 3)
    """
    require_count("num_draws", num_draws)
    require_seed(seed)
    if y is None:
        if conventions_of(model).needs_targets:
            raise ValueError("The number of classes is unknown. Pass y, or give num_classes.")
        y = np.zeros(frames.count_rows("x", x), int)
    target, encoding = prepare(model, x, y, standardize, allow_nan)
    for name in target.program.prior_factors:
        raise ValueError(
            f"Site {name!r} is a factor of the prior, so the prior cannot be sampled directly."
        )
    require_memory({"num_draws": num_draws * (3 * target.point_bytes + 32)})
    key_data = random_key_data(np.random.default_rng(seed), num_draws)
    blocks = blocks_of(len(target.x), target.program.block_size)
    points = with_statistics(
        target, map_points(values_from_prior, target.centred(), key_data), blocks
    )
    weights = np.full(num_draws, 1 / num_draws)
    mixture = make_mixture(target, points, weights, target.x)
    return Prediction(mixture, encoding.y, Rows(pairing.index_of(x)))
