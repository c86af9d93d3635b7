"""Whether a `factor` site belongs to the likelihood or to the prior.

It is likelihood if it is computed from y, or if the model would otherwise have none.
`infer={"likelihood": ...}` overrules that. A factor of other data than y could be either: a penalty
on the fitted values, or the term of some censored rows. The posterior is the same both ways, so the
user is asked only when the answer depends on it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpyro.ops.provenance import eval_provenance

from bnnz._compile import jaxprs
from bnnz._model import imputation, observed
from bnnz._model.execution import Sites, execute, from_values, likelihood_sites, log_density_of


class Roles(NamedTuple):
    """The factors that count as prior, and those whose role is only a guess."""

    prior: tuple[str, ...] = ()
    undeclared: tuple[str, ...] = ()


def roles(model: Callable[..., Any], x: Any, y: Any, values: dict[str, Any], sites: Sites) -> Roles:
    """Those of the factors among these sites. `values` has the latents' shapes."""
    seen = likelihood_sites(sites)
    if not (factors := [name for name, site in seen.items() if observed.is_factor(site)]):
        return Roles()

    def terms(**inputs: Any) -> dict[str, Any]:
        found = execute(model, inputs["/x"], inputs["/y"], from_values(inputs))
        return {name: log_density_of(found[name]) for name in factors}

    def term(name: str, x: Any, y: Any, values: dict[str, Any]) -> Any:
        return terms(**values, **{"/x": x, "/y": y})[name]

    def uses_other_data(name: str) -> bool:
        (uses_x, *_), captures = jaxprs.arguments_used(partial(term, name), x, y, values)
        return uses_x or captures

    sources = eval_provenance(terms, **values, **{"/x": x, "/y": y})
    stated = {name: sites[name]["infer"].get("likelihood") for name in factors}
    guessed = [name for name in factors if stated[name] is None and "/y" not in sources[name]]
    prior = [n for n in factors if n in guessed or (stated[n] is not None and not stated[n])]
    if len(prior) < len(seen):
        return Roles(tuple(prior), tuple(filter(uses_other_data, guessed)))
    # There is no other likelihood. One factor must be it, but of several some may be penalties.
    return Roles(tuple(n for n in prior if n not in guessed), tuple(guessed) * (len(guessed) > 1))


def require_roles(undeclared: tuple[str, ...], reason: str) -> None:
    """Raise if any factor's role is a guess. `reason` says why that now matters."""
    if imputation.CORRECTION in undeclared:
        raise ValueError(
            f"{reason}, but the missing values inside this series are imputed, and their density "
            "belongs to both the likelihood and the prior. Fit a part of the series that has no "
            "missing values."
        )
    for name in undeclared:
        raise ValueError(
            f"{reason}, so it matters whether the factor {name!r} is part of the likelihood or of "
            "the prior. It is not computed from y, so declare its role: put it inside `with "
            "numpyro.handlers.infer_config(config_fn=lambda site: {'likelihood': True})`, or "
            "use False for the prior."
        )
