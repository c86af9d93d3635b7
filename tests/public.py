"""The public names, with their arguments."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import bnnz
from bnnz._diagnostics.report import Report
from bnnz._results.result import Weighted
from bnnz._running.many import Results
from bnnz._studies.bracket import Bracket
from bnnz._studies.choice import TemperatureChoice
from bnnz._studies.compare import Comparison

_RETURNED = (Bracket, Comparison, Report, Results, TemperatureChoice, Weighted)
_NEVER_MADE_BY_HAND = (*_RETURNED, bnnz.Result, bnnz.Prediction)


def sections() -> dict[str, dict[str, Any]]:
    """The public functions and classes, by module."""
    found = {}
    for module in (bnnz, bnnz.datasets, bnnz.plot, bnnz.sklearn):
        items = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
        by_kind = sorted(items.items(), key=lambda pair: inspect.isclass(pair[1]))
        found[module.__name__] = {name: item for name, item in by_kind if callable(item)}
    return found | {"Returned objects": {kind.__name__: kind for kind in _RETURNED}}


def members(item: Any) -> dict[str, Any]:
    """A class's public methods and properties, without those inherited from other libraries."""
    ours = [kind for kind in getattr(item, "__mro__", ()) if kind.__module__.startswith("bnnz")]
    return {
        name: member
        for kind in reversed(ours)
        for name, member in vars(kind).items()
        if not name.startswith(("_", "set_"))
        and (inspect.isfunction(member) or isinstance(member, property | functools.cached_property))
    }


def signature(name: str, item: Any) -> str:
    """How it is called, without the annotations, whose spelling varies with Python's version."""
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    if not callable(item) or is_error or item in _NEVER_MADE_BY_HAND:
        return name
    parameters = inspect.signature(item).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def signatures() -> Iterator[str]:
    """Every public name, with its arguments."""
    for items in sections().values():
        for name, item in items.items():
            yield signature(name, item)
            yield from (signature(f"{name}.{part}", m) for part, m in members(item).items())
