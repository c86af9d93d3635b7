"""Run a NumPyro model with latent values that the caller chooses, one site at a time."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.primitives import Messenger

# NumPyro keeps its handlers on one global stack, so two threads must not trace at once.
_TRACING = threading.RLock()


class Prior(NamedTuple):
    """A latent site's prior, given the sites before it. `base` broadcasts to `shape`."""

    name: str
    base: dist.Distribution
    shape: tuple[int, ...]
    tempered: bool = True

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jnp.sum(self.base.log_prob(value))


Choose = Callable[[Prior], jax.Array]
Sites = dict[str, dict[str, Any]]


def unwrap(fn: dist.Distribution) -> dist.Distribution:
    """The distribution inside any `expand` and `to_event`."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def execute(model: Callable[..., Any], x: Any, y: Any, choose: Choose) -> Sites:
    """Run `model(x, y)`, and return its sample and deterministic sites in order.

    Raises:
        ValueError: Naming a site that bnnz cannot honour.
    """
    with _TRACING, jax.default_matmul_precision("highest"), _Recorder(choose) as sites:
        model(x, y)
    return sites


def log_density_of(site: dict[str, Any]) -> jax.Array:
    """An observed site's log densities, with any weights from `handlers.scale`."""
    density = site["fn"].log_prob(site["value"])
    return density if site["scale"] is None else density * site["scale"]


def log_likelihood(sites: Sites) -> jax.Array:
    """The summed log density of the observed sites."""
    terms = (jnp.sum(log_density_of(site)) for site in sites.values() if site.get("is_observed"))
    return sum(terms, start=jnp.zeros(()))


class _Recorder(Messenger):
    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self.choose = choose
        self.sites: Sites = {}

    def __enter__(self) -> Sites:
        super().__enter__()
        return self.sites

    def process_message(self, msg: dict[str, Any]) -> None:
        problem = _problem(msg)
        if problem:
            raise ValueError(problem)
        if msg["type"] == "sample" and not msg["is_observed"]:
            shape = msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
            tempered = bool(msg["infer"].get("tempered", True))
            msg["value"] = self.choose(
                Prior(msg["name"], unwrap(msg["fn"]), tuple(shape), tempered)
            )

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            if msg["name"] in self.sites:
                raise ValueError(f"Two sites are named {msg['name']!r}. Give each its own name.")
            self.sites[msg["name"]] = msg


def _problem(msg: dict[str, Any]) -> str | None:
    kind, site = msg["type"], f"Site {msg.get('name')!r}"
    if kind in ("param", "mutable"):
        return f"{site} is a {kind} site, which has no prior. Use numpyro.sample, or a constant."
    if kind == "prng_key":
        return "The model calls numpyro.prng_key(), but its likelihood must be deterministic."
    if kind == "control_flow":
        return (
            "The model uses numpyro.contrib.control_flow, whose sites bnnz cannot reach. Sample "
            "outside the loop or branch, and use jax.lax.scan or jax.lax.cond for the rest."
        )
    if kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
        return f"Plate {msg['name']!r} subsamples. Remove subsample_size: bnnz handles the rows."
    if kind != "sample":
        return None
    if isinstance(unwrap(msg["fn"]), dist.Unit):
        return (
            f"{site} is a factor, which could belong to the prior or to the likelihood. Write it "
            "as the distribution of a latent or of an observed site."
        )
    if not msg["is_observed"] and (msg["value"] is not None or msg["scale"] is not None):
        return f"{site} is latent, but a handler fixes or scales it. Remove the handler."
    return None
