"""The table of the names under which dataclasses are stored.

A name, and those of the fields, are part of the file format. They stay when a class is moved or
renamed. docs/reference/format.md lists them.
"""

import dataclasses
import types
import typing
from collections.abc import Callable
from numbers import Number, Real
from typing import Any, TypeVar

CLASSES: dict[str, Any] = {}

Class = TypeVar("Class", bound=type)


def stored_as(name: str) -> Callable[[Class], Class]:
    """Enter a dataclass in the table."""

    def enter(kind: Class) -> Class:
        CLASSES[name] = kind
        return kind

    return enter


def name_of(value: object) -> str:
    """The name of a value's class in the table, or else in Python."""
    return _stored_name(type(value)) or type(value).__name__


def is_record(value: Any) -> bool:
    """Whether the table can rebuild it, parts and all. A user's subclass may do anything."""
    if _stored_name(type(value)) is None:
        return False
    parts = (getattr(value, field.name) for field in dataclasses.fields(value))
    return all(_is_plain(part) or is_record(part) for part in parts)


def flatten(value: Any) -> Any:
    """Each dataclass as a dict of its "class" and its "fields". A subclass stands for its base."""
    if isinstance(value, tuple):
        return tuple(map(flatten, value))
    if not dataclasses.is_dataclass(value):
        return value
    name = next(filter(None, map(_stored_name, type(value).__mro__)), None)
    if name is None:
        raise TypeError(f"{name_of(value)} cannot be saved until it has a name from stored_as.")
    fields = [field.name for field in dataclasses.fields(CLASSES[name])]
    return {"class": name, "fields": {field: flatten(getattr(value, field)) for field in fields}}


def rebuild(value: Any) -> Any:
    """The inverse of `flatten`."""
    if isinstance(value, tuple):
        return tuple(map(rebuild, value))
    if not isinstance(value, dict) or not isinstance(value.get("class"), str):
        return value
    kind, fields = (
        CLASSES[value["class"]],
        {k: rebuild(v) for k, v in dict(value["fields"]).items()},
    )
    hints = typing.get_type_hints(kind)
    return kind(**{name: typed(name, field, hints[name]) for name, field in fields.items()})


def typed(name: str, value: Any, hint: Any) -> Any:
    """A value from a file. Raises TypeError if it is not of this type."""
    if not _fits(value, hint):
        raise TypeError(f"{name} is of the wrong type, {type(value).__name__}")
    return value


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is Any:
        return True
    if not isinstance(value, Real if origin is float else origin):
        return False
    value = typing.cast(Any, value)
    items = value.values() if origin is dict else value if origin is tuple else ()
    return not parts or all(_fits(item, parts[-1 if origin is dict else 0]) for item in items)


def _stored_name(kind: type) -> str | None:
    return next((name for name, entered in CLASSES.items() if entered is kind), None)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, Number | str | tuple)
