"""A result's parts, to and from the file format of docs/reference/format.md.

The names written here, and those of `records`, are the format. To change one, raise VERSION, and go
on reading the older files in tests/data.
"""

import dataclasses
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Backend, Outcome
from bnnz._compile.blocks import take
from bnnz._core import archive
from bnnz._core.memory import require_memory
from bnnz._core.records import flatten, rebuild, typed
from bnnz._model.adapters import for_tables
from bnnz._model.inspection import inspect_model, require_model, require_unchanged
from bnnz._networks.base import BuiltIn, adapted, conventions_of, sized, unadapted
from bnnz._results import shared_data
from bnnz._results.calibrated import Calibration
from bnnz._results.parts import Parts
from bnnz._tables.bundles import Absent
from bnnz._tables.encoding import Encoding, Numbers
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Targets
from bnnz._target.data_checks import some_points, weights_in
from bnnz._target.identity import Identity, identify
from bnnz._target.target import Target

KIND, VERSION = "bnnz result", 3
_NUM_PROBES = 4
_TYPES = {
    "network": BuiltIn | None,
    "outcome": Outcome,
    "encoding": Encoding,
    "backend": Backend,
    "x": np.ndarray,
    "y": np.ndarray,
    "temperature": tuple[float, float],
    "model_name": str,
    "seed": int,
}


class Members(NamedTuple):
    """An ensemble's parts by name, and their weights and prior probabilities in order."""

    parts: dict[Any, Parts]
    weights: np.ndarray
    prior: np.ndarray
    calibration: Calibration | None


def write(path: Path, parts: Parts, job: dict[str, Any] | None = None) -> None:
    """Save a result's parts, and what `fit_many` needs to know of its job.

    The jobs of one folder share their data.
    """
    content = _content(parts)
    if job is not None:
        content |= {name: shared_data.put(path, content[name]) for name in "xy"} | {"job": job}
    archive.write(path, KIND, VERSION, content)


def restore_data(path: Path, target: Target) -> None:
    """Write the data that a job's result shares with others, if they are lost or cut short."""
    for name, array in {"x": target.x, "y": target.y}.items():
        if isinstance(archive.read(path, KIND, VERSION, part=name), str):
            shared_data.put(path, np.asarray(array))


def write_members(path: Path, members: Members) -> None:
    """Save an ensemble."""
    content = {
        "names": tuple(members.parts),
        "members": tuple(map(_content, members.parts.values())),
        "weights": members.weights,
        "prior": members.prior,
        "calibration": flatten(members.calibration),
    }
    archive.write(path, KIND, VERSION, content)


def _content(parts: Parts) -> dict[str, Any]:
    outcome, target, encoding, backend, seed = parts
    model, built_in = target.program.source, target.program.is_built_in
    require_unchanged(target.program)
    rows = slice(None if encoding.has_data else 1)
    return {
        "written_by": _release(),
        "network": flatten(model) if built_in else None,
        "model_name": getattr(model, "__name__", type(model).__name__),
        "identity": None if built_in else flatten(identify(target, _probed_points(outcome))),
        "x": np.asarray(target.x)[rows],
        "y": np.asarray(target.y)[rows],
        "num_rows": len(target.x),
        "row_weights": jax.device_get(target.row_weights),
        "temperature": dataclasses.astuple(target.temperature),
        "encoding": flatten(encoding),
        "backend": flatten(backend),
        "seed": seed,
        "outcome": flatten(dataclasses.replace(outcome, tuned={})),
    }


def require_savable(encoding: Encoding, backend: Backend) -> None:
    """Raise TypeError if a result with these columns, labels and settings could not be saved."""
    archive.encode(flatten((encoding, backend)), {})


def read_job(path: Path) -> Any:
    """The `job` that was written with a result, without reading the rest."""
    try:
        return archive.read(path, KIND, VERSION, part="job")
    except ValueError:
        archive.read(path, KIND, VERSION)  # raises if the file has some other fault
        raise ValueError(
            f"{path} was written by `save`, so it has no record of the job that made it. You can "
            "still open it with `load`. To fit the job again, move the file out of the "
            "directory."
        ) from None


def read_run(path: Path) -> tuple[Outcome, Backend]:
    """A saved outcome and its settings, for a caller that has the rest."""
    parts = {name: archive.read(path, KIND, VERSION, part=name) for name in ("outcome", "backend")}
    try:
        outcome, backend = (
            typed(name, rebuild(part), _TYPES[name]) for name, part in parts.items()
        )
        return outcome, backend
    except archive.DAMAGE as error:
        raise archive.damaged(path, KIND, error) from error


