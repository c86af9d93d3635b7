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

from bnnz._target import impurity, tempering
from bnnz._target.convolutions import convolves
from bnnz._target.coordinates import constrain, coordinate_shape
from bnnz._target.execution import Prior, execute, log_likelihood, state_of, unwrap

_COPIES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "slice", "squeeze")
_BLOCK_ELEMENTS = 2**27  # intermediate values; XLA keeps a fraction of them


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

    `is_random` is true if the densities use random numbers, as in dropout. `statistics` has the
    name and shape of each running statistic, as in batch norm. `footprint` counts the intermediate
    values of one row.
    """

    model: Callable[..., Any] = dataclasses.field(hash=False, compare=False)
    latents: tuple[Latent, ...]
    response: Response | None
    fingerprint: str
    calls_back: bool
    thread_safe: bool
    data: tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]
    x64: bool
    deterministic: tuple[str, ...]
    is_random: bool
    statistics: tuple[tuple[str, tuple[int, ...]], ...]
    convolves: bool
    footprint: int

    @property
    def is_pure(self) -> bool:
        """Whether the likelihood is a fixed function of the latents."""
        return not (self.is_random or self.statistics)

    @property
    def block_size(self) -> int:
        """About how many rows fit in memory at once."""
        return max(16, _BLOCK_ELEMENTS // self.footprint)

    def is_heavy(self, num_rows: int) -> bool:
        """Whether it is best run on one point, and one block of these rows, at a time."""
        return self.convolves or num_rows > self.block_size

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
    deterministic: list[str] = []

    def probe(words: jax.Array, free: jax.Array, traced_x: jax.Array, traced_y: jax.Array) -> Any:
        log_priors = []

        def choose(prior: Prior) -> jax.Array:
            latents.append(_describe_latent(prior, latents[-1].stop if latents else 0))
            value, _ = constrain(prior, jnp.full(latents[-1].free_shape, free), centred=True)
            log_priors.append(prior.log_prob(value))
            return value

        sites = execute(model, traced_x, traced_y, choose, words)
        seen = [site for site in sites.values() if site.get("is_observed")]
        if not seen:
            raise ValueError(
                "The model observes nothing. Pass obs=y to its last numpyro.sample, and make y its "
                "second argument. Put other data in columns of x, or bind them by keyword with "
                "functools.partial."
            )
        if not latents:
            raise ValueError("The model has no latent site. Give it a prior with numpyro.sample.")
        for site in seen:
            _require_matching_shape(site)
            observed[site["name"]] = unwrap(site["fn"])
        deterministic.extend(n for n, site in sites.items() if site["type"] == "deterministic")
        everything = {n: site["value"] for n, site in sites.items() if site["type"] != "mutable"}
        densities = log_priors, log_likelihood(sites)
        return [site["value"] for site in seen], densities, state_of(sites), everything

    try:
        traced = jax.jit(probe).trace(np.zeros(2, np.uint32), 0.0, x, y)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model needs the value of a traced array. bnnz traces x, y and every latent, so "
            "use jax.numpy on them, not numpy or Python's if, and take sizes from their shapes."
        ) from error
    except (TypeError, IndexError, AttributeError) as error:
        error.add_note(f"The model gets x as an array of shape {x.shape}, with no column names.")
        raise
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
        is_key = jnp.issubdtype(jnp.result_type(constant), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    if calls_back:  # to Python code, which the trace does not show
        digest.update(str(id(model)).encode())
    thread_safe = not calls_back and "@lapack_" not in text
    values = {latent.name: traced.out_info[-1][latent.name] for latent in latents}
    modes = tempering.plan(model, x, y, values)
    planned = tuple(dataclasses.replace(latent, tempering=modes[latent.name]) for latent in latents)
    state, is_random, statistics = traced.out_info[-2], False, tuple[str, ...]()
    if state or _dependants(jaxpr, jaxpr.invars[0]):
        is_random, statistics = impurity.find(model, x, y, values, state)
    footprint = sum(variable.aval.size for variable in _dependants(jaxpr, jaxpr.invars[-2]))
    return Program(
        model,
        planned,
        response,
        digest.hexdigest(),
        calls_back,
        thread_safe,
        (x, y),
        x64,
        tuple(deterministic),
        is_random,
        tuple((name, state[name].shape) for name in statistics),
        convolves(jaxpr),
        max(1, footprint // x.shape[0]),
    )


_inspect_once = functools.lru_cache(maxsize=1024)(_inspect)


def require_model(model: Any) -> None:
    """Raise TypeError unless `model` can be called as model(x, y)."""
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "The first argument must be a network, such as MLP((4,)), or a function, "
            f"not {f'the class {model.__name__}' if callable(model) else type(model).__name__}."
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
            f"{expected}, so rows would not be paired one to one. Make the shapes equal. If x is a "
            "table of one column, use x[:, 0]."
        )


def _origin(jaxpr: Any, variable: Any) -> Any:
    """The variable of which this one is a reshaped or recast copy."""
    for equation in reversed(jaxpr.eqns):
        copies = equation.primitive.name in _COPIES and equation.outvars[0] is variable
        if copies and equation.invars[0].aval.size == variable.aval.size:
            variable = equation.invars[0]
    return variable


def _dependants(jaxpr: Any, source: Any) -> list[Any]:
    """The variables that are computed from this one."""
    found = {id(source): source}
    for equation in jaxpr.eqns:
        if any(id(variable) in found for variable in equation.invars):
            found |= {id(variable): variable for variable in equation.outvars}
    return [variable for variable in found.values() if variable is not source]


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
