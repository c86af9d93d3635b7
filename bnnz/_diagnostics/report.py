"""The verdict on a run."""

import dataclasses
import textwrap

import pandas as pd

from bnnz._core.records import stored_as


@stored_as("Check")
@dataclasses.dataclass(frozen=True)
class Check:
    """One test of a run: the figure measured, what it means, and what to do if it failed."""

    name: str
    ok: bool
    value: float
    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.name}: {self.finding}" + ("" if self.ok else f" {self.remedy}")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A run's checks. `ok` is true if it passed them all, and `table` has one row for each."""

    _checks: tuple[Check, ...]
    _subject: str = "run"

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.ok for check in self._checks)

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
        """The text of the run's warning: each failed check, with its remedy. Empty if `ok`."""
        return "\n".join(f"Failed check {check}" for check in self._checks if not check.ok)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [
            f"The {self._subject} passed every check."
            if self.ok
            else f"Do not trust this {self._subject}."
        ]
        for check in self._checks:
            mark = "  ok    " if check.ok else "  FAIL  "
            lines.append(
                textwrap.fill(str(check), 100, initial_indent=mark, subsequent_indent=" " * 8)
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return without_math(self.table.to_html(index=False))


def without_math(markup: str) -> str:
    """HTML in which a notebook leaves dollar signs alone."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
