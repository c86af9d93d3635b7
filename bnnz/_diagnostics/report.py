"""The checks of a run, and the report that collects them."""

import dataclasses
import textwrap
from typing import Any

import pandas as pd

from bnnz._core.records import stored_as

PREDICTIONS = "predictions"  # the name of the check on the predictions
# Checks that more effort cannot fix, and checks that only relay the warning of a failed fit.
_CAUSES = ("depth", "precision", "nan", "censoring", "tempered_hierarchy", "finished", "runs")
_ONLY_PREDICTIONS = (
    "The predictions have settled and can be used, but do not treat the draws as samples from "
    "the exact posterior."
)
_APPROXIMATE = (
    " The checks cover only the predictions: this backend does not give the exact posterior."
)


@stored_as("Check")
@dataclasses.dataclass(frozen=True)
class Check:
    """One check of a run: the measured value, what it means, and what to do if it failed.

    If `spares_predictions` is true, a failure makes only the draws unreliable, provided that the
    predictions pass their own check.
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
    """The diagnostic checks of a run, as returned by `diagnose()`.

    `ok` is true if the run passed every check, and `table` has one row for each check.
    """

    _checks: tuple[Check, ...]
    _subject: str = "run"
    _is_approximate: bool = False

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.ok for check in self._checks)

    @property
    def predictions_settled(self) -> bool:
        """Whether the predictions are reliable. They can be even if chains have not mixed."""
        if all(check.name != PREDICTIONS for check in self._checks):
            return self.ok
        return all(check.ok or check.spares_predictions for check in self._checks)

    @property
    def posterior_exact(self) -> bool:
        """Whether the draws can be treated as posterior samples. Never for `MCLMC` or `MAP`."""
        return self.ok and not self._is_approximate

    @property
    def table(self) -> pd.DataFrame:
        """A table with one row for each check.

        The columns are `check`, `ok`, `value`, `finding` and `remedy`. The remedy is empty for a
        check that passed.
        """
        rows = [
            (c.name, bool(c.ok), float(c.value), c.finding, "" if c.ok else c.remedy)
            for c in self._checks
        ]
        return pd.DataFrame(rows, columns=["check", "ok", "value", "finding", "remedy"])

    @property
    def failures(self) -> str:
        """The text of the run's warning, which lists the failed checks. It is empty if `ok`.

        Only one remedy is given. A fault of the model or of a member fit has priority, because it
        can cause the other failures. Next comes any failure that makes the predictions unreliable.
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
    """Combine the reports of an ensemble. A check of its `predictions` replaces the members'."""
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
