"""The verdict on a run."""

import dataclasses
import textwrap
from typing import Any

import pandas as pd

from bnnz._core.records import stored_as

PREDICTIONS = "predictions"  # the name of the check on them
# Checks that no effort passes, and those that only pass on the warning of a failed fit.
_CAUSES = ("depth", "precision", "nan", "censoring", "tempered_hierarchy", "finished", "runs")
_ONLY_PREDICTIONS = (
    "The predictions have settled, but do not take the draws for the exact posterior."
)
_APPROXIMATE = " That covers its predictions: this backend does not give the exact posterior."


@stored_as("Check")
@dataclasses.dataclass(frozen=True)
class Check:
    """One test of a run: the figure measured, what it means, and what to do if it failed.

    If it `spares_predictions`, a failure puts only the draws in doubt, so long as the predictions
    pass their own check.
    """

    name: str
    ok: bool
    value: float
    finding: str
    remedy: str
    spares_predictions: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.finding}" + ("" if self.ok else f" {self.remedy}")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A run's checks. `ok` is true if it passed them all, and `table` has one row for each."""

    _checks: tuple[Check, ...]
    _subject: str = "run"
    _is_approximate: bool = False

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.ok for check in self._checks)

    @property
    def predictions_settled(self) -> bool:
        """Whether the predictions can be used. They can even if chains sit in different modes."""
        if all(check.name != PREDICTIONS for check in self._checks):
            return self.ok
        return all(check.ok or check.spares_predictions for check in self._checks)

    @property
    def posterior_exact(self) -> bool:
        """Whether the draws pass for the posterior's. Those of `MCLMC` and `MAP` never do."""
        return self.ok and not self._is_approximate

    @property
    def table(self) -> pd.DataFrame:
        """The columns are `check`, `ok`, `value`, `finding` and, for failed checks, `remedy`."""
        rows = [
            (c.name, bool(c.ok), float(c.value), c.finding, "" if c.ok else c.remedy)
            for c in self._checks
        ]
        return pd.DataFrame(rows, columns=["check", "ok", "value", "finding", "remedy"])

    @property
    def failures(self) -> str:
        """The text of the run's warning: each failed check, and one remedy. Empty if `ok`.

        A fault of the model or of a member comes first, since it can cause the others. Next is any
        failure that puts the predictions in doubt.
        """
        if not (failed := [check for check in self._checks if not check.ok]):
            return ""
        first = min(failed, key=lambda c: (c.name not in _CAUSES, c.spares_predictions))
        lines = [f"Failed check {c if c is first else f'{c.name}: {c.finding}'}" for c in failed]
        return "\n".join([*lines, *[_ONLY_PREDICTIONS] * self.predictions_settled])

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [self._headline]
        for check in self._checks:
            mark = "  ok    " if check.ok else "  FAIL  "
            lines.append(
                textwrap.fill(str(check), 100, initial_indent=mark, subsequent_indent=" " * 8)
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return without_math(f"<p>{self._headline}</p>{self.table.to_html(index=False)}")

    @property
    def _headline(self) -> str:
        if self.ok:
            return f"The {self._subject} passed every check.{_APPROXIMATE * self._is_approximate}"
        return (
            _ONLY_PREDICTIONS if self.predictions_settled else f"Do not trust this {self._subject}."
        )


def combined(reports: dict[Any, Report], predictions: Check | None) -> Report:
    """The verdict on an ensemble. A check of its `predictions` replaces those of its members."""
    checks = [
        dataclasses.replace(
            check,
            finding=f"{name}: {check.finding}",
            spares_predictions=check.spares_predictions
            and bool(predictions or report.predictions_settled),
        )
        for name, report in reports.items()
        for check in report._checks
        if not (predictions and check.name == PREDICTIONS)
    ]
    checks += [predictions] if predictions else []
    return Report(tuple(checks), "ensemble", any(r._is_approximate for r in reports.values()))


def without_math(markup: str) -> str:
    """HTML in which a notebook leaves dollar signs alone."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
