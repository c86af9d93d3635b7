"""Draws of the discrete latents, which the samplers never see."""

import dataclasses

import jax
import numpy as np

from bnnz._compile.blocks import count_rows
from bnnz._compile.cache import jit_once
from bnnz._model import enumeration
from bnnz._model.execution import (
    DRAW_KEY,
    POINT_KEY,
    Choose,
    as_key,
    execute,
    from_values,
    random_key_data,
)
from bnnz._target.data_checks import some_points
from bnnz._target.target import Target, Values, map_points


def with_discrete(
    target: Target, points: dict[str, np.ndarray], seed: int
) -> dict[str, np.ndarray]:
    """The points, each with a draw of the discrete latents given it and the data."""
    if not target.program.discrete or target.program.undrawn:
        return points
    key_data = random_key_data(np.random.default_rng([seed, 2]), count_rows(points))
    return points | map_points(_draw, target, points | {POINT_KEY: key_data})


def require_true_sum(target: Target) -> None:
    """Raise if enumeration gets a term of its sum wrong, as it does when entries interact.

    NumPyro has no way to force the steps of a loop, so a model with those goes unchecked.
    """
    found = _one_term(target, some_points(target, 1)[0])
    if found is not None and not np.isclose(
        found[0], found[1], rtol=2e-5, atol=1e-2, equal_nan=True
    ):
        raise ValueError(
            f"{[name for name, _ in target.program.discrete]} cannot be summed out correctly. Each "
            "entry of a discrete latent in a plate may affect only the same entry of the plate's "
            "other sites, and the model must broadcast over extra axes on the left. If entries "
            "interact, sample each as a separate site."
        )


def _draw(target: Target, point: Values) -> Values:
    model = target.program.model
    assert isinstance(model, enumeration.Summed)
    key, other = jax.random.split(as_key(point[POINT_KEY]))
    given = enumeration.draw_given(model, target.x, target.y, point, key) if model.names else {}
    shapes = dict(target.program.discrete)
    given = {name: value.reshape(shapes[name]) for name, value in given.items()}
    sites = execute(_unsummed(model), *_at(target, point), None, given | {DRAW_KEY: other})
    return {name: sites[name]["value"] for name in shapes}


@jit_once()
def _one_term(target: Target, point: Values) -> jax.Array | None:
    model = target.program.model
    assert isinstance(model, enumeration.Summed)
    sites = execute(_unsummed(model), *_at(target, point), None, {DRAW_KEY: jax.random.key(0)})
    if not model.names or model.is_chain or model.undrawn:
        return None
    drawn = {name: sites[name]["value"] for name, _ in target.program.discrete}
    return enumeration.one_term(model, target.x, target.y, point | drawn)


def _unsummed(model: enumeration.Summed) -> enumeration.Summed:
    return dataclasses.replace(model, names=())


def _at(target: Target, point: Values) -> tuple[jax.Array, jax.Array, Choose]:
    return target.x, target.y, from_values(point)
