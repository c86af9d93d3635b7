"""Read a model's structure, and refuse a faulty one, without compiling anything."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bnnz._compile import indices, jaxprs
from bnnz._core import records
from bnnz._model import censoring, enumeration, factors, impurity, imputation, observed, tempering
from bnnz._model.adapters import arguments_of, source_of
from bnnz._model.component import joins_rows
from bnnz._model.coordinates import CENTRED, constrain, coordinate_shape
from bnnz._model.execution import (
    DERIVED,
    IN_LOOP,
    KEY_DATA,
    DiscreteLatentError,
    Sites,
    execute,
    likelihood_sites,
    log_likelihood,
    state_of,
)
from bnnz._model.predicting import inspect_predicting
from bnnz._model.prior import Prior
from bnnz._model.program import Latent, Predicting, Program, Response

_OBSERVES_NOTHING = (
    "The model observes nothing. Pass obs=y to its last numpyro.sample, and make y its second "
    "argument. Put other data in x, or bind them by keyword with functools.partial."
)


class _Training(NamedTuple):
    """The trace of `model(x, y)`, with the shapes of the latents' values and of the state."""

    traced: Any
    latents: list[Latent]
    response: Response | None
    sites: Sites
    values: dict[str, Any]
    discrete: dict[str, Any]
    state: dict[str, Any]
    reads_y: tuple[str, ...]


def inspect_model(model: Callable[..., Any], x: Any, y: Any) -> Program:
    """Trace the model, and describe it.

    Raises:
        TypeError: If `model` cannot be traced.
        ValueError: Naming the site, if the model is one that bnnz cannot honour.
    """
    x, y = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, y))
    if records.is_record(source_of(model)):  # it captures nothing that could change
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
    try:
        training = _trace_training(model, x, y)
    except DiscreteLatentError:
        trial = _trace_training(enumeration.Summed(model), x, y)
        model = enumeration.summed(model, x, y, trial.values | trial.discrete, trial.sites)
        training = _trace_training(model, x, y)
    is_built_in = records.is_record(source_of(model))
    jaxpr, values, state = training.traced.jaxpr.jaxpr, training.values, training.state
    modes = tempering.plan(model, x, y, values)
    latents = tuple(dataclasses.replace(s, tempering=modes[s.name]) for s in training.latents)
    prior_factors, undeclared = factors.roles(model, x, y, values, training.sites)
    likelihood = likelihood_sites(training.sites, prior_factors)
    if not likelihood:
        raise ValueError(_OBSERVES_NOTHING)
    is_random, statistics = False, tuple[str, ...]()
    if state or jaxprs.dependants(jaxpr, jaxpr.invars[0]):
        is_random, statistics = impurity.find(model, x, y, values, state)
    settings = {
        n: _as_json(site["infer"]) for n, site in training.sites.items() if site.get("infer")
    }

    predicting, traces = Predicting(), [training.traced]
    if is_built_in:
        code: Any = type(model).__name__, records.flatten(source_of(model))
    else:
        everyone = values | training.discrete
        predicting, others = inspect_predicting(model, x, y, training.response, everyone)
        traces += others
        code = [traced and jaxprs.digest(traced) for traced in traces]
    everything = tuple(traced.jaxpr for traced in traces if traced)
    families = {
        n: type(observed.base_of(s["fn"])).__name__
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
        prior_factors=prior_factors,
        undeclared_factors=undeclared
        + (imputation.CORRECTION,) * (imputation.CORRECTION in likelihood),
        reads_y=training.reads_y,
        censored=tuple(n for n, s in training.sites.items() if _is_censored(s)),
        likelihood_factors=tuple(
            name
            for name, site in training.sites.items()
            if site.get("is_observed")
            and observed.is_factor(site)
            and name not in (*prior_factors, enumeration.MARGINAL, imputation.CORRECTION)
        ),
        discrete=tuple((name, value.shape) for name, value in training.discrete.items()),
        looped=tuple(name for name, site in training.sites.items() if site.get(IN_LOOP)),
        undrawn=model.undrawn if isinstance(model, enumeration.Summed) else (),
        settings=settings,
        deterministic=tuple(n for n, s in training.sites.items() if s["type"] in DERIVED),
        is_built_in=is_built_in,
        calls_back=jaxprs.calls_back(everything),
        thread_safe=not (jaxprs.calls_back(jaxpr) or jaxprs.uses_lapack(jaxpr)),
        is_random=is_random,
        has_random_constants=jaxprs.draws(jaxpr),
        statistics=tuple((name, state[name].shape) for name in statistics),
        predicting=predicting,
        looks_up=not is_built_in and indices.looks_up(everything),
        convolves=jaxprs.convolves(jaxpr),
        footprint=max(1, footprint // x.shape[0]),
        num_equations=sum(1 for _ in jaxprs.equations(jaxpr)),
    )


_inspect_once = functools.lru_cache(maxsize=1024)(_inspect)


def _trace_training(model: Callable[..., Any], x: Any, y: Any) -> _Training:
    latents: list[Latent] = []
    sites: Sites = {}

    def probe(
        key_data: jax.Array, free: jax.Array, traced_x: jax.Array, traced_y: jax.Array
    ) -> Any:
        log_priors = []

        def choose(prior: Prior) -> jax.Array:
            latents.append(_describe_latent(prior, latents[-1].stop if latents else 0))
            value, _ = constrain(prior, jnp.full(latents[-1].free_shape, free), CENTRED)
            log_priors.append(prior.log_prob(value))
            return value

        sites.update(execute(model, traced_x, traced_y, choose, key_data))
        seen = [site for site in sites.values() if site.get("is_observed")]
        if not seen:
            raise ValueError(_OBSERVES_NOTHING)
        if not latents:
            raise ValueError(
                "The model has no latent site that is continuous. Give a parameter a prior with "
                "numpyro.sample."
            )
        for site in (site for site in seen if not observed.is_factor(site)):
            _require_matching_shape(site)
        everything = {n: site["value"] for n, site in sites.items() if site["type"] != "mutable"}
        densities = log_priors, log_likelihood(sites)
        parameters = {s["name"]: _traced_parameters(s) for s in seen if not observed.is_factor(s)}
        return [s["value"] for s in seen], densities, parameters, state_of(sites), everything

    try:
        traced = jax.jit(probe).trace(KEY_DATA, 0.0, x, y)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model needs the value of a traced array. bnnz traces x, y and every latent, so "
            "use jax.numpy on them, not numpy or Python's if, and take sizes from their shapes."
        ) from error
    except (TypeError, IndexError, AttributeError, AssertionError) as error:
        error.add_note(
            f"The model gets x as an array of shape {x.shape}, with no column names, and y as one "
            f"of shape {y.shape}. To use names, pass a dict, such as dict(frame). Then len(x) "
            "counts its keys, so size plates by one of its arrays."
        )
        raise
    jaxpr = traced.jaxpr.jaxpr
    watched = [site for site in sites.values() if site.get("is_observed")]
    of_y = [
        site
        for site, value in zip(watched, jaxpr.outvars, strict=False)
        if jaxprs.origin(jaxpr, value) is jaxpr.invars[-1] or site.get(imputation.OBSERVES_Y)
    ]
    response = _describe_response(of_y[0], y) if len(of_y) == 1 else None
    values = {latent.name: traced.out_info[-1][latent.name] for latent in latents}
    discrete = {n: traced.out_info[-1][n] for n, s in sites.items() if s["type"] == "discrete"}
    reads_y = tuple(name for name in traced.out_info[2] if _reads_y(traced, name))
    return _Training(
        traced, latents, response, sites, values, discrete, traced.out_info[-2], reads_y
    )


