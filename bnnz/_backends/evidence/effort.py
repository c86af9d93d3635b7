"""Run an evidence backend's replicates, and spend more effort until a precision is reached."""

import abc
import math
from typing import Any, NamedTuple

from bnnz._backends.base import Answer, Outcome, Round, Rounds, Sampler
from bnnz._core.errors import require_positive
from bnnz._diagnostics.mixing import has_failed
from bnnz._diagnostics.report import Check

_MOST_GROWTH = 16  # in one round
# The largest total factor on the moves. A check that still fails then is taken to be one that more
# effort cannot fix.
_MOST_MIXING = 64
_MOST_REPLICATES = 100  # times the first number, since all their points are kept
_FEWEST = 4  # the fewest replicates that can replace an earlier answer


class Aim(NamedTuple):
    """The error that a run aims for, and its largest effort as a multiple of the first round's."""

    error: float
    most_effort: float


# A run whose effort was left to bnnz aims for an error at which models can still be ranked.
_DEFAULT_AIM, _FIXED_EFFORT = Aim(0.5, 3), Aim(math.inf, 1)


def aim_of(settings: Any) -> Aim:
    """Return the aim of a backend's settings, as the user gave them."""
    if settings.target_error is not None:
        return Aim(settings.target_error, math.inf)
    return _DEFAULT_AIM if settings == type(settings)() else _FIXED_EFFORT


def require_precision(target_error: float | None, time_limit: float | None) -> None:
    """Raise unless these make a precision target, or are both None."""
    require_positive("target_error", target_error, optional=True)
    require_positive("time_limit", time_limit, optional=True)
    if time_limit is not None and target_error is None:
        raise ValueError(
            "time_limit only limits the time spent on reaching target_error. Give target_error "
            "too, or leave out time_limit."
        )


class Replicated(Sampler):
    """A sampler whose answer pools any number of independent replicates.

    While the answer falls short of the `aim`, the run either adds replicates, which lowers their
    scatter, or replaces them with ones that make more moves, which lowers their bias. Its settings
    have `num_replicates`, `target_error` and `time_limit`.

    Attributes:
        mixing_checks: The checks that replicates with more moves can pass.
    """

    settings: Any
    aim: Aim
    mixing_checks: tuple[str, ...]

    def rounds(self) -> Rounds[Outcome]:
        goal, limit = self.settings.target_error, self.settings.time_limit
        deadline, count = self.clock() + (limit or math.inf), self.settings.num_replicates
        plan = yield from self.plan()
        current = self.replicates(plan, 0, count, 1.0)
        current.span = current.span if goal is None else 0.3
        states, spent = yield from self._timed(_run(current))
        outcome, judging = yield from self._timed(self.judge(plan, states, 1.0))
        if self.aim.most_effort == 1:
            return outcome

        # Effort counts replicates at the settings' mixing, and `each` is the seconds of one.
        mixing, each, effort = 1.0, spent / count, float(count)
        most = self.aim.most_effort * count
        while growth := self._growth(outcome, mixing):
            spare = (deadline - self.clock()) / (1 + judging / (effort * each)) - judging
            affordable = min(spare / (count * each * mixing), most / effort)
            slower = min(max(growth, 4.0), _MOST_MIXING / mixing, affordable)
            if self.needs_mixing(outcome) and slower >= 2:
                mixing, states, more = mixing * slower, [], max(count, len(states))
            else:
                wanted = 2 * math.ceil(len(states) * (growth - 1) / 2)
                allowed = int(min(_MOST_REPLICATES * count, most / mixing))
                more = min(wanted, allowed - len(states))
            if more <= 0 or spare < each * mixing:
                break
            current = self.replicates(plan, len(states), more, mixing)
            current.span, current.deadline = 0.7, self.clock() + spare
            fresh, spent = yield from self._timed(_run(current))
            if len(fresh) < more and not self.is_fair_part(fresh):
                break
            states = states + fresh
            if len(states) * mixing <= effort or len(states) < min(count, _FEWEST):
                break
            effort, each = len(states) * mixing, spent / (len(fresh) * mixing)
            outcome, judging = yield from self._timed(self.judge(plan, states, mixing))
        return outcome if goal is None else outcome.adding([_check_target(outcome, goal)])

    def plan(self) -> Rounds[Any]:
        """Whatever all the replicates share."""
        yield from ()

    def needs_mixing(self, outcome: Outcome) -> bool:
        """Whether replicates with more moves would help more than additional replicates."""
        return has_failed(outcome.checks, self.mixing_checks)

    def is_fair_part(self, states: list[Any]) -> bool:
        """Whether the replicates that finished before a deadline represent those that did not."""
        return True

    @abc.abstractmethod
    def replicates(self, plan: Any, first: int, count: int, mixing: float) -> Round[Any]:
        """`count` replicates from number `first` on, with `mixing` times the settings' moves."""

    @abc.abstractmethod
    def judge(self, plan: Any, states: list[Any], mixing: float) -> Rounds[Outcome]:
        """Pool and check the replicates."""

    def _timed(self, rounds: Rounds[Answer]) -> Rounds[tuple[Answer, float]]:
        start = self.clock()
        return (yield from rounds), self.clock() - start

    def _growth(self, outcome: Outcome, mixing: float) -> float:
        """The factor by which to raise the effort, or 0 if the run is over."""
        shortfall = ((outcome.log_evidence_error or 0.0) / self.aim.error) ** 2
        may_mix = has_failed(outcome.checks, self.mixing_checks) and 2 * mixing <= _MOST_MIXING
        if shortfall <= 1 and not may_mix:
            return 0.0
        return min(max(1.2 * shortfall, 1.5), _MOST_GROWTH)


def _run(current: Round[Any]) -> Rounds[list[Any]]:
    return (yield current)


def _check_target(outcome: Outcome, goal: float) -> Check:
    error = outcome.log_evidence_error or 0.0
    return Check(
        "target_error",
        error <= goal,
        error,
        f"The standard error of log Z is {error:.2g}, and the target is {goal:g}.",
        f"Reaching the target needs about {(error / goal) ** 2:.2g} times the effort. Raise "
        "time_limit or, if you set none, raise the number of live points or particles.",
    )
