"""Read a model's structure, and refuse a faulty one, without compiling anything."""

import dataclasses
import functools
import hashlib
import inspect
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bnnz._compile import jaxprs
from bnnz._core import records
from bnnz._model import impurity, tempering
from bnnz._model.component import Component
from bnnz._model.coordinates import constrain, coordinate_shape, typical_value
from bnnz._model.execution import Prior, Sites, execute, log_likelihood, state_of, unwrap
from bnnz._model.program import Latent, Program, Response

_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)


class ObservedShapeError(ValueError):
    """An observed site's value and distribution would broadcast against each other."""


class _Training(NamedTuple):
    """The trace of `model(x, y)`, with the shapes of the latents' values and of the state."""

    traced: Any
    latents: list[Latent]
    response: Response | None
    sites: Sites
    values: dict[str, Any]
    state: dict[str, Any]


class _Prediction(NamedTuple):
    """The trace of `model(x, None)`, or None if it fails, and the latents' shapes up to there."""

    traced: Any
    shapes: dict[str, tuple[int, ...]]


def inspect_model(model: Callable[..., Any], x: Any, y: Any) -> Program:
    """Trace the model, and describe it.

    Raises:
        TypeError: If `model` cannot be traced.
        ValueError: Naming the site, if the model is one that bnnz cannot honour.
    """
    x, y = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, y))
    if records.is_record(model):  # it captures nothing that could change
        return _inspect_once(model, x, y, jax.enable_x64.value)
    return _inspect(model, x, y, jax.enable_x64.value)


def require_unchanged(program: Program) -> None:
    """Raise unless the model still computes what it did. Call it before any later trace."""
    with jax.enable_x64(program.x64):
        unchanged = inspect_model(program.model, *program.data) == program
    if not unchanged:
        raise ValueError(
            "The model no longer computes what it did when it was fitted: a variable that it "
            "uses has changed. Restore that variable, or fit again. To keep such a value, bind "
            "it with functools.partial."
        )


