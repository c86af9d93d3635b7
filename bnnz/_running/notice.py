"""Say early that a run will be long."""

import time
from collections.abc import Callable

from bnnz._backends.base import Backend, traits_of
from bnnz._core.errors import warn
from bnnz._target.target import Target

# In seconds: the earliest time for a warning, and the shortest interval over which to measure
# speed.
_FIRST_LOOK, _LEAST_WATCH = 10.0, 3.0
_LONG = 600.0
_MANY_ROWS = 20_000  # from here on, minibatches are quicker than any backend that takes every row


class Notice:
    """Warns once if a run's speed suggests that it will take many more minutes."""

    def __init__(self, name: str, advice: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._name, self._advice, self._clock, self._start = name, advice, clock, clock()
        self._first: tuple[float, float] | None = None
        self._left, self._has_warned = 0.0, False

    def __call__(self, share: float) -> None:
        """Take note of the share of the run that is done."""
        if share <= 0 or self._has_warned:
            return
        now = self._clock()
        # The first progress comes after compilation, or is that of a checkpoint.
        since, before = self._first = self._first or (now, share)
        if now - since < _LEAST_WATCH or share <= before:
            return
        # Rounds differ in speed, so only the latest intervals are used. There are two, since one
        # may have been spent compiling.
        self._first, latest = (now, share), (now - since) * (1 - share) / (share - before)
        left, self._left = min(latest, self._left), latest
        if left > _LONG and now - self._start >= _FIRST_LOOK:
            self._has_warned = True
            span = f"{left / 60:.0f} minutes" if left < 7200 else f"{left / 3600:.0f} hours"
            warn(f"At this pace, {self._name} will take about {span} more. {self._advice}")


def quicker_than(backend: Backend, target: Target, is_checkpointed: bool) -> str:
    """What to do about a long run."""
    traits, program, advice = traits_of(backend), target.program, []
    if traits.retempers:
        advice.append("For the evidence, backend='smc' is usually quicker.")
    if not traits.needs_purity:
        advice.append(f"Lower {traits.length or 'num_steps'} for a shorter run.")
    elif len(target.x) >= _MANY_ROWS or program.is_heavy(len(target.x)):
        advice.append("For predictions, backend='sghmc' uses minibatches.")
    elif traits.is_biased:
        advice.append(
            f"Lower {traits.length} for now. You can lengthen the run later with bnnz.extend."
        )
    else:
        advice.append("For predictions, backend='mclmc' is far quicker.")
    if not is_checkpointed:
        advice.append("With checkpoint=path, a run can be stopped and resumed.")
    return " ".join(advice)
