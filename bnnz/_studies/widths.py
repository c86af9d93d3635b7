"""The evidence of every width of a network, from one run."""

import dataclasses
import os
from typing import Any

import numpy as np

from bnnz._backends.base import Outcome, Rounds, make_sampler
from bnnz._backends.evidence import widths
from bnnz._backends.evidence.smc.settings import SMC
from bnnz._core.errors import SamplingWarning, require_flag, require_positive, warn
from bnnz._diagnostics import ranking
from bnnz._diagnostics.report import Check
from bnnz._model.coordinates import CENTRED
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import HierarchicalPrior
from bnnz._results.result import Result
from bnnz._running.checkpoint import Checkpoint, Record
from bnnz._running.driver import drive
from bnnz._running.fit import audit
from bnnz._running.job import Job, make_job, sharing_inputs
from bnnz._running.many import checks_of, results_of
from bnnz._studies.compare import BOUNDS, Comparison, tabulate
from bnnz._studies.held_out import require_test
from bnnz._target.padding import padded

_FIRST_SHARE = 0.15
_MOST_UNITS = 256  # in all: each removal compiles a network of its own


def compare_widths(
    network: MLP,
    x: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    backend: SMC | str = "smc",
    effort: float = 1.0,
    seed: int = 0,
    standardize: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    sample_weight: Any = None,
) -> Comparison:
    """Rank every width of a network by evidence, by removing its hidden units one at a time.

    The widest network is fitted first. Each narrower one is reached from the previous one by
    annealing.

    Args:
        network: The widest `MLP`. With several hidden layers, a width is an upper limit on all of
            them: at width 6, `MLP((8, 4))` has become `MLP((6, 4))`.
        x, y, seed, standardize, checkpoint, progress, sample_weight: As for `fit`.
        test: Held-out data `(x, y)` on which to score each width. It does not affect the ranking.
        backend: The settings of `SMC` for the widest network.
        effort: A multiplier on the number of annealing stages that remove each unit.

    Returns:
        The same kind of object as `compare` returns, with the widths as names. Each evidence is
        estimated relative to that of the next wider network, so neighbouring widths share most of
        their error. The exception is a narrow network whose evidence the search for modes estimates
        afresh: its error does not include that of the wider networks.

    Warns:
        SamplingWarning: If any width fails a check.
    """
    _require_arguments(network, effort, progress)
    options: dict[str, Any] = {"seed": seed, "standardize": standardize, "backend": backend}
    options |= {"checkpoint": checkpoint, "sample_weight": sample_weight}
    widest = make_job(network, x, y, **options)
    if not isinstance(widest.backend, SMC):
        raise ValueError("compare_widths needs backend='smc', or settings such as SMC().")
    if test is not None:
        require_test(test, widest)
    sampler = make_sampler(widest.backend, padded(widest.target))
    record = Record() if checkpoint is None else Checkpoint(widest, effort=effort)
    sampler.clock, seen = record.read_clock, dict[Any, Any]()
    shapes = _shapes(tuple(network.hidden))
    jobs = [widest] + [
        sharing_inputs(make_job(dataclasses.replace(network, hidden=shape), x, y, **options), seen)
        for shape in shapes[1:]
    ]
    # A fixed scale may depend on the width, so only centred weights keep their values from one
    # network to the next.
    centring = sampler.target.centring if isinstance(network.prior, HierarchicalPrior) else CENTRED
    targets = [dataclasses.replace(padded(job.target), centring=centring) for job in jobs]
    readings: list[float] = [record.read_clock()]

    def rounds() -> Rounds[list[Outcome]]:
        first = yield from _first_part(sampler.rounds())
        readings.append(record.read_clock())
        outcomes = [audit(first, sampler.target, widest.backend, widest.seed)]
        steps = widths.Narrowing(outcomes[0], targets, effort)
        for _ in targets[1:]:
            outcomes.append((yield from steps.next_outcome()))
            readings.append(record.read_clock())
        return outcomes

    outcomes = drive(rounds(), widest.target, widest.seed, "Widths", progress, record)
    settings = dataclasses.replace(sampler.settings, **outcomes[0].tuned)
    # The first shape of each width is the one in which no layer has gone below it.
    places = {max(shape): n for n, shape in reversed(list(enumerate(shapes)))}
    chosen: dict[int, Job] = {width: jobs[places[width]] for width in sorted(places, reverse=True)}
    seconds = np.diff([readings[0], *(readings[places[width] + 1] for width in chosen)])
    fits = {
        width: Result(outcomes[places[width]], job.target, job.encoding, settings, job.seed)
        for width, job in chosen.items()
    }
    results = results_of(chosen, fits, seconds.tolist())
    table = tabulate(chosen, results, {}, test).drop(columns=BOUNDS).rename_axis("width")
    comparison = Comparison(table, results, (_summary(table), *checks_of(results)))
    if failures := comparison.diagnose().failures:
        warn(failures, SamplingWarning)
    return comparison


def _first_part(rounds: Rounds[Outcome]) -> Rounds[Outcome]:
    """The same rounds, which leave most of the progress bar to those that follow."""
    states: Any = None
    while True:
        try:
            current = rounds.send(states)
        except StopIteration as end:
            return end.value
        current.span *= _FIRST_SHARE
        states = yield current


def _require_arguments(network: Any, effort: float, progress: bool) -> None:
    if not isinstance(network, MLP):
        raise TypeError(f"network must be an MLP, not {network!r}. For other models, use compare.")
    if not network.hidden:
        raise ValueError(
            "network has no hidden layer. Give the widest network to consider, such as MLP((32,))."
        )
    if network.ordered_biases:
        raise ValueError(
            "compare_widths does not support ordered_biases. Leave it out: it does not change "
            "the evidence."
        )
    if sum(network.hidden) > _MOST_UNITS:
        raise ValueError(
            f"network has {sum(network.hidden)} hidden units, and the limit is {_MOST_UNITS}. Use "
            "compare with networks of a few chosen widths instead."
        )
    require_positive("effort", effort)
    require_flag("progress", progress)


def _shapes(hidden: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each has one unit fewer than the last, taken from the widest layer."""
    shapes = [hidden]
    while max(hidden) > 1:
        layer = max(range(len(hidden)), key=lambda number: (hidden[number], number))
        shapes.append(hidden := (*hidden[:layer], hidden[layer] - 1, *hidden[layer + 1 :]))
    return shapes


def _summary(table: Any) -> Check:
    """Summarise the ranking. It always passes, since neighbouring widths nearly always tie."""
    values, errors = table["log_evidence"], table["log_evidence_error"]
    is_close = values.iloc[0] - values <= ranking.NOISE * np.hypot(errors.iloc[0], errors)
    close = table.index[is_close]
    finding = f"The evidence is highest at width {table.index[0]}."
    if len(close) > 1:
        finding += (
            f" {len(close)} widths, from {close.min()} to {close.max()}, are within noise of the "
            "best."
        )
    return Check("ranking", True, len(close), finding, "")
