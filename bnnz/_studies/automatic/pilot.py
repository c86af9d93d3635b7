"""Chains that each leave out a fold of the rows, and so show how a model predicts new ones.

A fold is left out by giving its rows no weight, so the pilot and the final run share their
compiled code. The final run starts where the pilot ends, which makes the pilot its warm-up.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Round, Rounds, make_sampler
from bnnz._backends.chains.groups import Group
from bnnz._compile.blocks import join, take
from bnnz._model.inspection import inspect_model
from bnnz._results.blockwise import make_mixture
from bnnz._results.mixture import Summary
from bnnz._running.driver import drive
from bnnz._running.job import Job, stream_of
from bnnz._target.padding import padded
from bnnz._target.target import Target, map_points

Points = dict[str, Any]


class Pilot(NamedTuple):
    """A member's predictions for the held-out rows, and the last draw of each fold."""

    held_out: Summary
    ends: Points


def run_pilots(
    job: Job, starts: Sequence[Points], rows: np.ndarray, folds: np.ndarray, progress: bool
) -> list[Pilot]:
    """Run a group of the job's chains for each member and fold, on these rows.

    A member's start has a leading axis, along which the folds take turns.
    """
    whole, is_held = _on_rows(job.target, rows), folds == np.unique(folds)[:, None]
    targets = [
        padded(_without(dataclasses.replace(whole, start=start).for_chain(number), held))
        for start in starts
        for number, held in enumerate(is_held)
    ]
    samplers: list[Any] = [make_sampler(job.backend, target) for target in targets]

    def rounds() -> Rounds[list[Any]]:
        return (yield _SideBySide(samplers))

    seed = stream_of(job._replace(target=targets[0]))
    states = iter(drive(rounds(), whole, seed, "Held-out folds", progress))
    size = is_held.sum(axis=1).max()  # folds of one size share compiled code

    def of_fold(held: np.ndarray) -> Pilot:
        (_, group), target = next(states), samplers[0].target
        positions = np.concatenate([position for position, _ in group.draws])
        points, weights = map_points(Target.values, target, positions), np.ones(len(positions))
        x, y = take(jax.device_get((whole.x, whole.y)), np.resize(np.flatnonzero(held), size))
        summary = make_mixture(target, points, weights / weights.sum(), x).summary(y)
        return Pilot(take(summary, slice(held.sum())), take(points, [-1]))

    order = np.argsort(np.argsort(folds, kind="stable"))
    pilots = [join([of_fold(held) for held in is_held]) for _ in starts]
    return [pilot._replace(held_out=take(pilot.held_out, order)) for pilot in pilots]


def _on_rows(target: Target, rows: np.ndarray) -> Target:
    x, y, weights = take(jax.device_get((target.x, target.y, target.row_weights)), rows)
    program = inspect_model(target.program.model, x, y)
    x, y = jax.device_put((x, y))
    return dataclasses.replace(target, program=program, x=x, y=y, row_weights=weights)


def _without(target: Target, is_held: np.ndarray) -> Target:
    return dataclasses.replace(target, row_weights=jax.device_put(target.row_weights * ~is_held))


class _SideBySide(Round[tuple[int, Group]]):
    """One group of chains from each sampler. A state holds the sampler's number too."""

    def __init__(self, samplers: Sequence[Round[Group]]) -> None:
        self.samplers, self.num_replicates = samplers, len(samplers)

    def start(self, replicate: int, key: jax.Array) -> tuple[int, Group]:
        return replicate, self.samplers[replicate].start(0, key)

    def advance(self, state: tuple[int, Group]) -> tuple[int, Group]:
        return state[0], self.samplers[state[0]].advance(state[1])

    def progress(self, state: tuple[int, Group]) -> float:
        return self.samplers[state[0]].progress(state[1])