def _inspect(model: Callable[..., Any], x: Any, y: Any, x64: bool) -> Program:
    training, is_built_in = _trace_training(model, x, y), records.is_record(model)
    jaxpr, values, state = training.traced.jaxpr.jaxpr, training.values, training.state
    modes = tempering.plan(model, x, y, values)
    latents = tuple(dataclasses.replace(s, tempering=modes[s.name]) for s in training.latents)
    is_random, statistics = False, tuple[str, ...]()
    if state or jaxprs.dependants(jaxpr, jaxpr.invars[0]):
        is_random, statistics = impurity.find(model, x, y, values, state)
    settings = {
        n: _as_json(site["infer"]) for n, site in training.sites.items() if site.get("infer")
    }

    traces, row_latents = [training.traced], []
    if is_built_in:
        code: Any = records.flatten(model)
    else:
        # A second number of rows tells len(x) from a constant that happens to equal it.
        same, more = (_trace_prediction(model, x, y, training, extra) for extra in (0, 1))
        row_latents = [n for n in values if n in more.shapes and more.shapes[n] != values[n].shape]
        traces += [same.traced, more.traced]
        code = [traced and jaxprs.digest(traced) for traced in traces]
    families = {
        n: type(unwrap(s["fn"])).__name__
        for n, s in training.sites.items()
        if s["type"] == "sample"
    }
    data = [(array.shape, array.dtype.str) for array in (x, y)]
    identity = repr((code, data, x64, latents, training.response, families, settings))
    footprint = sum(variable.aval.size for variable in jaxprs.dependants(jaxpr, jaxpr.invars[-2]))
    return Program(
        model=model,
        data=(x, y),
        x64=x64,
        digest=hashlib.sha256(identity.encode()).hexdigest(),
        latents=latents,
        response=training.response,
        settings=settings,
        deterministic=tuple(n for n, s in training.sites.items() if s["type"] == "deterministic"),
        is_built_in=is_built_in,
        calls_back=jaxprs.calls_back(tuple(traced.jaxpr for traced in traces if traced)),
        thread_safe=not (jaxprs.calls_back(jaxpr) or jaxprs.uses_lapack(jaxpr)),
        is_random=is_random,
        statistics=tuple((name, state[name].shape) for name in statistics),
        predicts=all(traces[:2]),
        row_latents=tuple(row_latents),
        convolves=jaxprs.convolves(jaxpr),
        footprint=max(1, footprint // x.shape[0]),
        num_equations=sum(1 for _ in jaxprs.equations(jaxpr)),
    )


_inspect_once = functools.lru_cache(maxsize=1024)(_inspect)


def _trace_training(model: Callable[..., Any], x: Any, y: Any) -> _Training:
    latents: list[Latent] = []
    sites: Sites = {}

    def probe(words: jax.Array, free: jax.Array, traced_x: jax.Array, traced_y: jax.Array) -> Any:
        log_priors = []

        def choose(prior: Prior) -> jax.Array:
            latents.append(_describe_latent(prior, latents[-1].stop if latents else 0))
            value, _ = constrain(prior, jnp.full(latents[-1].free_shape, free), centred=True)
            log_priors.append(prior.log_prob(value))
            return value

        sites.update(execute(model, traced_x, traced_y, choose, words))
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
        everything = {n: site["value"] for n, site in sites.items() if site["type"] != "mutable"}
        densities = log_priors, log_likelihood(sites)
        return [site["value"] for site in seen], densities, state_of(sites), everything

    try:
        traced = jax.jit(probe).trace(_WORDS, 0.0, x, y)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model needs the value of a traced array. bnnz traces x, y and every latent, so "
            "use jax.numpy on them, not numpy or Python's if, and take sizes from their shapes."
        ) from error
    except (TypeError, IndexError, AttributeError) as error:
        error.add_note(f"The model gets x as an array of shape {x.shape}, with no column names.")
        raise
    jaxpr = traced.jaxpr.jaxpr
    observed = [site for site in sites.values() if site.get("is_observed")]
    of_y = [
        site
        for site, value in zip(observed, jaxpr.outvars, strict=False)
        if jaxprs.origin(jaxpr, value) is jaxpr.invars[-1]
    ]
    response = _describe_response(of_y[0], y) if len(of_y) == 1 else None
    values = {latent.name: traced.out_info[-1][latent.name] for latent in latents}
    return _Training(traced, latents, response, sites, values, traced.out_info[-2])


def _trace_prediction(
    model: Callable[..., Any], x: Any, y: Any, training: _Training, extra_rows: int
) -> _Prediction:
    shapes: dict[str, tuple[int, ...]] = {}
    if (response := training.response) is None:
        return _Prediction(None, shapes)

    def probe(words: jax.Array, values: Any, traced_x: jax.Array, traced_y: jax.Array) -> Any:
        log_priors = []

        def choose(prior: Prior) -> jax.Array:
            shapes[prior.name] = prior.shape
            value = values[prior.name] if prior.name in values else typical_value(prior)
            log_priors.append(prior.log_prob(value))
            return value

        fn = execute(model, traced_x, None, choose, words)[response.name]["fn"]
        return Component(fn, traced_y.shape, None).log_prob(traced_y), log_priors

    data = (jax.ShapeDtypeStruct((a.shape[0] + extra_rows, *a.shape[1:]), a.dtype) for a in (x, y))
    try:
        return _Prediction(jax.jit(probe).trace(_WORDS, training.values, *data), shapes)
    except Exception:  # a fit needs no predictions, and the fault will show if any are asked for
        return _Prediction(None, shapes)


def _as_json(infer: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return (
            value.tolist() if isinstance(value, np.generic | np.ndarray) else type(value).__name__
        )

    return json.dumps(infer, sort_keys=True, default=plain)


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


def _describe_response(site: dict[str, Any], y: Any) -> Response:
    name, base = site["name"], unwrap(site["fn"])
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
