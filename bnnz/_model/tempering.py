"""Raise a prior to the power 1/T.

For the common families p^(1/T) = C * q, where q is again a known distribution. A site takes q in
place of p, unless that would change the target, which happens when C depends on a tempered latent.
Such a site keeps the bare power, with no known normaliser, and so serves MCMC only. Where C depends
on a latent that has opted out, dropping it is the point: that latent keeps its prior.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import truncated
from numpyro.ops.provenance import eval_provenance

from bnnz._model import loops
from bnnz._model.execution import execute
from bnnz._model.prior import Prior

UNTOUCHED = "untouched"  # the site has opted out
NORMALISED = "normalised"  # it takes q
POWER = "power"  # it takes the bare power, since q is unknown
HIERARCHY = "hierarchy"  # it takes the bare power, since C depends on a tempered latent
IMPOSSIBLE = "impossible"  # it needs q, for a latent that has opted out, and cannot have it
BARE = (POWER, HIERARCHY)
# The families whose power has infinite mass at some temperatures.
LIMITED = (
    dist.StudentT,
    dist.Cauchy,
    dist.HalfCauchy,
    dist.Gamma,
    dist.InverseGamma,
    dist.Beta,
    dist.Dirichlet,
)
_TRUNCATED = (
    truncated.LeftTruncatedDistribution,
    truncated.RightTruncatedDistribution,
    truncated.TwoSidedTruncatedDistribution,
)


def closed_form(base: Any, temperature: jax.Array) -> tuple[dist.Distribution | None, Any]:
    """q, or None if it is unknown, and the parameters on which C depends.

    Where the power cannot be normalised, as with a heated Cauchy, q has NaN parameters.
    """
    kind, root = type(base), jnp.sqrt(temperature)

    def exponent(value: jax.Array, offset: int) -> jax.Array:
        """Divide value + offset by T, in a form that is exact at T = 1."""
        tempered = value + (value + offset) * (1 / temperature - 1)
        return jnp.where(tempered > 0, tempered, jnp.nan)

    def student(df: Any, loc: Any) -> dist.Distribution:
        tempered = exponent(df, 1)
        return dist.StudentT(tempered, loc, base.scale * jnp.sqrt(df / tempered))

    if hasattr(base, "at_temperature"):
        return base.at_temperature(temperature), base.scale
    if kind is dist.Normal:
        return dist.Normal(base.loc, base.scale * root), base.scale
    if kind is dist.HalfNormal:
        return dist.HalfNormal(base.scale * root), base.scale
    if kind is dist.MultivariateNormal:
        return dist.MultivariateNormal(base.loc, scale_tril=base.scale_tril * root), base.scale_tril
    if kind is dist.Laplace:
        return dist.Laplace(base.loc, base.scale * temperature), base.scale
    if kind in (dist.StudentT, dist.Cauchy):
        df = getattr(base, "df", 1.0)
        return student(df, base.loc), (df, base.scale)

    parameters = jax.tree.leaves(base)
    if kind is dist.Uniform:
        return base, parameters
    if kind is dist.Exponential:
        return dist.Exponential(base.rate / temperature), parameters
    if kind is dist.HalfCauchy:
        return dist.FoldedDistribution(student(1.0, 0.0)), parameters
    if kind is dist.LogNormal:
        loc = base.loc + base.scale**2 * (temperature - 1)
        return dist.LogNormal(loc, base.scale * root), parameters
    if kind in (dist.Gamma, dist.Chi2):
        return dist.Gamma(exponent(base.concentration, -1), base.rate / temperature), parameters
    if kind is dist.InverseGamma:
        shape = exponent(base.concentration, 1)
        return dist.InverseGamma(shape, base.rate / temperature), parameters
    if kind is dist.Beta:
        ones, zeros = exponent(base.concentration1, -1), exponent(base.concentration0, -1)
        return dist.Beta(ones, zeros), parameters
    if kind is dist.Dirichlet:
        return dist.Dirichlet(exponent(base.concentration, -1)), parameters
    if kind in _TRUNCATED and type(base.base_dist) is dist.Normal:
        bounds = {end: getattr(base, end, None) for end in ("low", "high")}
        loc, scale = base.base_dist.loc, base.base_dist.scale
        return dist.TruncatedNormal(loc, scale * root, **bounds), parameters
    return None, parameters


def plan(model: Callable[..., Any], x: Any, y: Any, values: dict[str, Any]) -> dict[str, str]:
    """How each latent site is tempered. `values` gives the sites' shapes."""
    tempered: set[str] = set()
    known: set[str] = set()
    stand_ins: set[str] = set()

    def normaliser_inputs(**values: Any) -> dict[str, Any]:
        inputs = {}

        def choose(prior: Prior) -> jax.Array:
            family, inputs[prior.name] = closed_form(prior.base, jnp.ones(()))
            tempered.update([prior.name] if prior.tempered else [])
            known.update([prior.name] if family is not None else [])
            return values[prior.name]

        for name, site in execute(model, values["/x"], values["/y"], choose).items():
            # Only for a normal step is a tempered innovation a tempered step.
            family = site.get("infer", {}).get(loops.STANDS_FOR, "Normal")
            stand_ins.update([] if family in ("Normal", "MultivariateNormal") else [name])
        return inputs

    modes, data = {}, {"/x": x, "/y": y}
    for name, sources in eval_provenance(normaliser_inputs, **values, **data).items():
        parents = set().union(*jax.tree.leaves(sources)) - data.keys()
        if name not in tempered:
            modes[name] = UNTOUCHED
        elif name in stand_ins:
            modes[name] = IMPOSSIBLE
        elif name in known and not parents & tempered:
            modes[name] = NORMALISED
        elif parents <= tempered:
            modes[name] = HIERARCHY if parents else POWER
        else:
            modes[name] = IMPOSSIBLE
    return modes
