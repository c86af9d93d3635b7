"""The examples in docstrings run, and give what they show."""

import doctest
import importlib

import pytest

MODULES = [
    "bnnz._networks.mlp",
    "bnnz._running.fit",
    "bnnz._studies.bracket",
    "bnnz._studies.compare",
    "bnnz._studies.prior",
    "bnnz.datasets._boston",
    "bnnz.datasets._teacher",
]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed
