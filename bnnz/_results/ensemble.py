"""A weighted mixture of several models of the same data."""

import copy
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from bnnz._compile.blocks import take
from bnnz._core import archive
from bnnz._core.errors import SamplingWarning, each_warning_once, require_choice, warn
from bnnz._diagnostics import settling
from bnnz._diagnostics.report import Report, combined
from bnnz._results import dependence, importance, scores, sharing, stacking, storage
from bnnz._results.blend import Blend
from bnnz._results.calibrated import Calibration
from bnnz._results.comparable import require_comparable
from bnnz._results.function import MeanFunction, column_names
from bnnz._results.parts import Parts
from bnnz._results.prediction import Prediction
from bnnz._results.result import Result, picked
from bnnz._tables import arrays, frames, pairing
from bnnz._tables.reading import Table

_NEGLIGIBLE = 1e-9  # a member with less weight is left out of predictions


class Ensemble:
    """A weighted mixture of models that were fitted to the same data at the same temperature.

    Args:
        results: The members: a dict of results by name, or a list of results.
        weights: "evidence" weights each model by its posterior probability. "stacking" maximises
            the mixture's leave-one-out log predictive density (Yao et al. 2018). "equal" gives
            equal weights. You can also pass your own numbers, as a dict by name or as a list, and
            they are normalised to sum to 1.
        prior: The models' prior probabilities, as a dict by name or a list. By default they are
            equal.

    Attributes:
        log_evidence: The log of the members' evidences averaged under `prior`. It does not depend
            on `weights`. It is None if any member has no evidence.
        log_evidence_error: The standard error of `log_evidence`, assuming that the members' errors
            are independent.

    Warns:
        SamplingWarning: If the weights use the evidence of a run that failed a check, or
            leave-one-out importance weights whose Pareto k is too high.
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
        elif weights == "stacking":
            fits = {n: (r._parts, take(r._points, r._drawn)) for n, r in members.items()}
            shares = stacking.by_leave_one_out(fits)
        else:
            require_choice("weights", weights, ("evidence", "equal", "stacking"))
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
                message = f"The weights use the evidence of runs that failed a check: {flagged}."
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

    def predict(self, x: Any, *, draws: Any = None, site: str | None = None) -> Prediction:
        """Return the weighted mixture of the members' predictive distributions at x.

        The arguments are as for `Result.predict`, except that `draws` indexes the ensemble's own
        draws. These are taken from the members in proportion to their weights, and are shuffled if
        there are several members.
        """
        return self._predict(x, site, draws=draws)

    def _predict(
        self, x: Any, site: str | None = None, y: Any = None, fresh: Any = (), draws: Any = None
    ) -> Prediction:
        results, shares = list(self._results.values()), self._shares
        chosen: dict[int, Any] = dict.fromkeys(np.flatnonzero(shares > _NEGLIGIBLE).tolist())
        if draws is not None:
            chosen = self._by_member(draws)[0]
            shares = np.array([len(chosen.get(number, ())) for number in range(len(results))])
        tables: dict[Any, Table] = {}  # members that read x alike share one reading
        parts = []
        with each_warning_once():
            for number, own in chosen.items():
                encoding = results[number]._encoding.x
                if (key := (encoding.reader, encoding.allow_nan)) not in tables:
                    tables[key] = encoding.read(x)
                parts.append(results[number]._predict(tables[key], own, site, fresh, y))
        encodings = [part._encoding for part in parts]
        mixtures: list[Any] = [part._mixture for part in parts]
        blend = Blend(mixtures, encodings, shares[list(chosen)])
        masks = tuple(mask for part in parts for mask in part._rows.masks)
        mixture = self._calibration(blend) if self._calibration else blend
        needs_y = any(part._rows.given for part in parts)
        given = partial(self._predict, x, site, draws=draws) if needs_y else None
        return Prediction(mixture, encodings[0], parts[0]._rows._replace(masks=masks, given=given))

    def function(self, *, draws: Any = None, site: str | None = None) -> MeanFunction:
        """Return the mean of y under each of the ensemble's draws, as a pure JAX function of x.

        See `Result.function` for the function, and `predict` for the arguments.
        """
        if self._calibration:
            raise ValueError(
                "This ensemble is from an older release, which recalibrated its predictions. Fit "
                "it again to use function."
            )
        results, (chosen, order) = list(self._results.values()), self._by_member(draws)
        members = tuple(results[n]._member(own, site) for n, own in chosen.items())
        return MeanFunction(members, order, column_names(self._first_parts.encoding.x))

    def score(self, x: Any, y: Any, *, site: str | None = None) -> dict[str, float]:
        """Score the mixture's predictions at x against y. See `Result.score`."""
        pairing.require_same_order(x, y)
        return scores.score(self._predict(frames.inputs_for(x, y), site, y), y)

    def importance(self, x: Any = None) -> pd.DataFrame:
        """Return a table of each input's importance to the mixture. See `Result.importance`."""
        plain = calibrated(copy.copy(self), None)  # it measures the networks' own functions
        return importance.importance(partial(plain._predict, fresh=None), self._first_parts, x)

    def partial_dependence(
        self, column: Any, *, x: Any = None, grid: Any = None, prob: float = 0.9
    ) -> pd.DataFrame:
        """Return the mixture's partial dependence on an input. See `Result.partial_dependence`."""
        predict = partial(self._predict, fresh=None)
        return dependence.partial_dependence(predict, self._first_parts, column, x, grid, prob)

    def diagnose(self) -> Report:
        """Report the checks of every member whose weight is not negligible.

        For members that were sampled by Markov chains, the report also checks the whole mixture.
        """
        used = self._shares > _NEGLIGIBLE
        members = dict(itertools.compress(self._results.items(), used))
        differences = [
            g for r in members.values() if (g := settling.Differences.among(r.diagnostics))
        ]
        whole = (
            settling.check_mixture(differences, self._shares[used])
            if len(differences) == used.sum()
            else None
        )
        return combined({name: result.diagnose() for name, result in members.items()}, whole)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        num_draws: int | None = None,
        training_data: bool = True,
    ) -> None:
        """Write the members and their weights to one file that `load` reads.

        The options are as for `Result.save`, and apply to each member.
        """
        parts = {
            name: sharing.reduced(result._parts, result._drawn, num_draws, training_data)
            for name, result in self._results.items()
        }
        members = storage.Members(parts, self._shares, self._prior, self._calibration)
        storage.write_members(archive.as_path(path), members)

    def __repr__(self) -> str:
        head = f"Ensemble of {len(self._results)} result{'s' * (len(self._results) > 1)}"
        if self.log_evidence is not None:
            head += f", log evidence {self.log_evidence:.2f} ± {self.log_evidence_error:.2f}"
        head += f", {self._calibration}" if self._calibration else ""
        rows = [f"  {weight:.3f}  {name}" for name, weight in self.weights.nlargest(10).items()]
        return "\n".join([head, *rows])

    @property
    def _first_parts(self) -> Parts:
        return next(iter(self._results.values()))._parts

    def _by_member(self, draws: Any) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The selected draws' indices in each member, and the order that undoes this grouping."""
        sizes = np.array([len(result._drawn) for result in self._results.values()])
        total = min(sizes.sum(), *(sizes / np.maximum(self._shares, _NEGLIGIBLE)))
        counts = np.diff(np.round(total * np.cumsum(self._shares)), prepend=0).astype(int)
        members = np.repeat(np.arange(len(sizes)), counts)
        places = np.concatenate(
            [np.arange(n) * size // max(n, 1) for n, size in zip(counts, sizes, strict=True)]
        )
        pool = np.arange(len(members))
        rows = picked(np.random.default_rng(0).permutation(pool) if members.std() else pool, draws)
        grouped = {n: places[rows][members[rows] == n] for n in np.unique(members[rows]).tolist()}
        return grouped, np.argsort(np.argsort(members[rows], kind="stable"))


def with_members(ensemble: Ensemble, results: Mapping[Any, Result]) -> Ensemble:
    """The ensemble, with these results in place of its own, and the same weights."""
    new = Ensemble(results, weights=ensemble._shares, prior=ensemble._prior)
    return calibrated(new, ensemble._calibration)


def calibrated(ensemble: Ensemble, calibration: Calibration | None) -> Ensemble:
    """Set the ensemble's recalibration in place, and return the ensemble."""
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
