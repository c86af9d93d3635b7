"""The manual's examples run, with short fits, and its links lead somewhere.

test_extending.py runs those of CONTRIBUTING.md.
"""

import re
from pathlib import Path

import dask.distributed
import numpy as np
import pytest
from matplotlib import pyplot

import bnnz
from tests.quick import shrink

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).strip().replace(" ", "-") for title in titles}


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Small stand-ins for the downloads, and a cluster inside this process for the remote one."""
    rng, client = np.random.default_rng(0), dask.distributed.Client
    images = rng.random((16, 8, 8, 3)), np.arange(16) % 2
    monkeypatch.setattr(bnnz.datasets, "cifar10", lambda path=None: (images, images))
    for name in ("fashion_mnist", "imdb"):
        monkeypatch.setattr(bnnz.datasets, name, lambda path=None: (None, None))
    local = {"processes": False, "n_workers": 1, "dashboard_address": None}
    local |= {"protocol": "tcp://", "host": "127.0.0.1"}
    monkeypatch.setattr(dask.distributed, "Client", lambda address: client(**local))
    monkeypatch.chdir(tmp_path)
    shrink(monkeypatch.setattr)
    yield
    pyplot.close("all")


@pytest.mark.end_to_end
@pytest.mark.filterwarnings("ignore::bnnz.SamplingWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name != "CONTRIBUTING.md"],
    ids=name_of,
)
def test_examples_run(page, offline):
    names = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        if linked.parent.name == "tutorials":  # the site makes these from the notebooks
            linked = ROOT / "notebooks" / f"{linked.stem}.ipynb"
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"
