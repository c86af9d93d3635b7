"""Posterior averages of a model's distribution for y, in the model's units.

No array of size draws by rows is stored. Each average runs the model again, on one block of draws
at a time and on all the rows, since in a user's model one row may depend on others. Large models
are handled in blockwise.py.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from bnnz._compile.blocks import Blocks, join, take
from bnnz._compile.cache import jit
from bnnz._model import moments, special_cdfs, tempering
from bnnz._model.component import Component
from bnnz._model.execution import (
    POINT_KEY,
    Choose,
    Sites,
    execute,
    for_prediction,
    random_key_data,
    site_named,
)
from bnnz._model.inspection import require_unchanged
from bnnz._model.prior import Prior
from bnnz._model.program import Program, Response
from bnnz._target.target import Target

_BLOCK_ELEMENTS, _MOST_POINTS = 2**21, 256  # in one compiled call
_NEGLIGIBLE = 1e-6  # the points of least weight are dropped, up to this total weight
# The effective number of draws of anything that a model samples at prediction. It estimates a
# standard deviation to 0.8%.
_RANDOM_DRAWS = 8000
JUST_BELOW = 1e-30  # a step below a point mass at zero, too small to pass any other probability
# The name, within a point, of the temperature at which to draw the latents that it lacks.
PRIOR_TEMPERATURE = "/temperature"

Statistic = Callable[[Component, Any], Any]


class Summary(NamedTuple):
    """Each row's log predictive density, and each entry's predictive mean.

    For a real-valued y, `below` is P(Y < y) and `up_to` is P(Y <= y). They differ at a point mass.
    """

    log_prob: Any
    mean: Any
    below: Any = None
    up_to: Any = None


def require_response(program: Program) -> Response:
    """The site that predicts y. Raises ValueError if the model has none."""
    if program.response is None:
        raise ValueError(
            "This needs exactly one site that observes y itself, but the model observes parts or "
            "functions of y. Use one site with obs=y, with a TransformedDistribution if "
            "necessary."
        )
    return program.response


def distribution(program: Program, point: dict[str, jax.Array], x: jax.Array) -> Any:
    """The distribution of y at x, under one point and its running statistics."""
    name = require_response(program).name
    return site_named(sites_at(program, point, x, None, name), name)["fn"]


def sites_at(
    program: Program,
    point: dict[str, jax.Array],
    x: jax.Array,
    y: jax.Array | None,
    name: str,
    wrap: Callable[[Choose], Choose] = lambda choose: choose,
) -> Sites:
    """The sites of a run that predicts the site `name`. Latents that the point lacks are drawn."""
    key_data = point.get(POINT_KEY)
    tempered = [s.name for s in program.latents if s.tempering != tempering.UNTOUCHED]

    def temper(prior: Prior) -> Prior:
        if PRIOR_TEMPERATURE not in point or prior.name not in tempered:
            return prior
        base, _ = tempering.closed_form(prior.base, point[PRIOR_TEMPERATURE])
        if base is None:
            raise ValueError(
                f"Site {prior.name!r} cannot be drawn afresh from its tempered prior. Fit with "
                "infer={'tempered': False} on it, or temper the likelihood alone."
            )
        return prior._replace(base=base)

    choose = wrap(for_prediction(point, key_data, name, temper))
    try:
        return execute(program.model, x, y, choose, key_data, point)
    except (TypeError, AttributeError) as error:
        error.add_note(
            "To predict, bnnz calls model(x, None), with x as floats. Take sizes from x, not y, "
            "and cast any counts in x with .astype(int)."
        )
        raise


def component(program: Program, fn: Any, shape: Any, key_data: jax.Array | None) -> Component:
    """The response's distribution under one point, with the point's PRNG key data if any."""
    if math.prod(fn.shape()) > math.prod(shape):
        raise ValueError(
            f"For a y of shape {shape}, the model gives a distribution of {fn.shape()}."
        )
    key_data = jnp.zeros(2, jnp.uint32) if key_data is None else key_data
    return Component(fn, shape, require_response(program).num_classes, key_data)


def statistic_at(
    program: Program, statistic: Statistic, shape: Any, point: Any, x: jax.Array, argument: Any
) -> Any:
    """A statistic of y, which has this shape, under one point."""
    fn = distribution(program, point, x)
    return statistic(component(program, fn, shape, point.get(POINT_KEY)), argument)


class Mixture:
    """A model's predictions at the inputs `x`, over weighted points.

    A latent that the points lack is drawn from its prior.

    Attributes:
        first_row: The place of these rows in the training series, if they are part of it.
    """

    first_row: int | None = None

    def __init__(
        self,
        target: Target,
        points: dict[str, np.ndarray],
        weights: np.ndarray,
        x: np.ndarray,
        is_random: bool = False,
    ) -> None:
        program, row_shape = target.program, target.y.shape[1:]
        self.discrete = require_response(program).discrete
        lightest = np.argsort(weights, kind="stable")
        kept = lightest[np.cumsum(weights[lightest]) > _NEGLIGIBLE]
        names = (*(latent.name for latent in program.latents), *dict(program.discrete))
        is_random |= program.predicting.is_random or program.predicting.samples_moments
        is_random |= any(name not in points for name in names)
        repeats = is_random and not program.is_heavy(len(x))
        self._copies = math.ceil(_RANDOM_DRAWS * np.sum(weights**2)) if repeats else 1
        kept = np.repeat(kept, self._copies)
        self.program, self.x, self.shape = program, jax.device_put(x), (len(x), *row_shape)
        is_whole = np.array_equal(kept, np.arange(len(weights)))
        self._points = dict(points) if is_whole else take(points, kept)
        if is_random:
            rng = np.random.default_rng(0)
            self._points[POINT_KEY] = random_key_data(rng, len(kept))
        self._weights, self.num_points = weights[kept] / weights[kept].sum(), len(kept)
        self._block = int(
            np.clip(_BLOCK_ELEMENTS // max(len(x), program.dimension), 1, _MOST_POINTS)
        )

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the variance of the draws' means, and the mean of their variances."""
        origin, sums = None, np.zeros(())
        for weights, (means, variances) in self.weighted_moments():
            if origin is None:  # sums about a nearby value do not cancel
                origin = means[0].astype(np.float64)
            offsets = means - origin
            sums = sums + [np.tensordot(weights, a, 1) for a in (offsets, offsets**2, variances)]
        between = sums[1] - sums[0] ** 2
        if self.program.predicting.samples_moments:  # each mean has a sampling error of its own
            between -= sums[2] / moments.NUM_SAMPLES
        return origin + sums[0], np.maximum(between, 0.0), sums[2]

    def log_prob(self, y: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        """Each row's log density, of the entries that are `seen`."""
        total = np.full(len(y), -np.inf)
        for weights, values in self.weighted_log_probs(y, seen):
            peak = np.nan_to_num(values.max(axis=0), neginf=0.0)
            with np.errstate(divide="ignore"):
                total = np.logaddexp(total, peak + np.log(weights @ np.exp(values - peak)))
        return total

    def weighted_log_probs(
        self, y: np.ndarray, seen: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Block by block, the points' weights, and each row's log density under each."""
        return self._weighted(Component.log_prob, (y, seen))

    def cdf(self, *ys: np.ndarray) -> np.ndarray:
        """The marginal distribution function at each y, on a new leading axis.

        Raises NotImplementedError if there is none.
        """
        total, argument = np.zeros(()), tuple(np.asarray(y, jnp.result_type(float)) for y in ys)
        for weights, found in self._weighted(_cdfs, argument):
            total = total + [np.tensordot(weights, special_cdfs.finished(f), 1) for f in found]
        return total

    def parts(self, size: int) -> Iterator["Mixture"]:
        """Split the rows into mixtures of about `size` rows, for making many passes over them."""
        yield self

    def summary(self, y: np.ndarray) -> Summary:
        """Compute the `Summary` of y in one pass over the points. NaN marks a missing value."""
        blocks = [values for _, values in self._weighted(_summary, y)]
        found, weights = join(blocks), self._weights
        log_prob = logsumexp(found.log_prob + np.log(weights)[:, None], axis=0)
        averages = jax.tree.map(lambda part: np.tensordot(weights, part, 1), found[1:])
        return Summary(log_prob, *averages)

    def bounds(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The least and the greatest true value of each entry of y, if the site is censored."""
        if require_response(self.program).name not in self.program.censored:
            return None
        ((_, found),) = self._blocks(Component.bounds, np.zeros(1, int), jax.device_put(y), False)
        return take(found, 0)

    def sample(self, count: int, seed: int, noise: bool = True) -> np.ndarray:
        """Draws of y, or of its mean. All rows of one draw come from the same point."""
        chosen = np.random.default_rng(seed).choice(len(self._weights), count, p=self._weights)
        if not noise:
            return self._means(chosen)
        keys = jax.random.split(jax.random.key(seed), count)
        return np.concatenate([v for _, v in self._blocks(Component.sample, chosen, keys, True)])

    def some_means(self, count: int) -> np.ndarray:
        """The mean of y under `count` points, resampled systematically to have equal weights."""
        levels = (np.arange(count) + 0.5) / count
        return self._means(np.searchsorted(np.cumsum(self._weights), levels))

    def pointwise(self, y: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        """Each row's log density under each point. Equally weighted points keep their order."""
        blocks = self.weighted_log_probs(y, seen)
        return np.concatenate([values for _, values in blocks])[:: self._copies]

    def weighted_moments(self) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        """Block by block, the points' weights, and the mean and variance of y under each."""
        return self._weighted(Component.moments, None)

    def _means(self, chosen: np.ndarray) -> np.ndarray:
        blocks = self._blocks(Component.moments, chosen, None, False)
        return np.concatenate([means for _, (means, _) in blocks])

    def _weighted(self, statistic: Statistic, argument: Any) -> Iterator[tuple[np.ndarray, Any]]:
        everyone = np.arange(len(self._weights))
        for rows, values in self._blocks(statistic, everyone, argument, False):
            yield self._weights[rows], values

    def _blocks(
        self, statistic: Statistic, chosen: np.ndarray, argument: Any, per_draw: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Block by block, some of the chosen points, and the statistic under each."""
        argument = argument if per_draw else jax.device_put(argument)

        def evaluate(places: np.ndarray) -> Any:
            points, own = (
                take(self._points, chosen[places]),
                argument[places] if per_draw else argument,
            )
            shape = (len(self.x), *self.shape[1:])
            return evaluated(self.program, statistic, shape, per_draw, points, self.x, own)

        for places, values in Blocks.padded(len(chosen), self._block).map(evaluate):
            yield chosen[places], values


def _cdfs(own: Component, ys: tuple[jax.Array, ...]) -> tuple[Any, ...]:
    return tuple(map(own.cdf, ys))


def _summary(own: Component, y: jax.Array) -> Summary:
    found = Summary(own.log_prob((y, ~jnp.isnan(y))), own.moments(None)[0])
    if own.num_classes:
        return found
    below, up_to = jax.vmap(own.cdf)(jnp.stack([y - JUST_BELOW, y]))
    return found._replace(below=below, up_to=up_to)


@jit("statistic", "shape", "per_draw")
def evaluated(
    program: Program,
    statistic: Statistic,
    shape: tuple[int, ...],
    per_draw: bool,
    points: dict[str, jax.Array],
    x: jax.Array,
    argument: Any,
) -> Any:
    """A statistic under each point. Its argument is shared, or if `per_draw`, one for each."""
    require_unchanged(program)
    one = partial(statistic_at, program, statistic, shape)
    return jax.vmap(one, in_axes=(0, None, 0 if per_draw else None))(points, x, argument)
