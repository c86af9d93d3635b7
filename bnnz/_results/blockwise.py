"""Predictions of a heavy model: one draw, and one block of rows, at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from bnnz._results.mixture import Mixture, Statistic, distribution, require_response
from bnnz._target.component import Component
from bnnz._target.inspection import Program

_MOST_KEPT = 2**26  # numbers


def make_mixture(
    program: Program,
    points: dict[str, np.ndarray],
    weights: np.ndarray,
    x: Any,
    row_shape: tuple[int, ...],
) -> Mixture:
    """A model's predictions at `x`, in the way that suits its size."""
    kind = _Blockwise if program.is_heavy(len(x)) else Mixture
    return kind(program, points, weights, x, row_shape)


class _Blockwise(Mixture):
    """Each block's distribution is kept if there is room, so that the network runs only once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        num_rows, size = len(self.x), self.program.block_size
        count = -(-num_rows // size) if size < num_rows and self._treats_rows_alone(size) else 1
        # The last block wraps around, so that all have one shape.
        self._rows = np.arange(count * -(-num_rows // count)).reshape(count, -1) % num_rows
        self._kept: dict[int, list[Any]] = {}
        self._room = _MOST_KEPT

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        shape = (self._rows.shape[1], *self.shape[1:])
        num_classes = require_response(self.program).num_classes
        owns = [None if per_draw or argument is None else argument[rows] for rows in self._rows]
        for place, draw in enumerate(chosen):
            if per_draw:
                owns = list(jax.random.split(argument[place], len(self._rows)))
            parts = [
                _apply(statistic, shape, num_classes, fn, own)
                for fn, own in zip(self._distributions(int(draw)), owns, strict=True)
            ]
            joined = jax.tree.map(lambda *a: np.concatenate(a)[None, : len(self.x)], *parts)
            yield chosen[place : place + 1], joined

    def _distributions(self, draw: int) -> list[Any]:
        if draw in self._kept:
            return self._kept[draw]
        point = self._point(draw)
        found = [_distribution(self.program, point, self.x, rows) for rows in self._rows]
        self._room -= sum(np.size(leaf) for leaf in jax.tree.leaves(found))
        if self._room >= 0:
            self._kept[draw] = found
        return found

    def _point(self, draw: int) -> dict[str, jax.Array]:
        return jax.device_put({name: values[draw] for name, values in self._points.items()})

    def _treats_rows_alone(self, size: int) -> bool:
        """Whether rows get the same means in another order, and in other company."""
        num_classes, point = require_response(self.program).num_classes, self._point(-1)

        def means(rows: np.ndarray) -> np.ndarray:
            fn = _distribution(self.program, point, self.x, rows)
            return _apply(Component.moments, (len(rows), *self.shape[1:]), num_classes, fn, None)[0]

        some = np.random.default_rng(0).permutation(size)[: size // 2]
        try:
            among_all, alone = np.asarray(means(np.arange(size)))[some], means(some)
            if self.program.is_random:  # chance goes by a row's place, so these must keep theirs
                company = np.roll(np.arange(size), 1)
                company[some] = some
                alone = np.asarray(means(company))[some]
        except (ValueError, TypeError, AssertionError, NotImplementedError):
            return False
        return np.allclose(among_all, alone, rtol=1e-3, atol=1e-4)


@partial(jax.jit, static_argnums=0)
def _distribution(program: Program, point: dict[str, jax.Array], x: jax.Array, rows: Any) -> Any:
    program.require_unchanged()
    return distribution(program, point, x[rows])


@partial(jax.jit, static_argnums=(0, 1, 2))
def _apply(
    statistic: Statistic, shape: Any, num_classes: int | None, fn: Any, argument: Any
) -> Any:
    return statistic(Component(fn, shape, num_classes), argument)
