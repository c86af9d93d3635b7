"""Evaluate predictions on padded rows or, for a large model, one block at a time."""

import copy
import functools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
import numpyro.distributions as dist

from bnnz._compile.blocks import Blocks, even_size, join, take
from bnnz._compile.cache import jit
from bnnz._model.execution import POINT_KEY
from bnnz._model.inspection import require_unchanged
from bnnz._model.program import Program
from bnnz._results.mixture import Mixture, Statistic, component, distribution, evaluated
from bnnz._target.data_checks import with_rows
from bnnz._target.padding import padded_rows
from bnnz._target.rows import treats_rows_alone
from bnnz._target.target import Target

_MOST_KEPT = 2**26  # the maximum number of values in the cache
_MOST_ROWS = 256  # in one compiled call, so that every larger batch shares its code
_LOG_MOST_VALUES = 23  # log2 of the maximum number of points times rows in one block
_DISTRIBUTIONS = (dist.Distribution, dist.transforms.Transform)
_ARE_KEPT: WeakKeyDictionary[Program, bool] = WeakKeyDictionary()


def make_mixture(
    target: Target, points: dict[str, np.ndarray], weights: np.ndarray, x: Any
) -> Mixture:
    """A model's predictions at `x`, in the way that suits its size."""
    program = target.program
    has_independent_rows = target.padding or (program.is_built_in and program.is_pure)
    if program.is_heavy(min(len(x), _MOST_ROWS) if has_independent_rows else len(x)):
        return _Blockwise(target, points, weights, x)
    return (_Independent if has_independent_rows else Mixture)(target, points, weights, x)


class _Independent(Mixture):
    """Predictions for a model with independent rows, which run in blocks of a few padded sizes.

    Each mixture from `parts` caches its blocks' distributions, so that the network runs only once.
    """

    def __init__(self, target: Target, points: Any, weights: np.ndarray, x: np.ndarray) -> None:
        super().__init__(target, points, weights, x[:1])
        self._most_points = self._block
        self._kept: dict[tuple[bytes, int], Any] | None = None
        self._set_rows(np.asarray(x), len(padded_rows(np.arange(min(len(x), _MOST_ROWS)))))

    def parts(self, size: int) -> Iterator[Mixture]:
        size, keeps = math.ceil(size / _MOST_ROWS) * _MOST_ROWS, _can_be_kept(self)
        for start in range(0, len(self._table), size):
            part = copy.copy(self)
            part._kept = {} if keeps else None
            part._set_rows(self._table[start : start + size], self._size)
            yield part

    def _set_rows(self, x: np.ndarray, size: int) -> None:
        self._table, self._size, self.shape = x, size, (len(x), *self.shape[1:])
        self._block = min(self._most_points, 2 ** max(0, _LOG_MOST_VALUES - len(x).bit_length()))

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        row_blocks, shape = Blocks.padded(self.shape[0], self._size), (self._size, *self.shape[1:])

        def evaluate(places: np.ndarray) -> Any:
            drawn, found = chosen[places], []
            points = functools.cache(lambda: jax.device_put(take(self._points, drawn)))
            for number, rows in enumerate(row_blocks.rows):
                own = _fold_in(argument[places], number) if per_draw else take(argument, rows)
                x = self._table[rows]
                if self._kept is None or per_draw:
                    found.append(
                        evaluated(self.program, statistic, shape, per_draw, points(), x, own)
                    )
                    continue
                if (key := (drawn.tobytes(), number)) not in self._kept:
                    self._kept[key] = _distributions(self.program, points(), x)
                found.append(_apply_each(self.program, statistic, shape, *self._kept[key], own))
            return jax.tree.map(lambda *parts: np.hstack(parts)[:, : self.shape[0]], *found)

        for places, values in Blocks.padded(len(chosen), self._block).map(evaluate):
            yield chosen[places], values


_fold_in = jax.jit(jax.vmap(jax.random.fold_in, (0, None)))


def _can_be_kept(mixture: _Independent) -> bool:
    """Whether the model's distributions can be cached.

    An instance of a user's own class may lose attributes when compiled code returns it.
    """
    program = mixture.program
    if program not in _ARE_KEPT:
        classes: set[type] = set()

        def note(node: Any) -> bool:
            classes.add(type(node))
            return False

        point, x = jax.device_put((take(mixture._points, 0), padded_rows(mixture.x)))
        require_unchanged(program)
        jax.eval_shape(lambda: len(jax.tree.leaves(distribution(program, point, x), note)))
        libraries = {
            kind.__module__.partition(".")[0]
            for kind in classes
            if issubclass(kind, _DISTRIBUTIONS)
        }
        _ARE_KEPT[program] = libraries <= {"numpyro", "bnnz"}
    return _ARE_KEPT[program]


class _Blockwise(Mixture):
    """Predictions for a large model, computed for one draw and one block of rows at a time.

    Each block's distribution is cached if there is room, so that the network runs only once.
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


@jit()
def _distributions(program: Program, points: dict[str, jax.Array], x: jax.Array) -> Any:
    """Each point's distribution, and its PRNG key data if it has any."""
    require_unchanged(program)
    return jax.vmap(lambda point: distribution(program, point, x))(points), points.get(POINT_KEY)


@jit("statistic", "shape")
def _apply_each(
    program: Program, statistic: Statistic, shape: Any, fns: Any, key_data: Any, argument: Any
) -> Any:
    def one(fn: Any, key_data: Any) -> Any:
        return statistic(component(program, fn, shape, key_data), argument)

    return jax.vmap(one)(fns, key_data)


@jit("statistic", "shape")
def _apply(
    program: Program, statistic: Statistic, shape: Any, fn: Any, key_data: Any, argument: Any
) -> Any:
    return statistic(component(program, fn, shape, key_data), argument)
