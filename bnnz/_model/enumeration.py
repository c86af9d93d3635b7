"""Discrete latents, which NumPyro's enumeration sums out of the likelihood."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from bnnz._model import factors, loops, markov, observed
from bnnz._model.adapters import Adapter, Model
from bnnz._model.execution import (
    DERIVED,
    IN_LOOP,
    SUMMED,
    Sites,
    execute,
    from_values,
    log_density_of,
)

MARGINAL = "/marginal"  # the factor that is the whole likelihood
_FORCED = "/forced"
_IMPOSSIBLE = -1e30  # a log probability that sums with no NaN
_RULES = (
    "To sum out a discrete latent, NumPyro needs a plate for each batch axis of that latent and "
    "of the observed sites. The model's code must also broadcast over extra axes on the left."
)


@dataclasses.dataclass(frozen=True)
class Summed(Adapter):
    """The model runs once for its continuous latents, and again for the sum over `names`.

    No density rests on its other discrete latents. With `forced` values, the sum has one term.
    The prior's factors stay `apart` from the sum. If latents in a loop are not one Markov chain,
    they cannot be drawn. Then `undrawn` names the discrete sites, and the deterministic ones that
    rest on them. Without `own_formulas`, the observed sites have NumPyro's densities.
    """

    names: tuple[str, ...] = ()
    undrawn: tuple[str, ...] = ()
    apart: tuple[str, ...] = ()
    forced: Mapping[str, jax.Array] | None = None
    is_chain: bool = False
    own_formulas: bool = True

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        if y is None or not self.names:
            with _Survey(is_summed=False):
                self.model(x, y)
            return
        from numpyro.contrib.funsor import enum, log_density

        with self._given_the_rest(x, y) as (model, first_dim):
            total, _ = log_density(enum(model, first_dim), (x, y), {}, {})
        with handlers.infer_config(config_fn=lambda site: {"likelihood": True}):
            numpyro.factor(MARGINAL, total)

    def draw(self, x: jax.Array, y: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        """The summed sites, from their posterior given the other latents."""
        from numpyro.contrib.funsor import enum, infer_discrete, log_density

        if self.is_chain:
            with self._given_the_rest(x, y) as (model, first_dim):
                _, trace = log_density(enum(model, first_dim), (x, y), {}, {})
            return markov.draw_states(trace, self.names, key)
        with self._given_the_rest(x, y) as (model, _), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Explicitly requested dtype"
            )  # funsor asks for float64
            sites = handlers.trace(infer_discrete(model, rng_key=key)).get_trace(x, y)
        return {name: sites[name]["value"] for name in self.names}

    @contextlib.contextmanager
    def _given_the_rest(self, x: jax.Array, y: jax.Array) -> Iterator[tuple[Model, int]]:
        from numpyro.contrib.funsor import config_enumerate

        with _Survey(is_summed=True, apart=self.apart) as survey:
            self.model(x, y)
        held = {name: value for name, value in survey.latents.items() if name not in self.names}
        if backward := survey.backward.intersection(held):
            raise ValueError(
                f"Site {min(backward)!r} is in a scan with reverse=True, which is not supported "
                "in a model with a discrete latent. Reverse the scan's inputs and outputs "
                "instead."
            )
        hidden = {*held, *self.apart}
        model = handlers.block(
            handlers.substitute(self.model, held),
            hide_fn=lambda site: site.get("name", "").replace(loops.FIRST_STEPS, "") in hidden,
        )
        terms = _Terms(model, self.names, self.forced or {}, self.own_formulas)
        try:
            with handlers.block():
                yield config_enumerate(terms), -1 - survey.depth
        except (ValueError, TypeError, IndexError, KeyError, AssertionError) as error:
            raise ValueError(f"The sum over {list(self.names)} failed. {_RULES}") from error


def summed(model: Model, x: Any, y: Any, values: dict[str, Any], sites: Sites) -> Summed:
    """The model with its discrete latents summed out. `values` has all the latents' shapes."""
    discrete = [name for name, site in sites.items() if site["type"] == "discrete"]

    def dependants(**inputs: Any) -> dict[str, Any]:
        found = execute(
            Summed(model), inputs["/x"], inputs["/y"], from_values(inputs), None, inputs
        )
        return {
            name: site["value"] if site["type"] in DERIVED else jax.tree.leaves(site["fn"])
            for name, site in found.items()
            if site["type"] != "mutable"
        }

    names, followers = set[str](), list(discrete)
    apart = factors.roles(Summed(model), x, y, values, sites).prior
    for name, sources in eval_provenance(dependants, **values, **{"/x": x, "/y": y}).items():
        parents = set().union(*jax.tree.leaves(sources)).intersection(discrete) - {name}
        site = sites[name]
        if site["type"] == "deterministic":
            followers += [name] * bool(parents)
            continue
        if parents and not site["is_observed"] and site["type"] != "discrete":
            raise ValueError(
                f"The prior of site {name!r} may depend on the discrete latent {min(parents)!r}. "
                "Write it as a numpyro.distributions.MixtureSameFamily, or sample a latent with "
                "a fixed prior and multiply it by the value that the discrete latent selects."
            )
        if parents and name in apart:
            raise ValueError(
                f"The factor {name!r} is a prior on the discrete latent {min(parents)!r}. Put it "
                "into that site's probabilities."
            )
        names |= parents
    for name in names:
        if not observed.base_of(sites[name]["fn"]).has_enumerate_support:
            raise ValueError(
                f"Site {name!r} is a discrete latent variable that has unbounded support or is "
                "inside to_event, so it cannot be summed out. Use a Categorical over the "
                "plausible values, in a plate."
            )
    found = Summed(model, tuple(name for name in discrete if name in names), apart=apart)
    if not any(IN_LOOP in sites[name] for name in names):
        return found
    chain = dataclasses.replace(found, is_chain=True)
    try:
        jax.eval_shape(partial(draw_given, chain), x, y, values, jax.random.key(0))
    except NotImplementedError:
        return dataclasses.replace(found, undrawn=tuple(followers))
    return chain


