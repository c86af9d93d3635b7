"""Treat one of several observed sites as a model of its own, for its columns of y."""

import dataclasses
import math
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from bnnz._compile.cache import jit_once
from bnnz._model import observed
from bnnz._model.adapters import Adapter
from bnnz._model.execution import SUMMED, execute, from_values, probing
from bnnz._model.inspection import inspect_model, require_unchanged
from bnnz._model.program import Program
from bnnz._results.mixture import require_response
from bnnz._tables import arrays, frames
from bnnz._tables.bundles import Bundle
from bnnz._tables.encoding import Encoding, Imputation, Numbers
from bnnz._tables.labels import Labels
from bnnz._target.data_checks import some_points, with_rows
from bnnz._target.padding import padded
from bnnz._target.series import is_autoregressive
from bnnz._target.target import Target, Values


class Site(NamedTuple):
    """What predicts one observed site.

    Attributes:
        target, encoding: The target and encoding of a model that observes only this site.
        padded: That target on padded rows, if the rows of its predictions are independent.
        whole_target, whole, imputation: The fitted target, the encoding of its y, and its plan for
            imputing missing values.
        observers: The indices of each observed site's columns in the whole y, in the model's order.
        columns: The indices of this site's columns, or None if it observes all of them.
        masked_by_others: Whether this site's mask depends on other columns of y.
        is_autoregressive: Whether a row's distribution is computed from earlier rows of y.
    """

    target: Target
    encoding: Encoding
    padded: Target
    whole_target: Target
    whole: Numbers | Labels
    imputation: Imputation | None
    observers: dict[str, np.ndarray]
    columns: np.ndarray | None = None
    masked_by_others: bool = False
    is_autoregressive: bool = False

    @property
    def program(self) -> Program:
        """The program of the whole model."""
        return self.whole_target.program

    @property
    def reads_y(self) -> bool:
        """Whether scoring must give y to the model: for its lags or its censoring indicators."""
        name = require_response(self.target.program).name
        has_flags = name in self.program.censored and name in self.program.reads_y
        return self.is_autoregressive or has_flags

    def encode_whole(self, y: Any) -> np.ndarray:
        """A whole y, which may have missing values, in the model's units."""
        if self.columns is None and isinstance(self.whole, Labels):
            return self.whole.encode(y)
        try:
            return dataclasses.replace(self.whole, allow_nan=True).encode(y)
        except ValueError as error:
            if self.columns is not None:
                name = require_response(self.target.program).name
                error.add_note(f"Site {name!r} depends on other parts of y, so pass all of y.")
            raise

    def own_targets(self, y: Any) -> Any:
        """Extract this site's part of a whole y, with any index. Any other y is that part."""
        if self.columns is None:
            return y
        assert isinstance(self.whole, Numbers)
        if isinstance(self.whole.reader, Bundle) and hasattr(y, "keys"):
            key = self.whole.reader.sources[self.columns[0]]
            if self.whole.reader.sources.count(key) == len(self.columns) and key in y:
                return y[key]
        elif frames.as_array("y", y)[0:1].size == len(self.columns):
            names = self.whole.columns
            return frames.match_columns("y", y, names and tuple(names[i] for i in self.columns))
        table = dataclasses.replace(self.whole, allow_nan=True).read(y).numbers
        own = table.reshape(len(table), -1)[:, self.columns]
        return own.reshape(len(table), *self.encoding.y.row_shape)

    def seen_in_whole(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Which of this site's entries are unmasked, given the whole encoded y."""
        name, point = (
            require_response(self.target.program).name,
            some_points(self.whole_target, 1)[0],
        )
        mask = _mask(with_rows(self.whole_target, x, y), point, name)
        return np.asarray(mask).reshape(len(x), *self.encoding.y.row_shape)


def columns_by_site(target: Target) -> dict[str, np.ndarray]:
    """The column indices of each site that observes some columns of y untransformed."""
    require_unchanged(target.program)
    y, point = np.asarray(target.y), some_points(target, 1)[0]
    table, found = y.reshape(len(y), -1), {}
    numbered = np.broadcast_to(np.arange(table.shape[1], dtype=y.dtype), table.shape)
    real, places = (
        jax.device_get(_observed(with_rows(target, target.x, own), point))
        for own in (y, numbered.reshape(y.shape))
    )
    for name, values in real.items():
        if np.shape(values)[:1] == (len(y),):
            columns = np.ravel(places[name][0]).clip(0, table.shape[1] - 1).astype(int)
            is_seen = ~np.isnan(own := table[:, columns])
            if (
                np.array_equal(values.reshape(own.shape)[is_seen], own[is_seen])
                and (places[name].reshape(own.shape) == columns).all()
            ):
                found[name] = columns
    return found


def find_site(target: Target, encoding: Encoding, name: str | None) -> Site:
    """The site of this name, or the only one. Raises ValueError if there is no such site."""
    response, is_packed = target.program.response, getattr(encoding.y, "reader", None)
    if response and not is_packed and name in (None, response.name, _shown(response.name)):
        observers = {response.name: np.arange(math.prod(target.y.shape[1:]))}
        is_series = not response.joins_rows and is_autoregressive(target, response.name)
        whole = target, encoding.y, encoding.imputation, observers
        return Site(target, encoding, _padded(target), *whole, is_autoregressive=is_series)
    found = columns_by_site(target)
    if not found:
        raise ValueError(
            "Predictions need a site that observes y itself, or whole columns of it, but this "
            "model observes other parts or functions of y. Use obs=y, with a "
            "TransformedDistribution if necessary, or pass Result.draws to "
            "numpyro.infer.Predictive."
        )
    matches = [own for own in found if name in (None, own, _shown(own))]
    if len(matches) != 1:
        raise ValueError(
            f"The model observes the sites {list(map(_shown, found))}. Name one, as in "
            f"predict(x, site={_shown(next(iter(found)))!r})."
        )
    columns, y = found[matches[0]], np.asarray(target.y)
    row = np.nan_to_num(y[0]).ravel()
    model = _OneSite(target.program.model, matches[0], tuple(columns), tuple(row), y.shape[1:])
    own = arrays.drop_unit_column(y.reshape(len(y), -1)[:, columns])
    program = inspect_model(model, target.x, own)
    assert program.response is not None
    part: Numbers | Labels = Numbers(
        "y", None, own.shape[1:], program.response.discrete, allow_nan=True
    )
    if program.response.num_classes:
        part = Labels(np.arange(program.response.num_classes), has_fillers=True, allow_nan=True)
    view = with_rows(dataclasses.replace(target, program=program), target.x, own)
    whole = target, encoding.y, encoding.imputation, found
    is_series = not program.response.joins_rows and is_autoregressive(target, matches[0])
    site = Site(
        view,
        dataclasses.replace(encoding, y=part, imputation=None),
        view,
        *whole,
        columns,
        is_autoregressive=is_series,
    )
    if program.response.is_weighted:
        point = some_points(target, 1)[0]
        if not np.array_equal(*(_mask(each, point, matches[0]) for each in (view, target))):
            return site._replace(masked_by_others=True)
    return site


def _padded(target: Target) -> Target:
    require_unchanged(target.program)
    predicting = target.program.predicting
    return padded(target) if predicting.works and not predicting.is_random else target


def _shown(name: str) -> str:
    """Without the suffix that `obs_mask` adds."""
    return name.removesuffix("_observed")


@jit_once()
def _observed(target: Target, point: Values) -> OrderedDict[str, jax.Array]:
    sites = execute(target.program.model, target.x, target.y, from_values(point))
    return OrderedDict((n, site["value"]) for n, site in sites.items() if site.get("is_observed"))


@jit_once("name")
def _mask(target: Target, point: Values, name: str) -> jax.Array:
    site = execute(target.program.model, target.x, target.y, probing(point))[name]
    return observed.weights_of(site, jnp.shape(site["value"])) != 0


@dataclasses.dataclass(frozen=True)
class _OneSite(Adapter):
    """A model that observes one site, for prediction. Other observed sites are drawn anew."""

    name: str
    columns: tuple[int, ...]
    filler: tuple[Any, ...]
    row_shape: tuple[int, ...]

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        if y is None:
            self.model(x, None)
            return
        table = jnp.tile(jnp.asarray(self.filler, y.dtype), (len(y), 1))
        table = table.at[:, np.array(self.columns)].set(y.reshape(len(y), -1))
        with _Alone(self.name, y):
            self.model(x, table.reshape(len(y), *self.row_shape))


class _Alone(Messenger):
    def __init__(self, name: str, y: jax.Array) -> None:
        super().__init__()
        self.name, self.y = name, y

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self.name:
            value = jnp.asarray(msg["value"])
            msg["value"], msg[SUMMED] = self.y.reshape(value.shape).astype(value.dtype), False
        elif msg["type"] == "sample" and (msg["is_observed"] or observed.is_factor(msg)):
            msg["stop"] = True
