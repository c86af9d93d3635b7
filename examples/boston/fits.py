"""The study's fits: every network on every split, then more effort where it counts, then Adam."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import bnnz
from boston.networks import NETWORKS, PRIORS, SPLITS

DATA = {split: bnnz.datasets.boston(split=split) for split in SPLITS}
QUICK = bnnz.SMC(num_particles=96, num_replicates=3, target_ess=0.98)
CAREFUL = bnnz.SMC(num_particles=512, target_ess=0.98)  # for an easy network's heaviest splits
HARD = {  # by prior. The layer prior's networks lead the table
    prior: bnnz.SMC(num_particles=96, num_replicates=count, target_ess=0.985)
    for prior, count in {"single": 4, "layer": 6, "input": 4}.items()
}
# 1,000 epochs. The paper gives no batch size or learning rate, so these are Keras's defaults.
ADAM = bnnz.MAP(use_prior=False, learning_rate=1e-3, batch_size=32, num_steps=8000)


class Fits(NamedTuple):
    """Results by (stage, network's name, split)."""

    survey: Any
    refit: Any
    adam: Any

    @property
    def names(self) -> list[str]:
        """Those of the networks that were fitted."""
        return list(dict.fromkeys(name for _, name, _ in self.survey))

    def best(self, name: str, split: int) -> bnnz.Result:
        return self.refit.get(("refit", name, split)) or self.survey["survey", name, split]


def run_fits(priors: Collection[str] = PRIORS, **where: Any) -> Fits:
    """Run or resume the fits of the networks with these priors. `where` goes to `fit_many`."""

    def run(stage: str, cases: Mapping[tuple[str, int], Any], seed: int) -> Any:
        jobs = {
            (stage, *case): job(*case, backend, seed + case[1]) for case, backend in cases.items()
        }
        results = bnnz.fit_many(jobs, **where)
        if results.failures:
            raise SystemExit(f"Run again, to retry the fits that failed: {results.failures}")
        return results

    chosen = {name: network for name, network in NETWORKS.items() if network.prior in priors}
    everything = {
        (name, split): QUICK if network.is_easy else HARD[network.prior]
        for name, network in chosen.items()
        for split in SPLITS
    }
    survey = run("survey", everything, 0)
    heavy = {
        (name, split): CAREFUL
        for name, network in chosen.items()
        if network.is_easy
        for split in heaviest(survey, name)
    }
    # A refit has a new seed and replaces the survey's run, which may have been chosen for its luck.
    refit = run("refit", heavy, 100)
    plain = [case for case in everything if NETWORKS[case[0]].has_baseline]
    return Fits(survey, refit, run("adam", dict.fromkeys(plain, ADAM), 0))


def job(name: str, split: int, backend: Any, seed: int) -> dict[str, Any]:
    """The keywords of one fit."""
    (x, y), _ = DATA[split]
    return {"model": NETWORKS[name].model, "x": x, "y": y, "backend": backend, "seed": seed}


def heaviest(survey: Any, name: str) -> list[int]:
    """The splits that carry nearly all of a network's mean Z: those within 3 nats of the best."""
    values = {split: survey["survey", name, split].log_evidence for split in SPLITS}
    return [split for split, value in values.items() if value > max(values.values()) - 3]
