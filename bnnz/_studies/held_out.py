"""The check of test data, which must come before the fits that they will score."""

from typing import Any

from bnnz._results.new_rows import require_scores
from bnnz._results.sites import find_site
from bnnz._running.job import Job
from bnnz._tables import frames, pairing


def require_test(test: Any, job: Job) -> None:
    """Raise unless the job's result could be scored on `test`."""
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise TypeError("test must be the pair (x, y) of held-out data.")
    pairing.require_same_order(*test)
    site = find_site(job.target, job.encoding, None)
    x = site.encoding.x.encode(frames.inputs_for(*test))
    y = site.encoding.y.encode(site.own_targets(test[1]))
    pairing.require_equal_rows(len(x), len(y))
    require_scores(site.target, x, y)
