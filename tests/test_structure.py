"""The rules of the package's inside that import-linter cannot check."""

import ast
import dataclasses
import json
from collections import defaultdict
from pathlib import Path

import bnnz
from bnnz._core import records

ROOT = Path(bnnz.__file__).parent
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_replace"}
OF_OTHER_LIBRARIES = {"_exit", "_mask", "_max_workers"}  # see test_internals.py


def private_names(source):
    """The private names that this code defines, and those that it reads from other objects."""
    defined, read = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name):
                read.add(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]
            ):
                read.add(name)
    return defined, {name for name in read if name[0] == "_" != name[1:2] and name != "_thread"}


def test_no_package_reads_anothers_private_attributes():
    defined, read = defaultdict(set), defaultdict(set)
    for path in ROOT.rglob("*.py"):
        package = path.relative_to(ROOT).parts[0]
        own, used = private_names(path.read_text(encoding="utf-8"))
        defined[package] |= own
        read[package] |= used - NAMED_TUPLES - OF_OTHER_LIBRARIES
    assert {
        package: foreign for package in read if (foreign := read[package] - defined[package])
    } == {}


def test_the_search_finds_private_attributes():
    source = "from a import _b\nresult._outcome.points\ngetattr(model, '_dims')\nself._own = 1"
    assert private_names(source) == ({"_own"}, {"_b", "_outcome", "_dims"})


def test_the_stored_names_are_those_pinned():
    """A name or a field that has been released stays. A new one needs a default, or a migration."""
    pinned = json.loads((Path(__file__).parent / "data" / "records.json").read_text())
    fields = {
        n: [field.name for field in dataclasses.fields(c)] for n, c in records.CLASSES.items()
    }
    assert fields == pinned


def test_a_class_is_stored_by_its_name_in_the_table(monkeypatch):
    moved = dataclasses.make_dataclass("Renamed", [("num_particles", int)])
    monkeypatch.setitem(records.CLASSES, "SMC", moved)
    flat = records.flatten(moved(64))
    assert flat["class"] == records.name_of(moved(64)) == "SMC"
    assert records.rebuild(flat) == moved(64)
