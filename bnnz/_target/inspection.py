"""Read a model's structure, and refuse a faulty one, without compiling anything."""

import dataclasses
import functools
import hashlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bnnz._target import tempering
from bnnz._target.coordinates import constrain, coordinate_shape
from bnnz._target.execution import Prior, execute, log_likelihood, unwrap

_COPIES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "slice", "squeeze")


class ObservedShapeError(ValueError):
    """An observed site's value and distribution would broadcast against each other."""


@dataclasses.dataclass(frozen=True)
class Latent:
    """A latent site, and the place of its free coordinates in the flat vector."""

    name: str
    free_shape: tuple[int, ...]
    start: int
    proper: bool
    tempering: str = tempering.UNTOUCHED

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.free_shape)

    def read(self, vector: jax.Array) -> jax.Array:
        return vector[self.start : self.stop].reshape(self.free_shape)


@dataclasses.dataclass(frozen=True)
class Response:
    """The site that observes y itself, whose distribution is the model's prediction."""

    name: str
    discrete: bool
    unbounded: bool
    lower_bound: float
    num_classes: int | None


@dataclasses.dataclass(frozen=True)
class Program:
    """A model and its structure. Equal programs share compiled code.

    `fingerprint` digests the traced computation with its constants. A function whose captured
    values have changed is thus another program, though Python sees the same function.

    `thread_safe` is false for a model that calls back into Python or uses LAPACK. jaxlib's batched
    LAPACK routines wait for threads of the pool that they run on, so two at once can deadlock.
    """

    model: Callable[..., Any] = dataclasses.field(hash=False, compare=False)
    latents: tuple[Latent, ...]
    response: Response | None
    fingerprint: str
    calls_back: bool
    thread_safe: bool
    data: tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]
    x64: bool

    @property
    def dimension(self) -> int:
        return self.latents[-1].stop

    def latent(self, name: str) -> Latent:
        return next(latent for latent in self.latents if latent.name == name)

    def require_unchanged(self) -> None:
        """Raise unless the model still computes what it did. Call it before any later trace."""
        with jax.enable_x64(self.x64):
            unchanged = inspect_model(self.model, *self.data) == self
        if not unchanged:
            raise ValueError(
                "The model no longer computes what it did when it was fitted: a variable that it "
                "uses has changed. Restore that variable, or fit again. To keep such a value, bind "
                "it with functools.partial."
            )


def inspect_model(model: Callable[..., Any], x: Any, y: Any) -> Program:
    """Trace `model(x, y)` once, and describe it.

    Raises:
        TypeError: If `model` cannot be traced.
        ValueError: Naming the site, if the model is one that bnnz cannot honour.
    """
    x, y = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, y))
    if getattr(model, "_is_constant", False):  # it captures nothing that could change
        return _inspect_once(model, x, y, jax.enable_x64.value)
    return _inspect(model, x, y, jax.enable_x64.value)