def _traced_parameters(site: dict[str, Any]) -> list[jax.Array]:
    """Those of an observed site's distribution, without its masks."""
    leaves = jax.tree.leaves(observed.base_of(site["fn"]))
    return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]


def _reads_y(traced: Any, name: str) -> bool:
    """Whether a site's parameters, in the third output of the trace, are computed from y."""
    paths = [path for path, _ in jax.tree.leaves_with_path(traced.out_info)]
    wanted = [path[0].idx == 2 and path[1].key == name for path in paths]
    return jaxprs.pruned(traced.jaxpr.jaxpr, wanted)[1][-1]


def _is_censored(site: dict[str, Any]) -> bool:
    return bool(site.get("is_observed")) and censoring.is_censored(observed.base_of(site["fn"]))


def _as_json(infer: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return (
            value.tolist() if isinstance(value, np.generic | np.ndarray) else type(value).__name__
        )

    return json.dumps(infer, sort_keys=True, default=plain)


def require_model(model: Any, has_x: bool = True, has_y: bool = True) -> None:
    """Raise TypeError unless `model` can be called with the data that there are."""
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "The first argument must be a network, such as MLP((4,)), or a function, "
            f"not {f'the class {model.__name__}' if callable(model) else type(model).__name__}."
        )
    arguments_of(model, has_x, has_y)


def _describe_latent(prior: Prior, start: int) -> Latent:
    try:
        shape = coordinate_shape(prior)
    except NotImplementedError as error:
        raise ValueError(
            f"Site {prior.name!r} has the support {prior.base.support}, which NumPyro cannot map "
            "to real coordinates. Reparameterise it."
        ) from error
    improper = isinstance(prior.base, dist.ImproperUniform | dist.MaskedDistribution)
    return Latent(prior.name, shape, start, not improper, is_param=prior.is_param)


def _require_matching_shape(site: dict[str, Any]) -> None:
    value, expected = jnp.shape(site["value"]), tuple(site["fn"].shape())
    try:
        matches = math.prod(np.broadcast_shapes(value, expected)) == math.prod(value)
    except ValueError:
        matches = False
    if not matches:
        raise ValueError(
            f"Site {site['name']!r} observes values of shape {value} with a distribution of shape "
            f"{expected}, so rows would not be paired one to one. Make the shapes equal. If x is a "
            "table of one column, use x[:, 0]."
        )


def _describe_response(site: dict[str, Any], y: Any) -> Response:
    name, base = site["name"], observed.base_of(site["fn"])
    num_classes = None
    if y.size == y.shape[0] and isinstance(base, dist.CategoricalLogits | dist.CategoricalProbs):
        num_classes = int(base.support.upper_bound) + 1
    elif y.size == y.shape[0] and isinstance(base, dist.BernoulliLogits | dist.BernoulliProbs):
        num_classes = 2
    # Standardising has a Jacobian for densities, and none for a censored row's probability.
    unbounded = not censoring.is_censored(base) and (
        base.support is dist.constraints.real or base.support is dist.constraints.real_vector
    )
    bound = getattr(base.support, "lower_bound", None)  # traced, if it depends on a latent
    lower_bound = bound if isinstance(bound, int | float) else -math.inf
    if type(base) is dist.IntervalCensoredDistribution:  # an open end may hold any filler
        lower_bound = -math.inf
    return Response(
        name,
        bool(base.support.is_discrete),
        unbounded,
        lower_bound,
        num_classes,
        is_weighted=observed.is_masked(site["fn"]) or site["scale"] is not None,
        joins_rows=joins_rows(base, y.shape),
    )
