"""The core runs without any optional package, and a missing one is named by its extra."""

import subprocess
import sys

WITHOUT_EXTRAS = """
import sys
for name in ("anesthetic", "arviz", "distributed", "flatbuffers", "flax", "pooch", "sklearn"):
    sys.modules[name] = None
import numpy as np, bnnz
x = np.arange(20.0)
result = bnnz.fit(bnnz.MLP(()), x, x % 3, backend=bnnz.Nested(num_live=40), progress=False)
for call in (
    result.to_anesthetic,
    result.to_arviz,
    lambda: bnnz.sklearn,
    lambda: bnnz.fit(bnnz.MLP(()), x, x % 3, backend="polychord"),
    lambda: bnnz.fit(bnnz.ResNet(), np.ones((4, 8, 8)), [0, 1, 0, 1], backend="map"),
    bnnz.datasets.cifar10,
):
    try:
        call()
    except ImportError as error:
        print(str(error).rpartition("pip install ")[2])
"""


def test_each_missing_extra_is_named():
    lines = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True).splitlines()
    extras = "anesthetic", "arviz", "sklearn", "polychord", "deep", "deep"
    assert lines == [f'".[{extra}]"' for extra in extras]
