"""One validated fit that is ready to run, and the description that identifies it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnnz._backends.base import Backend, as_backend, traits_of, warm_started
from bnnz._core import archive, jax_settings, records
from bnnz._core.errors import require_seed
from bnnz._core.temperature import Temperature, as_temperature
from bnnz._results.result import Result
from bnnz._running.preparation import prepare, with_start
from bnnz._tables.encoding import Encoding, Numbers
from bnnz._tables.labels import Labels
from bnnz._target.identity import code_digest
from bnnz._target.target import Target

CODE_DIFFERS = "the model's code or captured values differ"
_LIBRARIES = ("blackjax", "flax", "jax", "jaxlib", "numpy", "numpyro", "optax")
_DIGESTS = {name: f"{name} differs" for name in ("x", "y", "start", "sample_weight")}
_DIGESTS["code"] = CODE_DIFFERS


class Job(NamedTuple):
    """The arguments of `fit`, in the form that the backends need.

    If `is_disposable`, the user did not name the checkpoint, and a fault in it never stops the run.
    """

    target: Target
    encoding: Encoding
    backend: Backend
    seed: int
    checkpoint: Path | None = None
    is_disposable: bool = False


def make_job(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    backend: Backend | str = "nested",
    temperature: Temperature | float = 1.0,
    seed: int = 0,
    standardize: bool | None = None,
    start: Any = None,
    checkpoint: Any = None,
    allow_nan: bool = False,
    sample_weight: Any = None,
) -> Job:
    """Check the arguments of `fit`."""
    settings, temperature = as_backend(backend), as_temperature(temperature)
    require_seed(seed)
    path = None if checkpoint is None else archive.as_path(checkpoint, "checkpoint").absolute()
    target, encoding = prepare(model, x, y, standardize, allow_nan, sample_weight)
    target = with_start(target.at(temperature), start, traits_of(settings).num_chains)
    settings = warm_started(settings) if isinstance(start, Result) else settings
    return Job(target, encoding, settings, int(seed), path)


def stream_of(job: Job) -> int:
    """The sampler's seed. A run that continues another must not reuse its random numbers."""
    if not job.target.start:
        return job.seed
    entropy = job.seed, int(_arrays_digest(job.target.start), 16)
    return int(np.random.default_rng(entropy).integers(2**31))


def sharing_inputs(job: Job, seen: dict[Any, Any]) -> Job:
    """Reuse an identical x from `seen`, if there is one. A hundred copies would fill a GPU."""
    x = job.target.x
    x = seen.setdefault((x.dtype, _digest(x, job.encoding.x)), x)
    return job._replace(target=dataclasses.replace(job.target, x=x))


def describe(job: Job) -> dict[str, Any]:
    """Everything that decides a job's result, as plain values by name.

    A setting at its default is left out, so that a new setting leaves older descriptions valid.
    Only "code", the digest of a user's model, depends on the `environment`.
    """
    target, model = job.target, job.target.program.source
    built_in, weights = target.program.is_built_in, target.row_weights
    return {
        "x": _digest(target.x, job.encoding.x),
        "y": _digest(target.y, job.encoding.y),
        "standardize": job.encoding.x.scale is not None,
        "jax_enable_x64": target.program.x64,
        **(_fields("model", model) if built_in else {"model": "your own"}),
        **({} if built_in else {"code": code_digest(target)}),
        **_fields("backend", job.backend),
        "the likelihood temperature": target.temperature.likelihood,
        "the prior temperature": target.temperature.prior,
        "seed": job.seed,
        **({"start": _arrays_digest(target.start)} if target.start else {}),
        **({} if weights is None else {"sample_weight": _arrays_digest({"": weights})}),
    }


def environment() -> dict[str, Any]:
    """The software and the settings on which a run's exact numbers depend."""
    return {**_versions(), "device": jax_settings.device().platform, **jax_settings.numerical()}


def differences(then: dict[str, Any], now: dict[str, Any]) -> str:
    """How two descriptions differ, in words. Empty if they do not."""
    changed = [name for name in then | now if then.get(name) != now.get(name)]
    if {"model", "standardize", "jax_enable_x64"} & set(changed):  # these change the digests too
        changed = [name for name in changed if name not in _DIGESTS]
    elif {"x", "y"} & set(changed):
        changed = [name for name in changed if name != "code"]

    def shown(description: dict[str, Any], name: str) -> str:
        owner, _, field = name.rpartition(".")
        default = getattr(records.CLASSES.get(description.get(owner, "")), field, None)
        return "the default" if (value := description.get(name, default)) is None else repr(value)

    def in_words(name: str) -> str:
        return (
            _DIGESTS.get(name) or f"{name} was {shown(then, name)}, and is now {shown(now, name)}"
        )

    return "; ".join(in_words(name) for name in changed if name.rpartition(".")[0] not in changed)


def _fields(name: str, value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value):
        return {name: value.item() if isinstance(value, np.generic) else value}
    found = {name: records.name_of(value)}
    for field in dataclasses.fields(value):
        part = getattr(value, field.name)
        if dataclasses.is_dataclass(part) or part != field.default:
            found |= _fields(f"{name}.{field.name}", part)
    return found


def _digest(array: Any, encoding: Numbers | Labels) -> str:
    """Shifts and scales are rounded, since their last bits vary with the order of a sum."""
    if isinstance(encoding, Labels):
        units: Any = encoding.classes.tolist()
    elif encoding.shift is None or encoding.scale is None:
        units = encoding.columns
    else:
        scaling = np.round([encoding.shift / encoding.scale, np.log(encoding.scale)], 7) + 0.0
        units = encoding.columns, scaling.tolist()
    if reader := getattr(encoding, "reader", None):
        units = units, reader.sources
    digest = hashlib.sha256(np.ascontiguousarray(array).data)
    digest.update(repr((array.shape, units)).encode())
    return digest.hexdigest()


def _arrays_digest(arrays: dict[str, Any]) -> str:
    parts = (name.encode() + np.asarray(arrays[name]).tobytes() for name in sorted(arrays))
    return hashlib.sha256(b"".join(parts)).hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    """The software versions. That of bnnz is a digest of its source, to catch any change."""
    files = sorted(Path(__file__).parents[1].glob("_*/**/*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {f"the version of {name}": value for name, value in {"bnnz": source, **versions}.items()}
