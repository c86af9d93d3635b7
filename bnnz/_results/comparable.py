"""Whether fits answer the same question, so that they can be compared and mixed."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from bnnz._core.errors import warn
from bnnz._model.inspection import require_unchanged
from bnnz._tables.encoding import Encoding
from bnnz._tables.labels import Labels
from bnnz._target.data_checks import some_points, weights_in
from bnnz._target.target import Target


class Fit(Protocol):
    """A fit, finished or yet to run."""

    @property
    def target(self) -> Target: ...

    @property
    def encoding(self) -> Encoding: ...


def require_comparable(what: str, fits: Mapping[Any, Fit]) -> None:
    """Raise ValueError unless all have the same data and temperature, and treat y alike."""
    (first_name, first), *others = fits.items()
    for name, other in others:
        if fault := _difference(first, other):
            raise ValueError(f"{what} {first_name!r} and {name!r} {fault}.")
    for name, other in others:
        if cause := _concern(first, other):
            warn(
                f"{what} {first_name!r} and {name!r} {cause}, so their evidences are not "
                "comparable."
            )
            break


def _concern(a: Fit, b: Fit) -> str | None:
    """Describe any way in which two fits to the same table may model different quantities."""
    responses = [fit.target.program.response for fit in (a, b)]
    if responses.count(None) == 1:
        return "differ in whether they observe y itself or, with no Jacobian, a function of it"
    if len({bool(fit.target.program.likelihood_factors) for fit in (a, b)}) > 1 and all(responses):
        return "differ in whether a factor, which need not be normalised, adds to the likelihood"
    if not any(response and response.is_weighted for response in responses):
        return None
    for fit in (a, b):
        require_unchanged(fit.target.program)
    first, second = (weights_in(fit.target, some_points(fit.target, 1)[0]) for fit in (a, b))
    return None if np.allclose(first, second) else "mask or scale the rows differently"


def _difference(a: Fit, b: Fit) -> str | None:
    if a.target.temperature != b.target.temperature:
        return f"have different temperatures, {a.target.temperature} and {b.target.temperature}"
    own, other = (1.0 if f.target.row_weights is None else f.target.row_weights for f in (a, b))
    if (
        len(a.target.x) == len(b.target.x)
        and a.encoding.has_data == b.encoding.has_data
        and not np.allclose(own, other)
    ):
        return "were fitted with different sample_weight"
    if (first_kind := _kind_of_y(a)) != (second_kind := _kind_of_y(b)):
        return f"treat y differently: as {first_kind}, and as {second_kind}"
    for name in ("x", "y"):
        columns = [getattr(getattr(fit.encoding, name), "columns", None) for fit in (a, b)]
        if columns[0] != columns[1]:
            return f"use different names for the columns of {name}, {columns[0]} and {columns[1]}"
        if not (a.encoding.has_data and b.encoding.has_data):
            continue
        first, second = (_in_users_units(fit, name) for fit in (a, b))
        if first.shape != second.shape or not _are_close(first, second):
            return f"were fitted to different data ({name})"
    return None


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, 0, 1e-6 * abs(np.nan_to_num(a)).max(axis=0), equal_nan=True)


def _kind_of_y(fit: Fit) -> str:
    encoding, response = fit.encoding.y, fit.target.program.response
    if isinstance(encoding, Labels):
        return f"the classes {encoding.classes.tolist()}"
    kind = "counts" if response and response.discrete else "real numbers"
    if encoding.point_masses is not None:
        masses = np.where(encoding.point_masses, encoding.decode(np.zeros(())), np.nan)
        kind += f" with a point mass at {masses.tolist()}"
    return f"{kind} in rows of shape {encoding.row_shape}"


def _in_users_units(fit: Fit, name: str) -> np.ndarray:
    table, encoding = np.asarray(getattr(fit.target, name), float), getattr(fit.encoding, name)
    values = table if isinstance(encoding, Labels) else encoding.decode(table)
    return values.reshape(len(table), -1)
