"""Several models of the same data, weighted into one."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from bnnz._core import archive
from bnnz._core.errors import SamplingWarning, each_warning_once, require_choice, warn
from bnnz._diagnostics import settling
from bnnz._diagnostics.report import Report, combined
from bnnz._results import importance, scores, storage
from bnnz._results.blend import Blend
from bnnz._results.calibrated import Calibration
from bnnz._results.comparable import require_comparable
from bnnz._results.prediction import Prediction
from bnnz._results.result import Result
from bnnz._tables import arrays, frames, pairing
from bnnz._tables.reading import Table

_NEGLIGIBLE = 1e-9  # a member with less weight is left out of predictions


class Ensemble:
    """A mixture of fits to the same data at the same temperature.

    Args:
        results: Results by name, or a list of them.
        weights: "evidence" for each model's posterior probability, "equal", or your own numbers,
            by name or in order. They are scaled to sum to 1.
        prior: The models' prior probabilities, likewise by name or in order. By default equal.

    Attributes:
        log_evidence: The log of the members' mean Z under `prior`, whatever the `weights`. None if
            a member has no evidence.
        log_evidence_error: Its standard error, if the members' are independent.

    Warns:
        SamplingWarning: If the weights rest on the evidence of a run that failed a check.
    """

    _calibration: Calibration | None = None  # only a file of format 2 has one

    def __init__(
        self,
        results: Mapping[Any, Result] | Iterable[Result],
        *,
        weights: Any = "evidence",
        prior: Any = None,
    ) -> None:
        self._results = members = _by_name(results)
        require_comparable("Results", {name: result._parts for name, result in members.items()})
        names, equal = list(members), np.full(len(members), 1 / len(members))
        prior = equal if prior is None else _shares("prior", prior, names)

        self.log_evidence: float | None = None
        self.log_evidence_error: float | None = None
        lacking = [name for name, result in members.items() if result.log_evidence is None]
        if not lacking:
            values, errors = np.array(
                [(result.log_evidence, result.log_evidence_error) for result in members.values()]
            ).T
            with np.errstate(divide="ignore"):
                log_terms = values + np.log(prior)
            self.log_evidence = float(logsumexp(log_terms))
            self.log_evidence_error = math.hypot(*softmax(log_terms) * errors)

        if not isinstance(weights, str):
            shares = _shares("weights", weights, names)
        else:
            require_choice("weights", weights, ("evidence", "equal"))
            if weights == "evidence" and lacking:
                raise ValueError(
                    f"Result {lacking[0]!r} has no evidence. Fit it with backend='smc' or "
                    "'nested', or use weights='equal'."
                )
            shares = equal if weights == "equal" else softmax(log_terms)
            flagged = {
                name: failed
                for name, result in members.items()
                if (failed := [check.name for check in result._outcome.checks if not check.ok])
            }
            if weights == "evidence" and flagged:
                message = f"The weights rest on runs that failed a check: {flagged}."
                warn(message, SamplingWarning)
        self._shares, self._prior = shares, prior

    @property
    def results(self) -> dict[Any, Result]:
        """The members, by name or position."""
        return dict(self._results)

    @property
    def weights(self) -> pd.Series:
        """The members' weights, indexed by name or position."""
        index = pd.Index(list(self._results), tupleize_cols=False)
        return pd.Series(self._shares, index, name="weight", copy=True)

    def predict(self, x: Any, *, site: str | None = None) -> Prediction:
        """The weighted mixture of the members' predictions at x, as from `Result.predict`."""
        return self._predict(x, site, self._calibration)

    def _predict(
        self,
        x: Any,
        site: str | None = None,
        calibration: Calibration | None = None,
        y: Any = None,
        fresh: Any = (),
    ) -> Prediction:
        kept = self._shares > _NEGLIGIBLE
        tables: dict[Any, Table] = {}  # members that read x alike share one reading
        parts = []
        with each_warning_once():
            for result in itertools.compress(self._results.values(), kept):
                encoding = result._encoding.x
                if (key := (encoding.reader, encoding.allow_nan)) not in tables:
                    tables[key] = encoding.read(x)
                parts.append(result._predict(tables[key], site=site, fresh=fresh, y=y))
        encodings = [part._encoding for part in parts]
        mixtures: list[Any] = [part._mixture for part in parts]
        blend = Blend(mixtures, encodings, self._shares[kept])
        masks = tuple(mask for part in parts for mask in part._rows.masks)
        mixture = calibration(blend) if calibration else blend
        needs_y = any(part._rows.given for part in parts)
        given = partial(self._predict, x, site, calibration) if needs_y else None
        return Prediction(mixture, encodings[0], parts[0]._rows._replace(masks=masks, given=given))

    def score(self, x: Any, y: Any, *, site: str | None = None) -> dict[str, float]:
        """The scores of `Result.score`, for the mixture."""
        pairing.require_same_order(x, y)
        return scores.score(self._predict(frames.inputs_for(x, y), site, self._calibration, y), y)

    def importance(self, x: Any = None) -> pd.DataFrame:
        """The table of `Result.importance`, for the mixture."""
        return importance.importance(
            partial(self._predict, fresh=None), next(iter(self._results.values()))._parts, x
        )

    def diagnose(self) -> Report:
        """The checks of the members that have any weight, and for chains, one of the mixture."""
        used = self._shares > _NEGLIGIBLE
        members = dict(itertools.compress(self._results.items(), used))
        gaps = [g for r in members.values() if (g := settling.Gaps.among(r.diagnostics))]
        whole = (
            settling.check_mixture(gaps, self._shares[used]) if len(gaps) == used.sum() else None
        )
        return combined({name: result.diagnose() for name, result in members.items()}, whole)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the members and their weights to one file that `load` reads."""
        parts = {name: result._parts for name, result in self._results.items()}
        members = storage.Members(parts, self._shares, self._prior, self._calibration)
        storage.write_members(archive.as_path(path), members)

    def __repr__(self) -> str:
        head = f"Ensemble of {len(self._results)} results"
        if self.log_evidence is not None:
            head += f", log evidence {self.log_evidence:.2f} ± {self.log_evidence_error:.2f}"
        head += f", {self._calibration}" if self._calibration else ""
        rows = [f"  {weight:.3f}  {name}" for name, weight in self.weights.nlargest(10).items()]
        return "\n".join([head, *rows])


def calibrated(ensemble: Ensemble, calibration: Calibration | None) -> Ensemble:
    """The ensemble, which from now on corrects its predictions."""
    ensemble._calibration = calibration
    return ensemble


def _by_name(results: Any) -> dict[Any, Result]:
    if isinstance(results, str) or not isinstance(results, Iterable):
        raise TypeError(
            f"results must be a list or a dict of results, not {type(results).__name__}."
        )
    members = dict(results.items() if hasattr(results, "items") else enumerate(results))
    if not members:
        raise ValueError("An ensemble needs at least one result.")
    for name, result in members.items():
        if not isinstance(result, Result):
            raise TypeError(
                f"Member {name!r} must be what bnnz.fit returns, not {type(result).__name__}."
            )
    return members


def _shares(what: str, numbers: Any, names: list[Any]) -> np.ndarray:
    if isinstance(numbers, str) or not isinstance(numbers, Iterable):
        raise TypeError(f"{what} must be numbers, in a dict by name or a list, not {numbers!r}.")
    if hasattr(numbers, "keys"):
        numbers = dict(numbers)
        if numbers.keys() != set(names):
            raise ValueError(f"{what} must have the names {names}, not {list(numbers)}.")
        numbers = [numbers[name] for name in names]
    values = arrays.as_numbers(what, numbers).astype(float)
    if values.shape != (len(names),) or values.min() < 0 or not values.any():
        raise ValueError(
            f"{what} must be {len(names)} numbers, none negative and not all zero, not {numbers}."
        )
    return values / values.sum()
