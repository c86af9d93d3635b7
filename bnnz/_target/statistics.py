"""A model's running statistics, such as batch norm's, for each point of a posterior."""

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import Blocks
from bnnz._compile.cache import jit
from bnnz._model.execution import execute, from_values, state_of
from bnnz._target.rows import each, mean_over, predicted_terms
from bnnz._target.target import Target, Values

_STATISTICS_ROWS = 4096  # enough to fix a mean to 2% of its standard deviation


def with_statistics(
    target: Target, points: dict[str, np.ndarray], blocks: Blocks | None
) -> dict[str, np.ndarray]:
    """The points, each with its own running statistics.

    They are where the running averages would settle if the point stood still. So they never lag
    behind a chain, and do not depend on the momentum of the averages.
    """
    if not target.program.statistics:
        return points
    some = blocks and blocks.first(_STATISTICS_ROWS)
    found = [jax.device_get(mean_over(some, _settled, target, point)) for point in each(points)]
    return points | {name: np.stack([own[name] for own in found]) for name in found[0]}


def as_in_prediction(batch: Target, position: Values) -> jax.Array:
    """The log density with the batch's statistics held still, as they are in prediction."""
    values = batch.values(position)
    held = _fixed_point(batch, batch.key_data, jax.lax.stop_gradient(values))
    terms = predicted_terms(batch, from_values(values), held)
    return batch.densities(position)[0] + terms.sum() / batch.likelihood_temperature


@jit()
def _settled(target: Target, rows: jax.Array | None, key_data: jax.Array, values: Values) -> Values:
    return _fixed_point(target.on_rows(rows), key_data, values)


def _fixed_point(batch: Target, key_data: jax.Array | None, values: Values) -> Values:
    """That of s -> momentum * s + news, from its values at two starts."""
    program, far = batch.program, 2.0**60

    def renewed(given: Values) -> Values:
        sites = execute(program.model, batch.x, batch.y, lambda p: values[p.name], key_data, given)
        return {name: value for name, value in state_of(sites).items() if name in given}

    shapes = {name: jnp.zeros(shape) for name, shape in program.statistics}
    news, kept = renewed(shapes), renewed({name: zeros + far for name, zeros in shapes.items()})
    return {name: news[name] / (1 - (kept[name] - news[name]) / far) for name in news}
