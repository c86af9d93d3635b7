import contextlib

import jax.monitoring
import pytest
from hypothesis import settings

from bnnz._running import scheduler, worker
from bnnz._running.pools import Here

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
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