def draw_given(model: Summed, x: Any, y: Any, point: dict[str, jax.Array], key: jax.Array) -> Any:
    """The summed sites, from their posterior given the continuous latents of this point."""
    drawn = {}
    execute(lambda x, y: drawn.update(model.draw(x, y, key)), x, y, from_values(point))
    return drawn


def one_term(model: Summed, x: Any, y: Any, point: dict[str, jax.Array]) -> jax.Array:
    """One term of the sum, as enumeration finds it and as the plain model does."""
    forced = dataclasses.replace(model, forced={name: point[name] for name in model.names})
    sites = execute(forced, x, y, from_values(point), None, point)
    marginal = log_density_of(sites.pop(MARGINAL))
    terms = [
        log_density_of(site).sum()
        for name, site in sites.items()
        if site.get("is_observed") and name not in model.apart
    ]
    terms += [observed.unmasked(sites[n]["fn"]).log_prob(point[n]).sum() for n in model.names]
    return jnp.stack([marginal, sum(terms)])


class _Survey(Messenger):
    """Notes the latents' values and the plates' depth, and marks what the sum stands for."""

    def __init__(self, is_summed: bool, apart: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.is_summed, self.apart, self.depth = is_summed, apart, 0
        self.is_backward, self.backward = False, set[str]()
        self.latents: dict[str, Any] = {}

    def __enter__(self) -> "_Survey":
        super().__enter__()
        return self

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            self.is_backward = loops.is_reversed(msg)
        elif msg["type"] == "sample" and (self.is_summed or not msg["is_observed"]):
            msg[SUMMED] = msg["name"] not in self.apart
            self.backward.update([msg["name"]] if self.is_backward and IN_LOOP in msg else [])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "deterministic" and "name" in msg and msg["value"] is not None:
            self.depth = max([self.depth, *(-p.dim for p in msg.get("cond_indep_stack", ()))])
            if msg["type"] != "plate" and not msg.get("is_observed"):
                self.latents[msg["name"]] = msg["value"]


class _Terms(Messenger):
    def __init__(
        self,
        model: Model,
        names: tuple[str, ...],
        forced: Mapping[str, jax.Array],
        own_formulas: bool,
    ) -> None:
        super().__init__(model)
        self.names, self.forced, self.own_formulas = names, forced, own_formulas

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample":
            return
        if msg["name"].removesuffix(_FORCED) in self.names:
            msg["fn"] = observed.unmasked(msg["fn"])  # masked, each value would count as 1
        elif msg["is_observed"] and self.own_formulas and observed.has_own_formula(msg["fn"]):
            msg["fn"] = _OwnFormula(msg["fn"])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.forced:
            is_chosen = msg["value"] == self.forced[msg["name"]]
            numpyro.factor(msg["name"] + _FORCED, jnp.where(is_chosen, 0.0, _IMPOSSIBLE))


class _OwnFormula(dist.Distribution):
    """An observed site's distribution, with the density that bnnz would give it."""

    def __init__(self, fn: dist.Distribution) -> None:
        self.fn = fn
        super().__init__(fn.batch_shape, fn.event_shape, validate_args=False)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return observed.log_prob(self.fn, value)
