"""Find what makes a likelihood more than a function of the latents: chance, and running state."""

from collections.abc import Callable
from typing import Any

import jax
from numpyro.ops.provenance import eval_provenance

from bnnz._compile import jaxprs
from bnnz._model.execution import KEY_DATA, execute, log_density_of, state_of


def find(
    model: Callable[..., Any], x: Any, y: Any, values: dict[str, Any], state: dict[str, Any]
) -> tuple[bool, tuple[str, ...]]:
    """Whether the densities use random numbers, and which arrays of `state` the model updates.

    Raises:
        ValueError: If a density depends on such an array, and so on the course of the run.
    """

    def run(**inputs: Any) -> tuple[Any, Any]:
        given = {name: inputs[name] for name in state}
        data, key_data = (inputs["/x"], inputs["/y"]), inputs["/key"]
        sites = execute(model, *data, lambda prior: inputs[prior.name], key_data, given)
        densities = [log_density_of(site) for site in sites.values() if site["type"] == "sample"]
        return densities, state_of(sites)

    others = {"/x": x, "/y": y, "/key": KEY_DATA}
    densities, renewed = eval_provenance(run, **values, **state, **others)
    used = set().union(*jax.tree.leaves(densities))
    statistics = tuple(name for name in state if set(renewed[name]) - {name})
    for name in used.intersection(statistics):
        raise ValueError(
            f"The likelihood depends on the mutable state {name!r}, which the model also updates. "
            "Use running statistics only for prediction, that is, when y is None."
        )

    # A loop carries a key whether it draws or not, and provenance cannot tell those apart.
    def densities_under(key_data: jax.Array, inputs: dict[str, Any]) -> Any:
        return run(**inputs | {"/key": key_data})[0]

    is_random = (
        "/key" in used
        and (jaxprs.arguments_used(densities_under, KEY_DATA, values | state | others)[0][0])
    )
    return is_random, statistics
