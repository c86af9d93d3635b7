"""Run the manual's and the notebooks' code as it stands, but with short runs in one process."""

import dataclasses

import bnnz
from bnnz._backends.evidence import widths
from bnnz._running import job
from bnnz._running.pool import scheduler
from bnnz._running.pool.pools import Here
from bnnz._studies import sweep
from bnnz._studies.automatic import settings

QUICK = {
    "nested": bnnz.Nested(num_live=50, num_moves=2),
    "smc": bnnz.SMC(num_particles=32, target_ess=0.7, num_leapfrog=5),
    "hmc": bnnz.HMC(num_chains=2, num_draws=20, num_warmup=30, num_leapfrog=4),
    "sghmc": bnnz.SGHMC(num_chains=1, num_cycles=4, cycle_length=10, num_burn_in=1),
    "mclmc": bnnz.MCLMC(num_chains=2, num_draws=10, thinning=20, num_optimizer_steps=100),
    "map": bnnz.MAP(num_steps=100),
}


def shrink(patch=setattr):
    """Check each job's backend as ever, and then run the quick one of its kind."""
    as_backend, make_pool = job.as_backend, scheduler.make_pool

    def quick(backend):
        given = as_backend(backend)
        kept = {"batch_size": given.batch_size} if hasattr(given, "batch_size") else {}
        return dataclasses.replace(QUICK[type(given).__name__.lower()], **kept)

    for module in (job, sweep):
        patch(module, "as_backend", quick)
    for name in ("_PILOT_STEPS", "_FINAL_STEPS"):
        patch(settings, name, (100, 50, 100))
    patch(widths, "_STAGES", 2)
    patch(widths, "_SEARCHED_WIDTH", 0)
    patch(scheduler, "make_pool", lambda given, size: make_pool(given, size) if given else Here())
