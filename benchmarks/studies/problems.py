"""The problems with a known evidence, which are those of the tests."""

import time
import warnings
from typing import Any, NamedTuple
from unittest import mock

import bnnz
from bnnz._backends.evidence.modes.estimation import ModeStage
from studies.records import Row, timed
from tests.problems import paper_network, reference


class Problem(NamedTuple):
    model: Any
    data: tuple[Any, Any]
    log_evidence: float
    error: float


def network(hidden: str, activation: str, prior: str) -> Problem:
    """A row of the reference networks, whose evidence is from annealing."""
    table = reference("network_evidence").set_index(["hidden", "activation", "prior"])
    row = table.loc[(hidden, activation, prior)]
    train, _ = bnnz.datasets.boston(split=int(row.split))
    return Problem(paper_network(hidden, prior, activation), train, row.log_evidence, row.error)


def linear(prior: str, split: int) -> Problem:
    """A network with no hidden layer, whose evidence is exact."""
    exact = reference("linear_exact").set_index("split").loc[split, f"log_evidence_{prior}"]
    return Problem(paper_network("", prior), bnnz.datasets.boston(split=split)[0], exact, 0.0)


def named(name: str, seed: int) -> Problem:
    """Such as "2/tanh/layer", or "linear/layer", which takes another split for each seed."""
    parts = name.split("/")
    return linear(parts[1], seed % 10 + 1) if parts[0] == "linear" else network(*parts)


def solve(problem: Problem, backend: str, settings: Row, seed: int) -> Row:
    """One timed fit: how far it is from the reference, its quoted error and its failed checks."""

    searching, completed = [], ModeStage.completed

    def timed_search(*arguments: Any, **options: Any) -> Any:
        start = time.process_time()
        outcome = yield from completed(*arguments, **options)
        searching.append(time.process_time() - start)
        return outcome

    def work() -> Row:
        chosen = getattr(bnnz, backend)(**settings)
        with (
            warnings.catch_warnings(action="ignore", category=bnnz.SamplingWarning),
            mock.patch.object(ModeStage, "completed", timed_search),
        ):
            result = bnnz.fit(
                problem.model, *problem.data, backend=chosen, seed=seed, progress=False
            )
        checks = result.diagnose().table
        lower, upper = result.log_evidence_bounds or (None, None)
        return {
            "seed": seed,
            "dimension": result.dimension,
            "lower": lower,
            "upper": upper,
            "log_evidence": result.log_evidence,
            "error": result.log_evidence_error,
            "reference": problem.log_evidence,
            "reference_error": problem.error,
            "search_seconds": sum(searching),
            "failed": checks.check[~checks.ok].tolist(),
        }

    return timed(work)
