import contextlib
import gc
import os
from pathlib import Path

import jax.monitoring
import pytest
from hypothesis import settings

from bnnz._running.pool import scheduler, worker
from bnnz._running.pool.pools import Here

# JAX's persistent cache, for this process and for those that the tests start.
for name, value in {
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

# Tracing makes millions of objects, and at the usual pace the collector walks them again and again.
gc.set_threshold(100_000, 20, 20)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something, or reads it from the disk."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    with contextlib.suppress(AttributeError):
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def runs(monkeypatch):
    """Keep jobs without an executor in this process, and list those that are run in it."""
    seen, run, make_pool = [], worker.run, scheduler.make_pool

    def record(job, **options):
        seen.append(job)
        return run(job, **options)

    def stay_here(executor, num_jobs):
        return make_pool(executor, num_jobs) if executor else Here()

    monkeypatch.setattr(worker, "run", record)
    monkeypatch.setattr(scheduler, "make_pool", stay_here)
    return seen
