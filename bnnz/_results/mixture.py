"""Averages over a posterior of a model's distribution for y, in the model's units.

Nothing of size draws by rows is kept. Each average runs the model again on a block of draws at a
time, and on all the rows, since a user's model may mix them. blockwise.py serves heavy models.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import Blocks, take
from bnnz._compile.cache import jit
from bnnz._model.component import Component
from bnnz._model.execution import execute, from_values, random_words
from bnnz._model.inspection import require_unchanged
from bnnz._model.program import Program, Response
from bnnz._target.target import Target

_BLOCK_ELEMENTS, _MOST_POINTS = 2**21, 256  # in one compiled call
_NEGLIGIBLE = 1e-6  # the lightest points, which together weigh this little, are left out
_WORDS = "/words"

Statistic = Callable[[Component, Any], Any]


def require_response(program: Program) -> Response:
    """The site that predicts y. Raises ValueError if the model has none."""
    if program.response is None:
        raise ValueError(
            "Predictions need exactly one site that observes y itself, and this model observes "
            "parts or functions of y. Use one site with obs=y, with a TransformedDistribution "
            "if need be, or pass Result.draws to numpyro.infer.Predictive."
        )
    return program.response


def require_predictions(target: Target, x: np.ndarray) -> None:
    """Raise what predicting at `x` would raise, without a posterior and without compiling."""
    program, shape = target.program, (len(x), *target.y.shape[1:])
    _require_new_rows(program)
    points = jax.eval_shape(jax.vmap(target.values), np.zeros((1, target.dimension)))
    jax.eval_shape(partial(_evaluate, program, _nothing, shape, False), points, x, None)


def distribution(program: Program, point: dict[str, jax.Array], x: jax.Array) -> Any:
    """The distribution of y at x, under one point and its running statistics."""
    try:
        sites = execute(program.model, x, None, from_values(point), point.get(_WORDS), point)
    except (TypeError, AttributeError) as error:
        error.add_note(
            "To predict, bnnz calls model(x, None), with x as floats. Take sizes from x, not y, "
            "and cast any counts in x with .astype(int)."
        )
        raise
    return sites[require_response(program).name]["fn"]


class Mixture:
    """A model's predictions at the inputs `x`, over weighted points."""

    def __init__(
        self, target: Target, points: dict[str, np.ndarray], weights: np.ndarray, x: np.ndarray
    ) -> None:
        program, row_shape = target.program, target.y.shape[1:]
        self.discrete = _require_new_rows(program).discrete
        lightest = np.argsort(weights, kind="stable")
        kept = lightest[np.cumsum(weights[lightest]) > _NEGLIGIBLE]
        self.program, self.x, self.shape = program, jax.device_put(x), (len(x), *row_shape)
        self._points = {name: values[kept] for name, values in points.items()}
        if program.is_random:  # it may drop units at prediction too, anew for each draw
            rng = np.random.default_rng(0)
            self._points[_WORDS] = random_words(rng, len(kept))
        self._weights, self.num_points = weights[kept] / weights[kept].sum(), len(kept)
        self._block = int(
            np.clip(_BLOCK_ELEMENTS // max(len(x), program.dimension), 1, _MOST_POINTS)
        )

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the variance of the draws' means, and the mean of their variances."""
        origin, sums = None, np.zeros(())
        for weights, (means, variances) in self._weighted(Component.moments, None):
            if origin is None:  # sums about a nearby value do not cancel
                origin = means[0].astype(np.float64)
            offsets = means - origin
            sums = sums + [np.tensordot(weights, a, 1) for a in (offsets, offsets**2, variances)]
        return origin + sums[0], np.maximum(sums[1] - sums[0] ** 2, 0.0), sums[2]

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """Each row's log density."""
        total = np.full(len(y), -np.inf)
        for weights, values in self._weighted(Component.log_prob, y):
            peak = np.nan_to_num(values.max(axis=0), neginf=0.0)
            with np.errstate(divide="ignore"):
                total = np.logaddexp(total, peak + np.log(weights @ np.exp(values - peak)))
        return total

    def cdf(self, y: np.ndarray) -> np.ndarray:
        """The marginal distribution function. Raises NotImplementedError if there is none."""
        blocks = self._weighted(Component.cdf, np.asarray(y, jnp.result_type(float)))
        return sum((np.tensordot(w, values, 1) for w, values in blocks), start=np.zeros(()))

    def sample(self, count: int, seed: int) -> np.ndarray:
        """Draws of y. All rows of one draw come from the same point."""
        chosen = np.random.default_rng(seed).choice(len(self._weights), count, p=self._weights)
        keys = jax.random.split(jax.random.key(seed), count)
        return np.concatenate([v for _, v in self._blocks(Component.sample, chosen, keys, True)])

    def some_means(self, count: int) -> np.ndarray:
        """The mean of y under each of `count` points, so chosen that they weigh alike."""
        chosen = np.searchsorted(np.cumsum(self._weights), (np.arange(count) + 0.5) / count)
        blocks = self._blocks(Component.moments, chosen, None, False)
        return np.concatenate([means for _, (means, _) in blocks])

    def pointwise(self, y: np.ndarray) -> np.ndarray:
        """Each row's log density under each point, in their order if they weigh alike."""
        return np.concatenate([values for _, values in self._weighted(Component.log_prob, y)])

    def _weighted(self, statistic: Statistic, argument: Any) -> Iterator[tuple[np.ndarray, Any]]:
        everyone = np.arange(len(self._weights))
        for rows, values in self._blocks(statistic, everyone, jax.device_put(argument), False):
            yield self._weights[rows], values

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Block by block, some of the chosen points, and the statistic under each."""

        def evaluate(places: np.ndarray) -> Any:
            points, own = (
                take(self._points, chosen[places]),
                argument[places] if per_draw else argument,
            )
            return _evaluate(self.program, statistic, self.shape, per_draw, points, self.x, own)

        for places, values in Blocks.padded(len(chosen), self._block).map(evaluate):
            yield chosen[places], values


@jit("statistic", "shape", "per_draw")
def _evaluate(
    program: Program,
    statistic: Statistic,
    shape: tuple[int, ...],
    per_draw: bool,
    points: dict[str, jax.Array],
    x: jax.Array,
    argument: Any,
) -> Any:
    require_unchanged(program)
    response = require_response(program)

    def one(point: dict[str, jax.Array], argument: Any) -> Any:
        fn = distribution(program, point, x)
        return statistic(Component(fn, shape, response.num_classes), argument)

    return jax.vmap(one, in_axes=(0, 0 if per_draw else None))(points, argument)


def _nothing(component: Component, argument: None) -> None:
    return None


def _require_new_rows(program: Program) -> Response:
    """A latent with one value per training row says nothing about other rows."""
    response = require_response(program)
    for name in program.row_latents:
        raise ValueError(
            f"Site {name!r} has one value per training row, so the model cannot predict new "
            "rows. Integrate the site out, or use Result.draws."
        )
    return response
