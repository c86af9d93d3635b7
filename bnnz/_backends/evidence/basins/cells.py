"""Divide the space among basins, so that no mass is counted twice.

A point is described by its hidden units, or where those are unknown by its rows'
log-likelihoods. It belongs, with all its mirror images, to the nearest centre.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment

from bnnz._compile.blocks import take
from bnnz._core.mirrors import mirrors_of
from bnnz._model.execution import likelihood_sites, log_density_of
from bnnz._target.target import Target, Values, map_points

_MOST_ROWS = 256  # that describe a point
# A basin's reach, over this quantile of its points' squared distances. A few may have left it.
_REACH, _QUANTILE = 3.5, 0.75

Layers = list[np.ndarray]  # each of shape (points, units, rows), or for a centre (units, rows)


class Outline(NamedTuple):
    """A basin's centre in one mirror image, and the squared distance that holds its points."""

    centre: Layers
    reach: float


class Space:
    """The descriptions of a target's positions, and the distances between them."""

    def __init__(self, target: Target) -> None:
        self.target, self.mirrors = target, mirrors_of(target.program.source)
        self.has_signs = bool(self.mirrors and self.mirrors.has_signs)

    def described(self, position: np.ndarray) -> Layers:
        return list(map_points(_describe, self.target, position).values())

    def log_copies(self, centre: Layers) -> float:
        """The log of the number of mirror images that are known."""
        widths = [len(layer) for layer in centre]
        return sum(math.lgamma(n + 1) + self.has_signs * n * math.log(2) for n in widths)

    def outline(self, peak: np.ndarray, position: np.ndarray) -> Outline:
        """That of points which set out from a peak."""
        points = self.described(np.concatenate([peak[None], position]))
        alike = take(points, self.faces(points, take(points, 0)))
        centre = [np.median(layer, axis=0) for layer in alike]
        usual = np.quantile(self.distance(points, centre), _QUANTILE)
        return Outline(centre, _REACH * float(usual))

    def distance(self, points: Layers, centre: Layers) -> np.ndarray:
        """The square of it, from each unit to its nearest counterpart. Mirror images share it."""
        squares = (self._squares(*pair) for pair in zip(points, centre, strict=True))
        return np.sum([s.min(axis=1).sum(axis=1) + s.min(axis=2).sum(axis=1) for s in squares], 0)

    def holds(self, outline: Outline, points: Layers) -> np.ndarray:
        return self.distance(points, outline.centre) <= outline.reach

    def nearest(self, points: Layers, centres: list[Layers]) -> np.ndarray:
        """Each point's cell."""
        return np.argmin([self.distance(points, centre) for centre in centres], axis=0)

    def faces(self, points: Layers, centre: Layers) -> np.ndarray:
        """Whether each point is the nearest to the centre of all its images, which just one is."""
        found = np.ones(len(points[0]), bool)
        for layer, middle in zip(points, centre, strict=True):
            order = np.array([linear_sum_assignment(s)[1] for s in self._squares(layer, middle)])
            found &= (order == np.arange(len(middle))).all(axis=1)
            if self.has_signs:
                found &= (np.sum(layer * middle, axis=2) >= 0).all(axis=1)
        return found

    def _squares(self, layer: np.ndarray, middle: np.ndarray) -> np.ndarray:
        """The squared distance from each unit of each point to each of the centre's."""
        layer, middle = layer.astype(float), middle.astype(float)
        products = abs(layer @ middle.T) if self.has_signs else layer @ middle.T
        return np.sum(layer**2, axis=2)[..., None] + np.sum(middle**2, axis=1) - 2 * products


def _describe(target: Target, position: jax.Array) -> Values:
    mirrors = mirrors_of(target.program.source)
    layers = mirrors.units(target.values(position), target.x) if mirrors else []
    if not layers:
        sites = likelihood_sites(target.sites(position), target.program.prior_factors)
        layers = [jnp.concatenate([log_density_of(s).ravel() for s in sites.values()])[None]]
    return {
        f"{number:03}": jnp.nan_to_num(layer[:, :: math.ceil(layer.shape[1] / _MOST_ROWS)])
        for number, layer in enumerate(layers)
    }
