"""The public names and signatures are kept for ever, and the reference shows them."""

import inspect
import pkgutil
import re
from pathlib import Path

import bnnz
from bnnz._running.job import make_job
from tests import public

PINNED = Path(__file__).parent / "data" / "api.txt"


def test_names_and_signatures_are_those_pinned():
    """Edit the file by hand, and only to add a name, or an argument that has a default."""
    assert sorted(public.signatures()) == PINNED.read_text().splitlines()


def test_a_job_of_fit_many_has_the_arguments_and_defaults_of_fit():
    of_fit, of_job = (
        {name: parameter.default for name, parameter in inspect.signature(f).parameters.items()}
        for f in (bnnz.fit, make_job)
    )
    assert of_job | {"progress": True} == of_fit


def test_the_reference_shows_every_public_name_and_no_other():
    page = (Path(__file__).parents[1] / "docs/reference/api.md").read_text(encoding="utf-8")
    shown = {pkgutil.resolve_name(path) for path in re.findall(r"^::: (\S+)", page, re.M)}
    assert shown == {item for items in public.sections().values() for item in items.values()}


def test_every_public_name_has_a_docstring():
    for items in public.sections().values():
        for name, item in items.items():
            assert item.__doc__, name
            assert all(member.__doc__ for member in public.members(item).values()), name
