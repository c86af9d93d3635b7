"""Labels from a known network, for which the Bayes posterior is exactly right."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bnnz._core.errors import require_count, require_seed
from bnnz._networks.mlp import MLP
from bnnz.datasets._sources import Data

_BIAS_SD = 0.05
_CANDIDATES, _MOST_ROUNDS = 100_000, 100


def teacher(
    hidden: Sequence[int] = (10, 10),
    *,
    num_inputs: int = 5,
    num_classes: int = 3,
    num_train: int = 100,
    num_test: int = 3000,
    num_votes: int = 1,
    seed: int = 0,
) -> tuple[Data, Data]:
    """Synthetic classification data, labelled by a randomly drawn ReLU network (the teacher).

    The inputs are standard normal, and the labels are drawn from the network's softmax. The network
    is drawn from `NormalPrior(weight_scale=2**0.5, bias_scale=0.05, fan_in=True)`. A ReLU `MLP`
    with the same widths and that prior, fitted with `standardize=False`, is the true model.

    Args:
        hidden: The widths of the teacher's hidden layers.
        num_inputs, num_classes, num_train, num_test: The sizes of the data.
        num_votes: Simulate data curation: draw this many labels for each row, and keep the row only
            if they all agree. Above 1, that `MLP` is no longer the true model.
        seed: The random seed for both the teacher and the data.

    Returns:
        `(train, test)`, each a named tuple `(x, y)`. y counts from 0.

    Examples:
        >>> train, test = teacher((10,), num_votes=4)
        >>> train.x.shape
        (100, 5)

    Reference:
        Wenzel et al. (2020) for the teacher, and Aitchison (2021), A statistical theory of cold
        posteriors in deep neural networks, for curation.
    """
    counts = {"num_inputs": num_inputs, "num_train": num_train, "num_test": num_test}
    for name, count in (counts | {"num_votes": num_votes}).items():
        require_count(name, count)
    require_count("num_classes", num_classes, 2)
    require_seed(seed)
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(_CANDIDATES, num_inputs))
    layers = [
        (rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out)), rng.normal(0, _BIAS_SD, fan_out))
        for fan_in, fan_out in pairwise((num_inputs, *MLP(hidden).hidden, num_classes))
    ]
    kept, wanted = [], num_train + num_test
    for _ in range(_MOST_ROUNDS + wanted // _CANDIDATES):
        logits = x
        for depth, (weight, bias) in enumerate(layers):
            logits = (np.maximum(logits, 0) if depth else logits) @ weight + bias
        votes = np.array(
            [(logits + rng.gumbel(size=logits.shape)).argmax(1) for _ in range(num_votes)]
        )
        agreed = (votes == votes[0]).all(axis=0)
        kept.append((x[agreed], votes[0, agreed]))
        if sum(len(y) for _, y in kept) >= wanted:
            x, y = map(np.concatenate, zip(*kept, strict=True))
            return Data(x[:num_train], y[:num_train]), Data(
                x[num_train:wanted], y[num_train:wanted]
            )
        x = rng.normal(size=x.shape)
    raise ValueError(
        f"Too few rows get {num_votes} equal votes from this teacher. Lower num_votes."
    )
