"""The script of PolyChord's process. It imports nothing from bnnz.

In its working directory it reads the exported function `likelihood`. It writes `status` as it
goes, PolyChord's own `run_dead-birth.txt`, and last `summary`.
"""

import json
import math
import os
import sys
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

IMPORT_FAILED = 3
# PolyChord takes a point at LOGZERO to be outside the prior, and renormalises without it.
# A point with zero likelihood must count, so it is given the higher value EXCLUDED.
LOGZERO = -1e30
EXCLUDED = -1e29


def _write(name: str, content: dict[str, Any]) -> None:
    Path("partial").write_text(json.dumps(content))
    os.replace("partial", name)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def _compiled(exported: Any, xla_options: dict[str, Any]) -> Any:
    """This process runs on the CPU whatever its parent does, so it tries the options itself."""
    lowered = jax.jit(exported.call).lower(*exported.in_avals)
    try:
        return lowered.compile(xla_options)
    except jax.errors.JaxRuntimeError:  # XLA's options come and go, and an unknown one raises
        return lowered.compile()


def _main(options: dict[str, Any], counts: dict[str, int], xla_options: dict[str, Any]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        import pypolychord
    except Exception as error:
        print(" ".join(f"{type(error).__name__}: {error}".split()))
        sys.exit(IMPORT_FAILED)

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    exported = jax.export.deserialize(bytearray(Path("likelihood").read_bytes()))
    (dimension,), dtype = exported.in_avals[0].shape, exported.in_avals[0].dtype
    function = _compiled(exported, xla_options)

    def log_likelihood(scores: np.ndarray) -> tuple[float, list[float]]:
        value = float(np.asarray(function(scores.astype(dtype))))
        counts["num_evaluations"] += 1
        if math.isnan(value):
            counts["num_nans"] += 1
        return (value if value > EXCLUDED else EXCLUDED), []

    def report(live: np.ndarray, dead: np.ndarray, _: Any, log_evidence: float, __: float) -> None:
        if len(live):
            status = {"live": live[:, -1].tolist(), "depth": len(dead) / options["nlive"]}
            _write("status", {**status, "log_evidence": log_evidence, "counts": counts})

    unwanted = ("posteriors", "equals", "cluster_posteriors", "write_live", "write_prior")
    settings = pypolychord.settings.PolyChordSettings(
        dimension,
        0,
        base_dir=".",
        file_root="run",
        logzero=LOGZERO,
        feedback=0,
        **dict.fromkeys(unwanted, False),
        **options,
    )
    output = pypolychord.run_polychord(log_likelihood, dimension, 0, settings, ndtri, report)
    _write("summary", {**counts, "polychord_log_evidence": output.logZ})


if __name__ == "__main__":
    _main(*map(json.loads, sys.argv[1:]))