def _inspect(model: Callable[..., Any], x: Any, y: Any, x64: bool) -> Program:
    latents: list[Latent] = []
    observed: dict[str, dist.Distribution] = {}

    def probe(free: jax.Array, traced_x: jax.Array, traced_y: jax.Array) -> Any:
        log_priors = []

        def choose(prior: Prior) -> jax.Array:
            latents.append(_describe_latent(prior, latents[-1].stop if latents else 0))
            value, _ = constrain(prior, jnp.full(latents[-1].free_shape, free), centred=True)
            log_priors.append(prior.log_prob(value))
            return value

        sites = execute(model, traced_x, traced_y, choose)
        seen = [site for site in sites.values() if site.get("is_observed")]
        if not seen:
            raise ValueError("The model observes nothing. Pass obs=y to its last numpyro.sample.")
        if not latents:
            raise ValueError("The model has no latent site. Give it a prior with numpyro.sample.")
        for site in seen:
            _require_matching_shape(site)
            observed[site["name"]] = unwrap(site["fn"])
        everything = {name: site["value"] for name, site in sites.items()}
        return [site["value"] for site in seen], log_priors, log_likelihood(sites), everything

    try:
        traced = jax.jit(probe).trace(0.0, x, y)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model needs the value of a traced array. bnnz traces x, y and every latent, so "
            "use jax.numpy on them, not numpy or Python's if, and take sizes from their shapes."
        ) from error
    jaxpr = traced.jaxpr.jaxpr
    of_y = [
        name
        for name, value in zip(observed, jaxpr.outvars, strict=False)
        if _origin(jaxpr, value) is jaxpr.invars[-1]
    ]
    response = _describe_response(of_y[0], observed[of_y[0]], y) if len(of_y) == 1 else None
    text = traced.lower().as_text()
    calls_back = "_callback" in text
    digest = hashlib.sha256(text.encode())
    for constant in traced.jaxpr.consts:
        digest.update(np.asarray(constant).tobytes())
    if calls_back:  # to Python code, which the trace does not show
        digest.update(str(id(model)).encode())
    thread_safe = not calls_back and "@lapack_" not in text
    values = {latent.name: traced.out_info[-1][latent.name] for latent in latents}
    modes = tempering.plan(model, x, y, values)
    planned = tuple(dataclasses.replace(latent, tempering=modes[latent.name]) for latent in latents)
    return Program(
        model, planned, response, digest.hexdigest(), calls_back, thread_safe, (x, y), x64
    )


_inspect_once = functools.lru_cache(maxsize=1024)(_inspect)


def require_model(model: Any) -> None:
    """Raise TypeError unless `model` can be called as model(x, y)."""
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "The first argument must be a network, such as MLP((4,)), or a function, "
            f"not {type(model).__name__}."
        )
    try:
        inspect.signature(model).bind("x", "y")
    except TypeError as error:
        raise TypeError(
            f"The model must be callable as model(x, y), but {error}. Fix other arguments with "
            "functools.partial."
        ) from None


def _describe_latent(prior: Prior, start: int) -> Latent:
    if prior.base.support.is_discrete:
        raise ValueError(
            f"Site {prior.name!r} is a discrete latent. Sum it out, for instance with "
            "numpyro.distributions.MixtureSameFamily, or pass obs= if it is data."
        )
    try:
        shape = coordinate_shape(prior)
    except NotImplementedError as error:
        raise ValueError(
            f"Site {prior.name!r} has the support {prior.base.support}, which NumPyro cannot map "
            "to real coordinates. Reparameterise it."
        ) from error
    improper = isinstance(prior.base, dist.ImproperUniform | dist.MaskedDistribution)
    return Latent(prior.name, shape, start, not improper)


def _require_matching_shape(site: dict[str, Any]) -> None:
    value, expected = jnp.shape(site["value"]), tuple(site["fn"].shape())
    try:
        matches = math.prod(np.broadcast_shapes(value, expected)) == math.prod(value)
    except ValueError:
        matches = False
    if not matches:
        raise ObservedShapeError(
            f"Site {site['name']!r} observes values of shape {value} with a distribution of shape "
            f"{expected}, so rows would not be paired one to one. Make the shapes equal."
        )


def _origin(jaxpr: Any, variable: Any) -> Any:
    """The variable of which this one is a reshaped or recast copy."""
    for equation in reversed(jaxpr.eqns):
        copies = equation.primitive.name in _COPIES and equation.outvars[0] is variable
        if copies and equation.invars[0].aval.size == variable.aval.size:
            variable = equation.invars[0]
    return variable


def _describe_response(name: str, base: dist.Distribution, y: Any) -> Response:
    num_classes = None
    if y.size == y.shape[0] and isinstance(base, dist.CategoricalLogits | dist.CategoricalProbs):
        num_classes = int(base.support.upper_bound) + 1
    elif y.size == y.shape[0] and isinstance(base, dist.BernoulliLogits | dist.BernoulliProbs):
        num_classes = 2
    unbounded = (
        base.support is dist.constraints.real or base.support is dist.constraints.real_vector
    )
    bound = getattr(base.support, "lower_bound", None)  # traced, if it depends on a latent
    lower_bound = bound if isinstance(bound, int | float) else -math.inf
    return Response(name, bool(base.support.is_discrete), unbounded, lower_bound, num_classes)
