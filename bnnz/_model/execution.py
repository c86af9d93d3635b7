"""Run a NumPyro model with latent values that the caller chooses, one site at a time."""

import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from bnnz._model import loops, modules, observed, reparameterised
from bnnz._model.prior import Prior, prior_of, unwrap

# NumPyro keeps its handlers on one global stack, so two threads must not trace at once.
_TRACING = threading.RLock()
KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)  # a raw PRNG key, to trace with
POINT_KEY = "/words"  # its name among a point's values
SUMMED = "is_summed"  # marks the message of a site that enumeration takes care of
DRAW_KEY = "/key"  # among the given values: a key with which to draw the discrete sites not given
DERIVED = ("deterministic", "innovated")  # the types of the sites that follow from the latents
IN_LOOP = "_control_flow_done"

Choose = Callable[[Prior], jax.Array]
Sites = dict[str, dict[str, Any]]


class DiscreteLatentError(ValueError):
    """The model must be wrapped in `enumeration.Summed`."""


def execute(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    choose: Choose,
    key_data: jax.Array | None = None,
    given: dict[str, jax.Array] | None = None,
    is_precise: bool = True,
) -> Sites:
    """Run `model(x, y)`, and return its sample, deterministic and mutable sites in order.

    Args:
        key_data: A raw PRNG key, the source of `numpyro.prng_key`. None means a fixed one.
        given: Values for the discrete sites, and for the mutable ones, named as by `state_of`.
        is_precise: Whether matrix products have full precision, whatever JAX's setting.

    Raises:
        ValueError: Naming a site that bnnz cannot honour.
    """
    recorder = _Recorder(choose, key_data, given or {}, predicting=y is None)
    precision = "highest" if is_precise else jax.default_matmul_precision.value
    with _TRACING, jax.default_matmul_precision(precision), recorder:
        model(x, y)
    for module in recorder.modules:
        module.require_priors()
    return recorder.sites


def from_values(values: dict[str, jax.Array]) -> Choose:
    """Choose these values, and zeros for any other site, such as that of y when it is None."""
    return lambda prior: values[prior.name] if prior.name in values else prior.filler()


def probing(values: dict[str, jax.Array]) -> Choose:
    """Likewise, but repeated or cut to fit any number of rows, which serves to probe a model."""
    choose = from_values(values)
    return lambda prior: jnp.resize(choose(prior), prior.shape)


def beginning_with(fitted: dict[str, jax.Array], choose: Choose) -> Choose:
    """As `choose`, but these sites, which may have grown, have these as their first entries."""

    def choose_longer(prior: Prior) -> jax.Array:
        if (first := fitted.get(prior.name)) is None:
            return choose(prior)
        return choose(prior).at[tuple(map(slice, first.shape))].set(first)

    return choose_longer


def site_named(sites: Sites, name: str) -> dict[str, Any]:
    """A site, which loses the suffix that `obs_mask` gives it if there is no mask to predict."""
    return sites[name if name in sites else name.removesuffix("_observed")]


def for_prediction(
    values: dict[str, jax.Array],
    key_data: jax.Array | None,
    response: str,
    temper: Callable[[Prior], Prior] = lambda prior: prior,
) -> Choose:
    """Choose these values, and draw any latent that only prediction has from its prior."""
    numbers = itertools.count()

    def choose(prior: Prior) -> jax.Array:
        if prior.name in values or prior.name == response or key_data is None:
            return from_values(values)(prior)
        # Reversed, the key data make another stream than that of `numpyro.prng_key`.
        return temper(prior).sample(jax.random.fold_in(as_key(key_data[::-1]), next(numbers)))

    return choose


def random_key_data(rng: np.random.Generator, count: int) -> np.ndarray:
    """For each row, a raw PRNG key."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(key_data: jax.Array) -> jax.Array:
    """Keys from `random_key_data`, whichever generator the user has made JAX's default."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def state_of(sites: Sites) -> dict[str, jax.Array]:
    """The real arrays of the mutable sites, as the model left them."""
    states = (modules.read_state(n, s["value"]) for n, s in sites.items() if s["type"] == "mutable")
    return {name: array for state in states for name, array in state.items()}


def log_density_of(site: dict[str, Any]) -> jax.Array:
    """An observed site's log densities, with any weights from `handlers.scale`."""
    with jax.default_matmul_precision("highest"):
        density = observed.log_prob(site["fn"], site["value"])
    return density if site["scale"] is None else density * site["scale"]


def likelihood_sites(sites: Sites, prior_factors: tuple[str, ...] = ()) -> Sites:
    """The observed sites whose densities make up the likelihood."""
    seen = {n: site for n, site in sites.items() if site.get("is_observed")}
    return {n: site for n, site in seen.items() if not (site.get(SUMMED) or n in prior_factors)}


def log_likelihood(
    sites: Sites, prior_factors: tuple[str, ...] = (), counted: Any = None
) -> jax.Array:
    """Their summed log density. `counted` masks or weights the rows, on the leading axis."""
    terms = [log_density_of(site) for site in likelihood_sites(sites, prior_factors).values()]
    if counted is not None:
        rows = (part.reshape(len(counted), -1).T for part in terms)
        terms = [jnp.where(counted, counted * part, 0.0) for part in rows]
    return sum(map(jnp.sum, terms), start=jnp.zeros(()))


def log_prior_of(sites: Sites) -> jax.Array:
    """The summed log density of the latent sites."""
    latents = (s for s in sites.values() if s["type"] == "sample" and not s["is_observed"])
    return sum((jnp.sum(s["fn"].log_prob(s["value"])) for s in latents), start=jnp.zeros(()))


