"""A result as ArviZ data: `InferenceData` for ArviZ 0.23, and a `DataTree` from 1.0 on."""

from typing import Any

import jax
import numpy as np

from bnnz._core.encoding import Encoding, Labels
from bnnz._core.errors import warn
from bnnz._model.execution import log_density_of
from bnnz._model.inspection import require_unchanged
from bnnz._networks.base import conventions_of
from bnnz._results.blockwise import make_mixture
from bnnz._results.mixture import require_response
from bnnz._target.data_checks import some_points, weights_in
from bnnz._target.target import Target, Values, map_points

Arrays = dict[str, np.ndarray]
Dims = dict[str, dict[int, str]]  # for each site, the names of those axes that have any

_LEADING = ("chain", "draw")


def to_arviz(
    draws: Arrays,
    num_chains: int,
    target: Target,
    encoding: Encoding,
    attributes: dict[str, Any],
    with_log_likelihood: bool,
) -> Any:
    """The groups `posterior`, `observed_data` and, if asked for, `log_likelihood`."""
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
    program, dims = target.program, _dims(target)
    labels = _labels(encoding) if conventions_of(program.model).dims else {}

    def dataset(arrays: Arrays, by_draw: bool) -> Any:
        variables = {}
        for site, array in arrays.items():
            name, own, leading = _safe(site), dims.get(site, {}), _LEADING if by_draw else ()
            array = array.reshape(num_chains, -1, *array.shape[1:]) if by_draw else array
            axes = (own.get(i, f"{name}_dim_{i}") for i in range(array.ndim - len(leading)))
            variables[name] = ((*leading, *axes), array)
        data = xarray.Dataset(variables, attrs={"inference_library": "bnnz", **attributes})
        return data.assign_coords({d: labels.get(str(d), range(n)) for d, n in data.sizes.items()})

    statistics = dict(program.statistics)
    posterior = {name: values for name, values in draws.items() if name not in statistics}
    y, response = np.asarray(target.y), program.response.name if program.response else "y"
    y = encoding.y.decode(y)
    groups = {"posterior": dataset(posterior, True), "observed_data": dataset({response: y}, False)}
    if with_log_likelihood:
        groups["log_likelihood"] = dataset(_pointwise(draws, target, encoding), True)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


def _pointwise(draws: Arrays, target: Target, encoding: Encoding) -> Arrays:
    """Each observed site's untempered log densities. Those of y are by row, in the user's units."""
    program, num_rows = target.program, len(target.y)
    if target.temperature.likelihood != 1 or not program.is_pure:
        warn(
            "ArviZ's loo is wrong for draws from a tempered likelihood, or from one with dropout, "
            "augmentation or batch norm. Score held-out rows, and pass log_likelihood=False."
        )
    response = program.response
    weights = np.ones(target.y.shape)
    if response and response.is_weighted:
        weights = weights_in(target, some_points(target, 1)[0])
    if program.is_pure and not program.is_heavy(num_rows):
        latents = {latent.name: draws[latent.name] for latent in program.latents}
        found = map_points(_log_densities, target, latents)
    else:  # y's alone, as at prediction: in blocks, with the draw's own statistics
        count = len(draws[program.latents[0].name])
        x, y = np.asarray(target.x), np.asarray(target.y)
        mixture = make_mixture(target, draws, np.full(count, 1 / count), x)
        found = {require_response(program).name: mixture.pointwise(y, weights)}
    if response:
        values, gains = found[response.name].astype(np.float64), encoding.y.log_jacobians(weights)
        if values.shape[1:2] == (num_rows,):
            values = values.reshape(len(values), num_rows, -1).sum(axis=2)
        found[response.name] = values + (
            gains if values.shape[1:] == gains.shape else gains.sum() / values[0].size
        )
    return found


def _log_densities(target: Target, values: Values) -> Values:
    sites = target.sites_at(values)
    return {name: log_density_of(site) for name, site in sites.items() if site.get("is_observed")}


def _dims(target: Target) -> Dims:
    """Axes are named by a built-in network, or by a user's plates and `infer["event_dims"]`."""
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
    named = conventions_of(program.model).dims
    dims |= {site: dict(enumerate(names)) for site, names in named.items()}
    if program.response:
        dims[program.response.name].setdefault(0, "row")
    return dims


def _labels(encoding: Encoding) -> dict[str, list[str]]:
    """The names of a network's inputs and outputs, as text, which netCDF can hold."""
    y = encoding.y
    named = {
        "input": encoding.x.columns,
        "output": y.classes if isinstance(y, Labels) else y.columns,
    }
    return {dim: list(map(str, names)) for dim, names in named.items() if names is not None}


def _safe(name: str) -> str:
    """A slash would start a netCDF group, and ArviZ keeps two names for itself."""
    return f"{name}_" if name in _LEADING else name.replace("/", ".")
