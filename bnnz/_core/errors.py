"""The package's error and warning, and the checks that settings share."""

import contextlib
import inspect
import math
import os
import warnings
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from numbers import Integral, Real
from pathlib import Path


class SamplingError(RuntimeError):
    """A run could not produce a result. The message gives the cause and a remedy."""


class SamplingWarning(UserWarning):
    """A run gave a result that failed a check. `Result.diagnose` has the details."""


_GIVEN: ContextVar[set[str] | None] = ContextVar("given", default=None)


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """Within this, `warn` drops repeats, such as those from the members of an ensemble."""
    token = _GIVEN.set(set() if (given := _GIVEN.get()) is None else given)
    try:
        yield
    finally:
        _GIVEN.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, and name as the source the nearest line outside bnnz."""
    if (given := _GIVEN.get()) is not None:
        if message in given:
            return
        given.add(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "bnnz":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of optional packages, so that a failure names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the {extra!r} extra of bnnz ({error}). In its clone, run: "
            f'pip install ".[{extra}]"'
        ) from error


def require_positive(name: str, value: object, *, optional: bool = False) -> None:
    """Raise unless `value` is a finite number above zero, or an allowed None."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")


def require_fraction(name: str, value: float | None, *, optional: bool = False) -> None:
    """Raise unless `value` lies strictly between 0 and 1, or is an allowed None."""
    require_positive(name, value, optional=optional)
    if value is not None and value >= 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {value!r}.")


def require_count(name: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    """Raise unless `value` is an integer of at least `minimum`, or an allowed None."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}.")


def require_seed(seed: int) -> None:
    """Raise unless `seed` is an integer that JAX takes whole in single precision."""
    require_count("seed", seed, 0)
    if seed >= 2**32:
        raise ValueError(f"seed must be below 2**32, not {seed}.")


def require_flag(name: str, value: object) -> None:
    """Raise unless `value` is True or False."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def expanded_path(name: str, value: object) -> Path:
    """A user's path, with any ~ expanded. Raises TypeError if it is none."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, not {type(value).__name__}.")
    return Path(value).expanduser()


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise, with the valid choices, unless `value` is one of them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
