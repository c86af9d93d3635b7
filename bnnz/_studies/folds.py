"""Cross-validation inside the training rows."""

import dataclasses
import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnnz._core.errors import require_count
from bnnz._model.inspection import inspect_model
from bnnz._results.new_rows import latents_tie_rows, seen_entries
from bnnz._results.sites import find_site
from bnnz._running.job import Job
from bnnz._studies.held_out import require_test
from bnnz._tables import arrays, copies, frames, pairing
from bnnz._tables.labels import Labels
from bnnz._target.rows import SIZE_ERRORS


class Fold(NamedTuple):
    """The job for a fold's training rows, and its raw held-out rows. `key` ends the job's name."""

    job: Job
    test: tuple[Any, Any]
    key: tuple[str, ...] = ()


def make_folds(job: Job, x: Any, y: Any, folds: Any) -> list[Fold]:
    """Each row is held out once. The folds keep the whole table's classes and standardisation."""
    target, made = job.target, []
    site = find_site(target, job.encoding, None)
    predicting = site.target.program.predicting
    is_series = site.is_autoregressive or (latents_tie_rows(target) and not predicting.is_process)
    if is_series and (isinstance(folds, Integral) or job.encoding.imputation):
        raise ValueError(
            "This model's rows form a series, which random folds would break up. Hold out its "
            "last rows with sweep(test=...). Or, if y has no missing values, set folds to a "
            "label for each row, so that each fold is a contiguous block of the series."
        )
    if not predicting.takes_any_rows:
        raise ValueError(
            "Cross-validation needs a model that accepts any number of rows. Size plates by "
            "len(x), and put any array that has an entry for each row in a column of x."
        )
    numbers = _dealt(job, folds) if isinstance(folds, Integral) else _named(job, folds, x, y)
    _require_seen(job, numbers)
    sizes = np.bincount(numbers)
    for number in range(numbers.max() + 1):
        kept, held = np.flatnonzero(numbers != number), np.flatnonzero(numbers == number)
        if isinstance(folds, Integral) and len(held) == sizes.max() - 1:
            kept = _less_one(job, kept, number)  # dropping one row avoids a second compilation
        data: dict[str, Any] = {"x": target.x[kept], "y": target.y[kept]}
        try:
            program = inspect_model(target.program.model, **data)
        except SIZE_ERRORS as error:
            raise ValueError(
                f"The model cannot be fitted to the {len(kept)} rows of a fold: {error}"
            ) from error
        own = job._replace(target=dataclasses.replace(target, program=program, **data))
        key = (f"fold {number + 1} of {numbers.max() + 1}",)
        made.append(Fold(own, (_rows("x", x, held), _rows("y", y, held)), key))
    require_test(made[0].test, made[0].job)
    return made


def dealt(originals: np.ndarray, count: int, classes: np.ndarray | None) -> np.ndarray:
    """Assign each row to a fold, at random with a fixed seed, and stratified by class.

    `originals` gives the row of which each row is a copy. A copy gets the fold of its original.
    """
    order = np.random.RandomState(0).permutation(np.unique(originals))
    if classes is not None:
        order = order[np.argsort(np.ravel(classes)[order], kind="stable")]
    folds = np.zeros(len(originals), int)
    folds[order] = np.arange(len(order)) % count
    return folds[originals]


def _dealt(job: Job, count: Any) -> np.ndarray:
    require_count("folds", count, 2)
    x, y = np.asarray(job.target.x), np.asarray(job.target.y)
    originals = copies.original_rows(job.encoding.x.without_features(x), y)
    if count > (num_rows := len(np.unique(originals))):
        kind = "distinct rows" if num_rows < len(x) else "rows"
        raise ValueError(f"folds is {count}, but the data have only {num_rows} {kind}.")
    return dealt(originals, count, y if isinstance(job.encoding.y, Labels) else None)


def _less_one(job: Job, rows: np.ndarray, number: int) -> np.ndarray:
    """Each fold drops a row of its own, from the commonest class."""
    spare = rows
    if isinstance(job.encoding.y, Labels):
        classes = np.ravel(job.target.y)[rows].astype(int)
        spare = rows[classes == np.bincount(classes).argmax()]
    return rows[rows != np.random.RandomState(number).choice(spare)]


def _named(job: Job, labels: Any, *paired: Any) -> np.ndarray:
    if not pd.api.types.is_list_like(labels) or isinstance(next(iter(labels), None), tuple):
        raise TypeError(
            f"folds must be a whole number, or a label for each row, not {reprlib.repr(labels)}. "
            "From a scikit-learn splitter, label each row with the number of its test set."
        )
    if np.any(is_missing := pd.isna(frames.as_array("folds", labels))):
        raise ValueError(f"folds has no label for row {np.argmax(is_missing)}. Give each row one.")
    numbers, names = pd.factorize(arrays.as_labels("folds", labels))
    if len(numbers) != len(job.target.x) or len(names) < 2:
        raise ValueError(
            f"folds must give each of the {len(job.target.x)} rows one of two or more labels, but "
            f"it has {len(numbers)} entries and {len(names)} distinct labels."
        )
    for table in paired:
        pairing.require_same_index("folds", labels, table)
    return numbers


def _require_seen(job: Job, numbers: np.ndarray) -> None:
    target = find_site(job.target, job.encoding, None).target
    if (seen := seen_entries(target, np.asarray(target.x), np.asarray(target.y))) is None:
        return
    if not (counts := np.bincount(numbers, seen.reshape(len(seen), -1).any(axis=1))).all():
        row = np.argmax(counts[numbers] == 0)
        raise ValueError(
            f"The model masks every row of the fold that holds row {row}, so that fold has "
            "nothing to score. Use fewer folds, or drop the masked rows."
        )


def _rows(name: str, table: Any, rows: np.ndarray) -> Any:
    if table is None:
        return None
    if isinstance(table, Mapping):
        return {key: _rows(name, entry, rows) for key, entry in table.items()}
    if isinstance(table := frames.as_pandas(table), pd.Series | pd.DataFrame):
        return table.iloc[rows].reset_index(drop=True)
    return frames.as_array(name, table)[rows]
