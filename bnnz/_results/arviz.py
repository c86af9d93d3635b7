"""A result as ArviZ data: `InferenceData` for ArviZ 0.23, and a `DataTree` from 1.0 on."""

import contextlib
from typing import Any

import jax
import numpy as np

from bnnz._backends.base import traits_of
from bnnz._compile.blocks import take
from bnnz._core.errors import needing_extra, warn
from bnnz._model import tempering
from bnnz._model.inspection import require_unchanged
from bnnz._networks.base import conventions_of
from bnnz._results import replicas
from bnnz._results.blockwise import make_mixture
from bnnz._results.mixture import require_response
from bnnz._results.parts import Parts
from bnnz._tables.encoding import Encoding, Numbers
from bnnz._tables.labels import Labels
from bnnz._target.data_checks import some_points, weights_in
from bnnz._target.rows import head
from bnnz._target.target import Target, map_points

Arrays = dict[str, np.ndarray]
Dims = dict[str, dict[int, str]]  # for each site, the names of those axes that have any

_LEADING = ("chain", "draw")
_CODES = "_code"
# The maximum number of prior draws, and of numbers in all those draws together.
_PRIOR_DRAWS, _PRIOR_NUMBERS = 500, 10**7


def to_arviz(
    parts: Parts,
    draws: Arrays,
    rows: np.ndarray,
    attributes: dict[str, Any],
    with_log_likelihood: bool,
    with_predictive: bool,
) -> Any:
    """Implement `Result.to_arviz`. `rows` are the indices of `draws` among the run's points."""
    with needing_extra("arviz", "to_arviz"):
        import arviz
        import xarray
    target, encoding = parts.target, parts.encoding
    program, dims = target.program, _dims(target)
    labels = _labels(encoding) if conventions_of(program.source).dims else {}

    def dataset(arrays: Arrays, num_chains: int) -> Any:
        """Build a dataset. If `num_chains` is 0, the arrays have no chain or draw axis."""
        variables = {}
        for site, array in arrays.items():
            name, leading = _safe(site), _LEADING if num_chains else ()
            own = dims.get(site, dims.get(site.removesuffix(_CODES), {}))
            array = array.reshape(num_chains, -1, *array.shape[1:]) if num_chains else array
            axes = (own.get(i, f"{name}_dim_{i}") for i in range(array.ndim - len(leading)))
            variables[name] = ((*leading, *axes), array)
        data = xarray.Dataset(variables, attrs={"inference_library": "bnnz", **attributes})
        return data.assign_coords({d: labels.get(str(d), range(n)) for d, n in data.sizes.items()})

    chains, statistics = traits_of(parts.backend).num_chains, dict(program.statistics)
    groups = {
        "posterior": dataset({n: v for n, v in draws.items() if n not in statistics}, chains),
        "sample_stats": dataset(_sample_stats(parts, draws, rows), chains),
        "observed_data": dataset(_in_users_units(_observed(parts), parts, 0), 0),
    }
    if with_log_likelihood:
        groups["log_likelihood"] = dataset(_pointwise(draws, target, encoding), chains)

    def predictive(draws: Arrays, chains: int) -> Any:
        found = replicas.replicated(target, draws, parts.seed)
        return dataset(_in_users_units(found, parts, 1), chains)

    if with_predictive and _is_light(target) and not program.undrawn:
        # raised by a distribution that cannot be sampled
        with contextlib.suppress(NotImplementedError):
            groups["posterior_predictive"] = predictive(draws, chains)
            if program.has_proper_prior and not _has_bare_power(target):
                count = int(np.clip(_PRIOR_NUMBERS // target.dimension, 1, _PRIOR_DRAWS))
                prior = replicas.prior_draws(target, count, parts.seed)
                groups |= {"prior": dataset(prior, 1), "prior_predictive": predictive(prior, 1)}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


def _pointwise(draws: Arrays, target: Target, encoding: Encoding) -> Arrays:
    """Each observed site's untempered log densities: for y, by row and in the user's units."""
    program, num_rows = target.program, len(target.y)
    if target.temperature.likelihood != 1 or not program.is_pure:
        warn(
            "ArviZ's loo is wrong for draws from a tempered likelihood, or from one with dropout, "
            "augmentation or batch norm. Score held-out rows, and pass log_likelihood=False."
        )
    if any(num_rows in shape for _, shape in program.discrete):
        warn(
            "ArviZ's loo is wrong for a model with a discrete latent for each row, because the "
            "log-likelihoods are conditional on the draws of that latent. Write the model with "
            "MixtureSameFamily, or pass log_likelihood=False."
        )
    response = program.response
    if response and response.joins_rows:
        warn(
            f"Site {response.name!r} observes all the rows as one event, so its log-likelihood is "
            "one number for each draw, and ArviZ's loo cannot use it. Score held-out rows, and "
            "pass log_likelihood=False."
        )
    weights = np.ones(target.y.shape)
    if response and response.is_weighted:
        weights = weights_in(target, some_points(target, 1)[0])
    if _is_light(target):
        found = map_points(replicas.log_densities, target, draws)
    else:  # evaluate y alone, as in prediction: in blocks, with each draw's batch statistics
        count = len(draws[program.latents[0].name])
        x, y = np.asarray(target.x), np.asarray(target.y)
        mixture = make_mixture(target, draws, np.full(count, 1 / count), x)
        found = {require_response(program).name: mixture.pointwise(y, weights)}
    if response:
        values = found[response.name].astype(np.float64)
        gains = encoding.y.log_jacobians(weights * encoding.y.is_continuous(np.asarray(target.y)))
        if values.shape[1:2] == (num_rows,):
            values = values.reshape(len(values), num_rows, -1).sum(axis=2)
        found[response.name] = values + (
            gains if values.shape[1:] == gains.shape else gains.sum() / values[0].size
        )
    if target.row_weights is not None:
        found = {
            name: (part.swapaxes(1, -1) * np.asarray(target.row_weights)).swapaxes(1, -1)
            for name, part in found.items()
        }
    return found


def _observed(parts: Parts) -> Arrays:
    target = parts.target
    if not _is_light(target):
        return {require_response(target.program).name: np.asarray(target.y)}
    found = map_points(replicas.observations, target, take(parts.outcome.points, [-1]))
    return take(found, 0)


def _in_users_units(arrays: Arrays, parts: Parts, num_leading: int) -> Arrays:
    """Decode y. Non-numeric labels are also given as integer codes, which ArviZ can plot."""
    response, encoding = parts.target.program.response, parts.encoding.y
    if response is None:
        return arrays
    values = arrays[response.name]
    values = values.reshape(values.shape[:num_leading] + parts.target.y.shape)
    if isinstance(encoding, Numbers):
        return arrays | {response.name: encoding.decode(values)}
    labels = encoding.decode(values)
    if labels.dtype.kind in "biuf":
        return arrays | {response.name: labels}
    return arrays | {response.name: labels.astype(str), response.name + _CODES: values}


def _sample_stats(parts: Parts, draws: Arrays, rows: np.ndarray) -> Arrays:
    """ArviZ's sample statistics.

    If the sampler has a constant speed or stores no momentum, the energy is the potential alone.
    """
    outcome, target = parts.outcome, parts.target
    target = target if _is_light(target) or not target.program.is_built_in else head(target)
    log_prior = map_points(replicas.log_prior, target, draws)["log_prior"]
    stats = {"lp": log_prior + outcome.log_likelihood[rows] + parts.log_jacobian}
    if outcome.weights is None:
        stats["energy"] = -stats["lp"]
    return stats | {n: c.to_numpy() for n, c in outcome.diagnostics.get("sample_stats", {}).items()}


def _has_bare_power(target: Target) -> bool:
    is_bare = (latent.tempering in tempering.BARE for latent in target.program.latents)
    return target.prior_temperature != 1 and any(is_bare)


def _is_light(target: Target) -> bool:
    """Whether the model runs on all its rows at once, as it did in training."""
    program = target.program
    return program.response is None or (program.is_pure and not program.is_heavy(len(target.y)))


def _dims(target: Target) -> Dims:
    """Find the names of each site's axes.

    They come from a built-in network, or from a user's plates and `infer["event_dims"]`.
    """
    dims: Dims = {}

    def read(position: jax.Array) -> None:
        sites = target.sites(position)
        for name, site in sites.items():
            if site["type"] == "mutable":
                continue
            shape, fn = np.shape(site["value"]), site.get("fn")
            first_event = len(shape) - getattr(fn, "event_dim", 0)
            own = dict(enumerate(site.get("infer", {}).get("event_dims", ()), first_event))
            for plate in site.get("cond_indep_stack", ()):
                axis = first_event + plate.dim
                if axis >= 0 and shape[axis] == plate.size:
                    own[axis] = plate.name
            dims[name] = {axis: _safe(dim) for axis, dim in own.items() if dim not in sites}

    program = target.program
    require_unchanged(program)
    with jax.enable_x64(program.x64):
        jax.eval_shape(read, np.zeros(target.dimension))
    named = conventions_of(program.source).dims
    dims |= {site: dict(enumerate(names)) for site, names in named.items()}
    if program.response:
        dims[program.response.name].setdefault(0, "row")
    return dims


def _labels(encoding: Encoding) -> dict[str, list[str]]:
    """The names of a network's inputs and outputs, as text, which netCDF can hold."""
    y = encoding.y
    named = {
        "input": encoding.x.columns and encoding.x.input_names,
        "output": y.classes if isinstance(y, Labels) else y.columns,
    }
    return {dim: list(map(str, names)) for dim, names in named.items() if names is not None}


def _safe(name: str) -> str:
    """Escape a name: a slash would start a netCDF group, and ArviZ reserves two names."""
    return f"{name}_" if name in _LEADING else name.replace("/", ".")
