"""Predictions in the way that suits a model: on padded rows, or if it is heavy, block by block."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from bnnz._compile.blocks import Blocks, even_size, join, take
from bnnz._compile.cache import jit
from bnnz._model.execution import POINT_KEY
from bnnz._model.inspection import require_unchanged
from bnnz._model.program import Program
from bnnz._results.mixture import Mixture, Statistic, component, distribution
from bnnz._target.data_checks import with_rows
from bnnz._target.padding import padded_rows
from bnnz._target.rows import treats_rows_alone
from bnnz._target.target import Target

_MOST_KEPT = 2**26  # numbers


def make_mixture(
    target: Target, points: dict[str, np.ndarray], weights: np.ndarray, x: Any
) -> Mixture:
    """A model's predictions at `x`, in the way that suits its size."""
    if target.program.is_heavy(len(x)):
        return _Blockwise(target, points, weights, x)
    return (_Padded if target.padding else Mixture)(target, points, weights, x)


class _Padded(Mixture):
    """For a target whose rows are independent, so that batches of similar size share their code."""

    def __init__(self, target: Target, points: Any, weights: np.ndarray, x: np.ndarray) -> None:
        super().__init__(target, points, weights, padded_rows(x))
        self.shape = (len(x), *self.shape[1:])

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        argument = argument if per_draw else jax.device_put(jax.tree.map(padded_rows, argument))
        for draws, values in super()._blocks(statistic, chosen, argument, per_draw):
            yield draws, take(values, np.s_[:, : self.shape[0]])


class _Blockwise(Mixture):
    """One draw, and one block of rows, at a time.

    Each block's distribution is kept if there is room, so that the network runs only once.
    """

    def __init__(self, target: Target, *arguments: Any) -> None:
        super().__init__(target, *arguments)
        num_rows, most = len(self.x), self.program.block_size
        is_whole = all(latent.name in self._points for latent in self.program.latents)
        splits = (
            most < num_rows
            and is_whole
            and treats_rows_alone(
                with_rows(target, self.x[:most]), take(self._points, -1), most // 2, True
            )
        )
        self._rows = Blocks.padded(num_rows, even_size(num_rows, most) if splits else num_rows)
        self._kept: dict[tuple[int, int], Any] = {}
        self._room = _MOST_KEPT

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        for place, draw in enumerate(chosen):
            keys = jax.random.split(argument[place], len(self._rows.rows)) if per_draw else None
            on_block = partial(self._on_block, statistic, int(draw), keys, argument)
            parts = join([values for _, values in self._rows.map(on_block)])
            yield chosen[place : place + 1], jax.tree.map(lambda array: array[None], parts)

    def _on_block(
        self, statistic: Statistic, draw: int, keys: Any, argument: Any, rows: np.ndarray
    ) -> Any:
        number = int(rows[0]) // len(rows)
        if (fn := self._kept.get((draw, number))) is None:
            fn = _distribution(self.program, take(self._points, draw), self.x, rows)
            self._room -= sum(np.size(leaf) for leaf in jax.tree.leaves(fn))
            if self._room >= 0:
                self._kept[draw, number] = fn
        key_data = take(self._points.get(POINT_KEY), draw)
        own = keys[number] if keys is not None else take(argument, rows)
        return _apply(self.program, statistic, (len(rows), *self.shape[1:]), fn, key_data, own)


@jit()
def _distribution(program: Program, point: dict[str, jax.Array], x: jax.Array, rows: Any) -> Any:
    require_unchanged(program)
    return distribution(program, point, x[rows])


@jit("statistic", "shape")
def _apply(
    program: Program, statistic: Statistic, shape: Any, fn: Any, key_data: Any, argument: Any
) -> Any:
    return statistic(component(program, fn, shape, key_data), argument)