def read(path: Path, model: Any) -> Parts | Members:
    """Read a saved file. A user's model is checked against what it computed at saving."""
    content = archive.read(path, KIND, VERSION)
    if not isinstance(content, dict) or "members" not in content:
        return _parts(path, content, model)
    try:
        members = dict(zip(content["names"], content["members"], strict=True))
        is_own = {name: member["network"] is None for name, member in members.items()}
        weights, prior = (typed(key, content[key], np.ndarray) for key in ("weights", "prior"))
        calibration = typed("calibration", rebuild(content.get("calibration")), Calibration | None)
    except archive.DAMAGE as error:
        raise archive.damaged(path, KIND, error) from error
    models = model if isinstance(model, Mapping) else {n: model for n in members if is_own[n]}
    parts = {name: _parts(path, member, models.get(name)) for name, member in members.items()}
    return Members(parts, weights, prior, calibration)


def _parts(path: Path, content: Any, model: Any) -> Parts:
    if isinstance(content, dict) and "job" in content:
        content = content | {name: shared_data.get(path, content.get(name)) for name in "xy"}
    try:
        network, outcome, encoding, backend, x, y, (of_likelihood, of_prior), name, seed = (
            typed(key, rebuild(content[key]), kind) for key, kind in _TYPES.items()
        )
        row_weights = typed("row_weights", content.get("row_weights"), np.ndarray | None)
        count = typed("num_rows", content.get("num_rows", len(x)), int)
        if not encoding.has_data:
            require_memory({"the number of rows": count * (x.nbytes + y.nbytes)})
            x, y = (np.repeat(row, count, axis=0) for row in (x, y))
        identity = _identity(content, outcome) if network is None else None
    except archive.DAMAGE as error:
        raise archive.damaged(path, KIND, error) from error
    if network is not None:
        if model is not None and unadapted(model) != unadapted(network):
            raise ValueError(
                f"{path} holds a fit of {network!r}, which is rebuilt from the file. Leave out "
                "model."
            )
        model = network
    elif model is None:
        raise TypeError(
            f"{path} holds a fit of your own model {name!r}, whose code is not stored. Pass it, as "
            "in load(path, model=my_model)."
        )
    elif conventions_of(model).needs_targets and isinstance(encoding.y, Labels):
        model = adapted(model, Targets(encoding.y.classes))[0]
    model = model if network else sized(model, encoding, y)
    readers = (getattr(part, "reader", None) for part in (encoding.x, encoding.y))
    require_model(model, *(not isinstance(reader, Absent) for reader in readers))
    try:
        program = inspect_model(for_tables(model, encoding, y), *jax.device_put((x, y)))
    except TypeError as error:
        raise ValueError(f"This model cannot run on the data in {path}: {error}") from error
    # The data keep their stored precision, so that saving again loses nothing.
    target = Target(program, x, y, of_likelihood, of_prior, row_weights=row_weights)
    if identity and (fault := identity.difference(target)):
        raise ValueError(f"This is not the model {name!r} that {path} was fitted with: {fault}.")
    return Parts(
        outcome,
        target,
        _completed(encoding, target) if "probes" in content else encoding,
        backend,
        seed,
    )


def _release() -> str | None:
    try:
        return importlib.metadata.version("bnnz")
    except importlib.metadata.PackageNotFoundError:
        return None


def _identity(content: dict[str, Any], outcome: Outcome) -> Identity:
    if "probes" in content:  # format 1 has only the densities
        return Identity(_probed_points(outcome), typed("probes", content["probes"], np.ndarray))
    return typed("identity", rebuild(content["identity"]), Identity)


def _completed(encoding: Encoding, target: Target) -> Encoding:
    """Add what format 1 did not store about a masked or scaled y: its weights or its classes."""
    response = target.program.response
    if not (response and response.is_weighted and isinstance(encoding.y, Numbers)):
        return encoding
    if response.num_classes:
        return Encoding(
            encoding.x, Labels(np.arange(response.num_classes), encoding.y.row_shape, True)
        )
    counts = np.asarray(weights_in(target, some_points(target, 1)[0]).sum(axis=0))
    return Encoding(encoding.x, dataclasses.replace(encoding.y, counts=counts))


def _probed_points(outcome: Outcome) -> dict[str, np.ndarray]:
    """Posterior points at which to check the model. There, rounding errors are small."""
    size = len(outcome.log_likelihood)
    return take(outcome.points, np.linspace(size // 2, size - 1, _NUM_PROBES).astype(int))
