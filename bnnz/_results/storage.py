"""A result's parts, to and from the file format of docs/format.md.

The names written here are the format. To rename or drop one, raise VERSION, and go on reading the
older files in tests/data.
"""

import dataclasses
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends import BACKENDS
from bnnz._backends.base import Backend, Outcome
from bnnz._core import archive
from bnnz._core.encoding import Encoding, Labels, Numbers
from bnnz._diagnostics.contours import Contours
from bnnz._diagnostics.report import Check
from bnnz._networks import PARTS
from bnnz._networks.base import is_built_in
from bnnz._networks.likelihoods import Classification
from bnnz._target.inspection import inspect_model, require_model
from bnnz._target.probes import densities_at
from bnnz._target.target import Target

KIND, VERSION = "bnnz result", 1
_RECORDS = (Outcome, Check, Contours, Encoding, Numbers, Labels)
CLASSES: dict[str, Any] = {c.__name__: c for c in (*PARTS, *_RECORDS, *BACKENDS.values())}
_NUM_PROBES = 4


class Parts(NamedTuple):
    """What a `Result` is made of."""

    outcome: Outcome
    target: Target
    encoding: Encoding
    backend: Backend
    seed: int


def write(path: Path, parts: Parts, job: dict[str, Any] | None = None) -> None:
    """Save a result's parts, and what `fit_many` needs to know of its job."""
    outcome, target, encoding, backend, seed = parts
    model = target.program.model
    built_in = is_built_in(model)
    if not built_in:
        target.program.require_unchanged()
    content = {
        "written_by": _release(),
        "network": _flatten(model) if built_in else None,
        "model_name": getattr(model, "__name__", type(model).__name__),
        "probes": None if built_in else densities_at(target, _probes(outcome)),
        "x": np.asarray(target.x),
        "y": np.asarray(target.y),
        "temperature": dataclasses.astuple(target.temperature),
        "encoding": _flatten(encoding),
        "backend": _flatten(backend),
        "seed": seed,
        "outcome": _flatten(dataclasses.replace(outcome, tuned={})),
    }
    archive.write(path, KIND, VERSION, content if job is None else content | {"job": job})


def require_savable(encoding: Encoding) -> None:
    """Raise TypeError if a result with these columns and labels could not be saved."""
    archive.encode(_flatten(encoding), {})


def read_job(path: Path) -> Any:
    """The `job` that was written with a result, without reading the rest."""
    return archive.read(path, KIND, VERSION, part="job")


def read_run(path: Path) -> tuple[Outcome, Backend]:
    """A saved outcome and its settings, for a caller that has the rest."""
    parts = [archive.read(path, KIND, VERSION, part=name) for name in ("outcome", "backend")]
    try:
        return _rebuild(parts[0]), _rebuild(parts[1])
    except archive.DAMAGE as error:
        raise archive.damaged(path, KIND, error) from error


def read(path: Path, model: Callable[..., Any] | None) -> Parts:
    """A saved result's parts. A user's model is checked against what it computed then."""
    content = archive.read(path, KIND, VERSION)
    try:
        network, outcome, encoding, backend = (
            _rebuild(content[name]) for name in ("network", "outcome", "encoding", "backend")
        )
        x, y, temperature, probes, name, seed = (
            content[name] for name in ("x", "y", "temperature", "probes", "model_name", "seed")
        )
    except archive.DAMAGE as error:
        raise archive.damaged(path, KIND, error) from error
    if network is not None:
        if model is not None and _uncounted(model) != _uncounted(network):
            raise ValueError(f"{path} holds a fit of {network!r}. Leave out model.")
        model = network
    elif model is None:
        raise TypeError(
            f"{path} holds a fit of your own model {name!r}, whose code is not stored. Pass it, as "
            "in load(path, model=my_model)."
        )
    require_model(model)
    try:
        program = inspect_model(model, *jax.device_put((x, y)))
    except TypeError as error:
        raise ValueError(f"This model cannot run on the data in {path}: {error}") from error
    # The data keep their stored precision, so that saving again loses nothing.
    target = Target(program, x, y, *temperature)
    if probes is not None and (fault := difference_at(target, _probes(outcome), probes)):
        raise ValueError(f"This is not the model {name!r} that {path} was fitted with: {fault}.")
    return Parts(outcome, target, encoding, backend, seed)


def _release() -> str | None:
    try:
        return importlib.metadata.version("bnnz")
    except importlib.metadata.PackageNotFoundError:
        return None


def _flatten(value: Any) -> Any:
    """Each dataclass as a dict of its "class" and its "fields"."""
    if isinstance(value, tuple):
        return tuple(map(_flatten, value))
    if not dataclasses.is_dataclass(value):
        return value
    name = next(kind.__name__ for kind in type(value).__mro__ if kind in CLASSES.values())
    names = [field.name for field in dataclasses.fields(CLASSES[name])]
    return {"class": name, "fields": {name: _flatten(getattr(value, name)) for name in names}}


def _rebuild(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_rebuild, value))
    if not isinstance(value, dict) or not isinstance(value.get("class"), str):
        return value
    return CLASSES[value["class"]](**{k: _rebuild(v) for k, v in dict(value["fields"]).items()})


def _uncounted(model: Any) -> Any:
    """A network without the number of classes, which `fit` fills in."""
    if is_built_in(model) and isinstance(model.likelihood, Classification):
        return dataclasses.replace(model, likelihood=Classification())
    return model


def _probes(outcome: Outcome) -> dict[str, np.ndarray]:
    """A few points, whose densities stand for the model. A digest of the code would not last."""
    size = len(outcome.log_likelihood)
    rows = np.linspace(size // 2, size - 1, _NUM_PROBES).astype(int)
    return {name: values[rows] for name, values in outcome.points.items()}


def difference_at(target: Target, points: dict[str, np.ndarray], densities: np.ndarray) -> str:
    """How a model differs from the one that gave these `densities_at`. Empty if it does not."""
    then = {name: values.shape[1:] for name, values in points.items()}
    values = jax.eval_shape(target.values, np.zeros(target.dimension))
    now = {name: value.shape for name, value in values.items()}
    if then not in (now, now | dict(target.program.statistics)):
        return f"its latent sites are {now}, and were {then}"
    close = np.isclose(densities_at(target, points), densities, 1e-4, 1e-2, equal_nan=True)
    for part, same in zip(("prior", "likelihood"), close.all(axis=0), strict=True):
        if not same:
            return f"its {part} differs"
    return ""
