"""Run a NumPyro model with latent values that the caller chooses, one site at a time."""

import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from bnnz._model import modules, observed, reparameterised

# NumPyro keeps its handlers on one global stack, so two threads must not trace at once.
_TRACING = threading.RLock()
WORDS = jax.ShapeDtypeStruct((2,), np.uint32)  # the makings of a key, to trace with


class Prior(NamedTuple):
    """A latent site's prior, given the sites before it. `base` broadcasts to `shape`.

    `initial` is the value from a Flax network's own initialiser.
    """

    name: str
    base: dist.Distribution
    shape: tuple[int, ...]
    tempered: bool = True
    initial: jax.Array | None = None

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jnp.sum(self.base.log_prob(value))

    def sample(self, key: jax.Array) -> jax.Array:
        return self.base.expand(self.shape[: len(self.shape) - self.base.event_dim]).sample(key)


Choose = Callable[[Prior], jax.Array]
Sites = dict[str, dict[str, Any]]


def unwrap(fn: dist.Distribution) -> dist.Distribution:
    """The distribution inside any `expand` and `to_event`."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def execute(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    choose: Choose,
    words: jax.Array | None = None,
    statistics: dict[str, jax.Array] | None = None,
    is_precise: bool = True,
) -> Sites:
    """Run `model(x, y)`, and return its sample, deterministic and mutable sites in order.

    Args:
        words: Two uint32, from which come the keys of `numpyro.prng_key`. None means fixed ones.
        statistics: Values for the mutable sites, named as by `state_of`.
        is_precise: Whether matrix products have full precision, whatever JAX's setting.

    Raises:
        ValueError: Naming a site that bnnz cannot honour.
    """
    recorder = _Recorder(choose, words, statistics or {}, predicting=y is None)
    precision = "highest" if is_precise else jax.default_matmul_precision.value
    with _TRACING, jax.default_matmul_precision(precision), recorder:
        model(x, y)
    for module in recorder.modules:
        module.require_priors()
    return recorder.sites


def from_values(values: dict[str, jax.Array]) -> Choose:
    """Choose these values, and zeros for any other site, such as that of y when it is None."""
    return lambda prior: values.get(prior.name, jnp.zeros(prior.shape))


def for_prediction(values: dict[str, jax.Array], words: jax.Array | None, response: str) -> Choose:
    """Choose these values, and draw any latent that only prediction has from its prior."""
    numbers = itertools.count()

    def choose(prior: Prior) -> jax.Array:
        if prior.name in values or prior.name == response or words is None:
            return from_values(values)(prior)
        # Reversed, the words make another stream than that of `numpyro.prng_key`.
        return prior.sample(jax.random.fold_in(as_key(words[::-1]), next(numbers)))

    return choose


def random_words(rng: np.random.Generator, count: int) -> np.ndarray:
    """For each row, the makings of a JAX key."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(words: jax.Array) -> jax.Array:
    """Keys from `random_words`, whichever generator the user has made JAX's default."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def state_of(sites: Sites) -> dict[str, jax.Array]:
    """The real arrays of the mutable sites, as the model left them."""
    states = (modules.read_state(n, s["value"]) for n, s in sites.items() if s["type"] == "mutable")
    return {name: array for state in states for name, array in state.items()}


def log_density_of(site: dict[str, Any]) -> jax.Array:
    """An observed site's log densities, with any weights from `handlers.scale`."""
    with jax.default_matmul_precision("highest"):
        density = observed.log_prob(site["fn"], site["value"])
    return density if site["scale"] is None else density * site["scale"]


def log_likelihood(sites: Sites) -> jax.Array:
    """The summed log density of the observed sites."""
    terms = (jnp.sum(log_density_of(site)) for site in sites.values() if site.get("is_observed"))
    return sum(terms, start=jnp.zeros(()))


def log_prior_of(sites: Sites) -> jax.Array:
    """The summed log density of the latent sites."""
    latents = (s for s in sites.values() if s["type"] == "sample" and not s["is_observed"])
    return sum((jnp.sum(s["fn"].log_prob(s["value"])) for s in latents), start=jnp.zeros(()))


class _Recorder(Messenger):
    def __init__(
        self, choose: Choose, words: Any, statistics: dict[str, jax.Array], predicting: bool
    ) -> None:
        super().__init__()
        self.predicting = predicting
        self.choose, self.words, self.statistics = choose, words, statistics
        self.sites: Sites = {}
        self.modules: list[modules.Module] = []
        self.key_numbers = itertools.count()

    def process_message(self, msg: dict[str, Any]) -> None:
        if problem := _problem(msg, self.predicting):
            raise ValueError(problem)
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = self._next_key()
        elif msg["type"] == "sample" and not msg["is_observed"]:
            name, shape = msg["name"], msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
            msg["infer"] = reparameterised.settings() | msg["infer"]
            tempered = bool(msg["infer"].get("tempered", True))
            initial = self.modules[-1].initial_value(name) if self.modules else None
            prior = Prior(name, unwrap(msg["fn"]), tuple(shape), tempered, initial)
            msg["value"] = self.choose(prior)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        kind = msg["type"]
        if kind in ("param", "mutable") and msg["value"] is None:  # asked for, to be given later
            return
        if kind == "param":
            self.modules.append(modules.Module(msg["name"], msg["value"]))
        elif kind == "mutable":
            modules.load_state(msg["name"], msg["value"], self.statistics, self._next_key)
        if kind in ("sample", "deterministic", "mutable"):
            if msg["name"] in self.sites:
                raise ValueError(f"Two sites are named {msg['name']!r}. Give each its own name.")
            self.sites[msg["name"]] = msg

    def _next_key(self) -> jax.Array:
        words = jnp.zeros(2, jnp.uint32) if self.words is None else self.words
        return jax.random.fold_in(as_key(words), next(self.key_numbers))


def _problem(msg: dict[str, Any], predicting: bool) -> str | None:
    kind, site = msg["type"], f"Site {msg.get('name')!r}"
    if kind in ("param", "mutable"):
        is_dict = isinstance(msg["args"][0] if msg["args"] else 0, dict | None)
        if is_dict and (kind == "mutable" or msg["name"].endswith(modules.SUFFIX)):
            return None
        return f"{site} is a {kind} site, which has no prior. Use numpyro.sample, or a constant."
    if kind == "control_flow":
        return (
            "The model uses numpyro.contrib.control_flow, whose sites bnnz cannot reach. Sample "
            "outside the loop or branch, and use jax.lax.scan or jax.lax.cond for the rest."
        )
    if kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
        return f"Plate {msg['name']!r} subsamples. Remove subsample_size: bnnz handles the rows."
    if kind != "sample":
        return None
    if isinstance(observed.base_of(msg["fn"]), dist.Unit):
        if made := reparameterised.source():
            return (
                f"{made} adds a factor, which could belong to the prior or to the likelihood. "
                "Leave it out: bnnz maps each support to real coordinates itself."
            )
        return (
            f"{site} is a factor, which could belong to the prior or to the likelihood. Write it "
            "as the distribution of a latent or of an observed site."
        )
    is_scaled = msg["scale"] is not None and not predicting  # when the site of y is latent too
    if not msg["is_observed"] and (msg["value"] is not None or is_scaled):
        return f"{site} is latent, but a handler fixes or scales it. Remove the handler."
    return None
