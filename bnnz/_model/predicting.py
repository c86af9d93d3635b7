"""Read the branch of a model that predicts, where y is None."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bnnz._compile import jaxprs
from bnnz._model import observed
from bnnz._model.component import Component
from bnnz._model.execution import KEY_DATA, execute, for_prediction, site_named
from bnnz._model.prior import Prior
from bnnz._model.program import Predicting, Response

# The events over all the rows whose later entries can be drawn given their earlier ones.
_EXTENDED = (dist.MultivariateNormal, dist.GaussianRandomWalk)


def inspect_predicting(
    model: Callable[..., Any], x: Any, y: Any, response: Response | None, values: dict[str, Any]
) -> tuple[Predicting, list[Any]]:
    """Describe it, and give its traces on the training rows and on one more, or None for each.

    The second tells len(x) from a constant that happens to equal it. `values` has the latents'
    shapes.
    """
    if response is None:
        return Predicting(works=False, takes_any_rows=False), []
    shapes: dict[int, dict[str, tuple[int, ...]]] = {}  # by the number of rows
    events: dict[str, set[tuple[int, ...]]] = {}
    looped: set[str] = set()
    sampled: list[bool] = []
    families: dict[str, type] = {}

    def probe(key_data: jax.Array, given: Any, x: jax.Array, y: jax.Array) -> Any:
        own = shapes.setdefault(len(x), {})
        draw = for_prediction(given, key_data, response.name)

        def choose(prior: Prior) -> jax.Array:
            own[prior.name] = prior.shape
            events.setdefault(prior.name, set()).add(tuple(prior.base.event_shape))
            families[prior.name] = type(prior.base)
            value = draw(prior)
            return value if value.shape == prior.shape else jnp.resize(value, prior.shape)

        sites = execute(model, x, None, choose, key_data)
        for name in (name for name, site in sites.items() if site["type"] == "innovated"):
            own[name] = sites[name]["value"].shape
            looped.update([name] if len(x) in own[name] else [])
        fn = site_named(sites, response.name)["fn"]
        sampled.append(Component(fn, y.shape, None).samples_moments())
        if response.joins_rows:
            return observed.log_prob(fn, y.reshape(fn.shape()))
        return Component(fn, y.shape, None).log_prob((y, None))

    def trace(num_rows: int) -> Any:
        data = (jax.ShapeDtypeStruct((num_rows, *a.shape[1:]), a.dtype) for a in (x, y))
        try:
            return jax.jit(probe).trace(KEY_DATA, values, *data)
        except Exception:  # a fit needs no predictions, and the fault will show if any are made
            return None

    same, more = trace(x.shape[0]), trace(x.shape[0] + 1)
    trace(2 * x.shape[0])  # a number of groups may follow that of the rows in steps
    row_latents = tuple(
        name
        for name, value in values.items()
        if any(own.get(name, value.shape) != value.shape for own in shapes.values())
    )
    held = jaxprs.constant_shapes(same.jaxpr) if same else []
    held += [value.shape for value in values.values()]
    captures = same and not more and any(x.shape[0] in shape for shape in held)
    joint = [name for name in row_latents if len(events.get(name, ())) > 1]
    predicting = Predicting(
        works=bool(same),
        takes_any_rows=bool(more),
        captures_rows=bool(captures),
        row_latents=row_latents,
        ties_rows=bool(looped or joint),
        extends_latents=all(families[name] in _EXTENDED for name in joint),
        is_process=bool(same) and not looped and jaxprs.uses_lapack(same.jaxpr),
        samples_moments=response.num_classes is None and any(sampled),
        is_random=bool(same) and jaxprs.uses_first_argument(same.jaxpr.jaxpr),
    )
    return predicting, [same, more]
