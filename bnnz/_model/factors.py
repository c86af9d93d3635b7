"""Whether a `factor` site belongs to the likelihood or to the prior.

It is likelihood if it is computed from y, or if the model would otherwise have none.
`infer={"likelihood": ...}` overrules that.
"""

from collections.abc import Callable
from typing import Any

from numpyro.ops.provenance import eval_provenance

from bnnz._model import observed
from bnnz._model.execution import Sites, execute, from_values, likelihood_sites, log_density_of


def of_prior(
    model: Callable[..., Any], x: Any, y: Any, values: dict[str, Any], sites: Sites
) -> tuple[str, ...]:
    """The prior's factors among these sites. `values` has the latents' shapes."""
    seen = likelihood_sites(sites)
    if not (factors := [name for name, site in seen.items() if observed.is_factor(site)]):
        return ()

    def terms(**inputs: Any) -> dict[str, Any]:
        found = execute(model, inputs["/x"], inputs["/y"], from_values(inputs))
        return {name: log_density_of(found[name]) for name in factors}

    sources = eval_provenance(terms, **values, **{"/x": x, "/y": y})
    stated = {name: sites[name]["infer"].get("likelihood") for name in factors}
    prior = [n for n in factors if not ("/y" in sources[n] if stated[n] is None else stated[n])]
    return tuple(name for name in prior if len(prior) < len(seen) or stated[name] is not None)