class _Recorder(Messenger):
    """Besides NumPyro's types, a site may be "discrete", or "innovated" as in loops.py."""

    def __init__(
        self, choose: Choose, key_data: Any, given: dict[str, jax.Array], predicting: bool
    ) -> None:
        super().__init__()
        self.predicting = predicting
        self.choose, self.key_data, self.given = choose, key_data, given
        self.sites: Sites = {}
        self.modules: list[modules.Module] = []
        self.key_numbers = itertools.count()

    def process_message(self, msg: dict[str, Any]) -> None:
        if problem := _problem(msg, self.predicting):
            raise ValueError(problem)
        kind = msg["type"]
        if kind == "prng_key" and msg["value"] is None:
            msg["value"] = self._next_key()
        elif kind == "control_flow":
            key = self._next_key() if self.predicting else self.given.get(DRAW_KEY)
            loops.supply(msg, self._innovations, self.given, key)
        elif kind == "param":
            msg["is_fixed"] = msg["value"] is not None or reparameterised.is_under_way()
        elif kind == "sample" and observed.is_factor(msg) and reparameterised.is_under_way():
            msg["infer"] = msg["infer"] | {"likelihood": False}
        elif kind == "sample" and not msg["is_observed"]:
            self._supply(msg)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        kind = msg["type"]
        if kind in ("param", "mutable") and msg["value"] is None:  # asked for, to be given later
            return
        if kind == "param" and modules.is_given_priors():
            self.modules.append(modules.Module(msg["name"], msg["value"]))
        elif kind == "param" and not msg["is_fixed"]:
            chosen = jax.tree.map_with_path(partial(self._param, msg), msg["value"])
            if msg["name"].endswith(modules.SUFFIX):  # NumPyro goes on with the dict it passed
                msg["value"].update(chosen)
            msg["value"] = chosen
        elif kind == "mutable":
            modules.load_state(msg["name"], msg["value"], self.given, self._next_key)
        if kind in ("sample", "deterministic", "mutable"):
            self._record(msg | {"type": msg.get("role", kind)})

    def _supply(self, msg: dict[str, Any]) -> None:
        name, is_done = msg["name"], msg.get(IN_LOOP)
        msg["infer"] = reparameterised.settings() | msg["infer"]
        prior = prior_of(msg, self.modules[-1].initial_value(name) if self.modules else None)
        if prior.base.support.is_discrete and not self.predicting:
            if not msg.get(SUMMED):
                raise DiscreteLatentError(f"Site {name!r} is a discrete latent.")
            msg["role"] = "discrete"
            if not is_done:
                msg["value"] = self.given.get(name)
                msg["value"] = self._unknown(prior) if msg["value"] is None else msg["value"]
        elif is_done:
            msg["role"] = "innovated"
        else:
            msg["value"] = self.choose(prior)

    def _unknown(self, prior: Prior) -> jax.Array:
        key = self.given.get(DRAW_KEY)
        if key is None:
            return prior.filler() + jnp.asarray(getattr(prior.base.support, "lower_bound", 0), int)
        return prior.sample(jax.random.fold_in(key, next(self.key_numbers)))

    def _innovations(self, name: str, fn: dist.Distribution, infer: dict[str, Any]) -> jax.Array:
        return self._add(Prior(name, unwrap(fn), fn.shape(), infer["tempered"]), fn, infer)

    def _param(self, msg: dict[str, Any], path: Any, initial: Any) -> jax.Array:
        """Each array of a `param` site is a latent with a flat prior."""
        name = msg["name"].removesuffix(modules.SUFFIX)
        name += "/" + jax.tree_util.keystr(path, simple=True, separator=".") if path else ""
        if self.sites.get(name, {}).get("is_param"):  # a param may be read more than once
            return self.sites[name]["value"]
        initial = jnp.asarray(initial, float)
        support = msg["kwargs"].get("constraint", dist.constraints.real)
        flat = dist.ImproperUniform(support, (), initial.shape)
        return self._add(Prior(name, flat, initial.shape, False, initial, True), flat, {})

    def _add(self, prior: Prior, fn: dist.Distribution, infer: dict[str, Any]) -> jax.Array:
        site = {"type": "sample", "name": prior.name, "fn": fn, "infer": infer, "scale": None}
        value = self.choose(prior)
        self._record(site | {"value": value, "is_observed": False, "is_param": prior.is_param})
        return value

    def _record(self, site: dict[str, Any]) -> None:
        if site["name"] in self.sites:
            raise ValueError(f"Two sites are named {site['name']!r}. Give each its own name.")
        self.sites[site["name"]] = site

    def _next_key(self) -> jax.Array:
        key_data = jnp.zeros(2, jnp.uint32) if self.key_data is None else self.key_data
        return jax.random.fold_in(as_key(key_data), next(self.key_numbers))


def _problem(msg: dict[str, Any], predicting: bool) -> str | None:
    kind, site = msg["type"], f"Site {msg.get('name')!r}"
    if kind == "mutable" and not isinstance(msg["args"][0] if msg["args"] else 0, dict | None):
        return f"{site} is a mutable site that holds no dict. Put its arrays in one."
    if kind == "param" and msg.get(IN_LOOP) and not msg["name"].endswith("_centered"):
        return f"{site} is a param inside a scan or cond. Declare it outside."
    if kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
        return f"Plate {msg['name']!r} subsamples. Remove subsample_size: bnnz handles the rows."
    if kind != "sample" or msg["is_observed"]:
        return None
    is_scaled = msg["scale"] is not None and not predicting  # when the site of y is latent too
    if is_scaled or (msg["value"] is not None and not msg.get(IN_LOOP)):
        return f"{site} is latent, but a handler fixes or scales it. Remove the handler."
    return None
