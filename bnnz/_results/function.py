"""A posterior as a pure JAX function of the inputs."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd

from bnnz._compile.cache import jit_inner
from bnnz._model.component import Component
from bnnz._model.inspection import require_unchanged
from bnnz._model.program import Program
from bnnz._results.mixture import require_response, statistic_at
from bnnz._results.sites import Site
from bnnz._tables import frames
from bnnz._tables.columns import Columns
from bnnz._tables.encoding import Numbers, Scaling
from bnnz._tables.kinds import EMPTY, NUMBER


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """Some draws of one model, and the maps between its units and the user's.

    Attributes:
        places, fills: For each input of the model, the index of the user's column that it comes
            from, and the value to use where that column is NaN. An index of -1 - j stands for the
            missingness indicator of column j.
    """

    program: Program = dataclasses.field(metadata={"static": True})
    row_shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    points: dict[str, Any]
    x: Scaling
    y: Scaling | None
    places: Any = None
    fills: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MeanFunction:
    """See `Result.function`. `order` permutes the members' draws into the requested order."""

    members: tuple[Member, ...]
    order: Any
    columns: tuple[Any, ...] | None = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Any) -> jax.Array:
        if isinstance(table := frames.as_pandas(x), pd.DataFrame):
            x = np.asarray(frames.match_columns("x", table, self.columns), float)
        x, row_shape = jnp.asarray(x), self.members[0].row_shapes[0]
        if not x.ndim or (x.shape[1:] != row_shape and not {x.shape[1:], row_shape} <= {(), (1,)}):
            raise ValueError(
                f"x must have the shape {('rows', *row_shape)}, but has {x.shape}. Keep the row "
                "axis even for a single row, as in x[None]."
            )
        x = x.reshape(len(x), *row_shape)
        with numpyro.handlers.block():  # which hides the network's sites from an enclosing model
            return jnp.concatenate([_means(member, x) for member in self.members])[self.order]

    def __repr__(self) -> str:
        return f"<The mean of y as a JAX function, under each of {len(self.order)} draws>"


def column_names(encoding: Numbers) -> tuple[Any, ...] | None:
    """The column names of the user's table, if it had any."""
    return encoding.columns and tuple(dict.fromkeys(encoding.sources))


def member_of(site: Site, points: dict[str, np.ndarray]) -> Member:
    """Build a `Member`. Raises ValueError unless the mean is a fixed function of numeric x."""
    program, encoding = site.padded.program, site.encoding
    _require_function(site)
    places = fills = None
    row_shape = encoding.x.row_shape
    if isinstance(reader := encoding.x.reader, Columns):
        places, fills = _numeric_columns(reader)
        row_shape = (len(reader.columns),)
    elif reader is not None:
        raise ValueError(
            "function needs a model that was fitted with x as one array, not as a dict or None."
        )
    y = encoding.y.scaling if isinstance(encoding.y, Numbers) else None
    shapes = row_shape, site.target.y.shape[1:]
    with jax.ensure_compile_time_eval():
        return jax.device_put(Member(program, shapes, points, encoding.x.scaling, y, places, fills))


def _require_function(site: Site) -> None:
    program = site.target.program
    predicting = program.predicting
    if site.is_autoregressive or predicting.ties_rows or require_response(program).joins_rows:
        cause = "has dependent rows, as a series or a Gaussian process does"
    elif predicting.is_random or predicting.row_latents or predicting.samples_moments:
        cause = "draws random numbers to predict its mean"
    else:
        return
    raise ValueError(
        f"The model {cause}, so there is no fixed function from x to its mean. Use predict."
    )


def _numeric_columns(reader: Columns) -> tuple[np.ndarray, np.ndarray]:
    places, fills = [], []
    for number, column in enumerate(reader.columns):
        if column.kind not in (NUMBER, EMPTY):
            raise ValueError(
                f"function needs numeric inputs, but column {column.name!r} holds {column.kind} "
                "values. Code it as numbers before the fit, or use predict."
            )
        is_learned = column.num_gaps >= column.imputed_below
        places += [number, *[-1 - number] * bool(column.num_gaps)]
        fills += [column.fill[0] if is_learned else np.nan, *[1.0] * bool(column.num_gaps)]
    return np.array(places), np.array(fills)


@jit_inner()
def _means(member: Member, x: jax.Array) -> jax.Array:
    program = member.program
    require_unchanged(program)
    if member.places is not None:
        is_flag = member.places < 0
        x = x[:, jnp.where(is_flag, -1 - member.places, member.places)]
        x = jnp.where(jnp.isnan(x), member.fills, jnp.where(is_flag, 0.0, x))
    x = member.x.encoded(x).astype(program.data[0].dtype)
    shape = (len(x), *member.row_shapes[1])
    one = partial(statistic_at, program, Component.moments, shape)
    means, _ = jax.vmap(one, in_axes=(0, None, None))(member.points, x, None)
    return means if member.y is None else member.y.decoded(means)
