"""A network's hidden units as coordinates of a position, and its weight-space symmetries."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from bnnz._core.layers import hidden_layers
from bnnz._target.target import Target


class Units(NamedTuple):
    """The coordinates of one hidden layer. Each array has a row for each unit."""

    incoming: np.ndarray
    outgoing: np.ndarray
    scales: np.ndarray
    has_signs: bool

    @property
    def coordinates(self) -> np.ndarray:
        """All of each unit's."""
        return np.hstack([self.incoming, self.outgoing, self.scales])

    def permuted(self, position: np.ndarray, order: np.ndarray) -> np.ndarray:
        """The positions, with unit `order[i, j]` of point i moved to place j."""
        moved, rows = position.copy(), np.arange(len(position))[:, None, None]
        moved[:, self.coordinates] = position[rows, self.coordinates[order]]
        return moved


def units_of(target: Target) -> list[Units]:
    """Those of each hidden layer that the model declares."""
    places = target.split(np.arange(target.dimension))  # type: ignore[arg-type]
    return [
        Units(
            np.column_stack([places[name] for name in layer.incoming]),
            outgoing := np.transpose(places[layer.outgoing]),
            np.column_stack([outgoing[:, :0], *(places[name] for name in layer.scales)]),
            layer.has_signs,
        )
        for layer in hidden_layers(target.program.source)
    ]


def log_num_symmetries(layers: list[Units]) -> float:
    """The log of the number of positions that are the same network."""
    return sum(
        math.lgamma(len(units.incoming) + 1) + units.has_signs * len(units.incoming) * math.log(2)
        for units in layers
    )


def aligned(layers: list[Units], position: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """For each position, the equivalent one whose units best match those of `centre`.

    Layers are matched in turn by their incoming weights, so equivalent positions give one answer.
    """
    for units in layers:
        products = position[:, units.incoming] @ centre[units.incoming].T
        scores = np.abs(products) if units.has_signs else products
        order = [linear_sum_assignment(own.T, maximize=True)[1] for own in scores]
        position = units.permuted(position, np.reshape(order, scores.shape[:2]).astype(int))
        if units.has_signs:
            is_opposed = np.sum(position[:, units.incoming] * centre[units.incoming], axis=2) < 0
            weights = np.hstack([units.incoming, units.outgoing])
            position[:, weights] *= np.where(is_opposed, -1, 1)[..., None]
    return position
