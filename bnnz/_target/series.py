"""Find whether a model computes a row's distribution from the y of earlier rows."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bnnz._compile.cache import jit_once
from bnnz._model import observed
from bnnz._model.execution import execute, from_values, log_likelihood
from bnnz._model.imputation import stand_in
from bnnz._tables.encoding import Imputation
from bnnz._target.data_checks import some_points, with_rows
from bnnz._target.target import Target, Values

_ROWS_TRIED = 8  # several, since a series may start afresh for each subject
_ROUNDING = 1e-5  # of a log density, when a sum over y is taken in another order
_POSITIVE = (dist.constraints.positive, dist.constraints.nonnegative)


def is_autoregressive(target: Target, name: str) -> bool:
    """Whether a site's distribution depends on earlier rows of y, and not on its own or later ones.

    That is tried by swapping a row's value with the last row's, which keeps any summary that the
    series starts from, such as the variance of y. It may start from its first rows too. A site may
    also depend on its own row, if other sites observe the other columns.
    """
    if name not in target.program.reads_y or (count := len(target.y)) < 3:
        return False
    y = np.where(np.isnan(target.y), stand_in(target.y), target.y).astype(target.y.dtype)
    ends, point, looks_back = (
        np.array([y.min(axis=0), y.max(axis=0)]),
        some_points(target, 1)[0],
        False,
    )
    for row in np.unique(np.linspace(0, count - 3, _ROWS_TRIED).astype(int)):
        first, second = y.copy(), y.copy()
        first[[row, -1]], second[[row, -1]] = ends, ends[::-1]
        terms = [_terms(target, name, point, given, y) for given in (first, second)]
        moved = ~np.isclose(terms[0], terms[1], _ROUNDING, _ROUNDING, equal_nan=True)[:-1]
        is_late = row >= min(count // 2, count - 3)
        if is_late and moved[: row + (target.program.response is not None)].any():
            return False
        looks_back |= bool(moved[row + 1 :].any())
    return looks_back


def imputation_for(target: Target) -> Imputation | None:
    """What to do about y's NaNs, if they would otherwise reach the distributions of later rows."""
    program, is_missing = target.program, np.isnan(target.y)
    if not (program.reads_y and is_missing.any()):
        return None
    found = jax.device_get(_effects_of_nans(target, some_points(target, 1)[0]))
    response = program.response
    if not (response and found["spread"] and is_autoregressive(target, response.name)):
        if found["spoil"]:
            raise ValueError(
                "The model computes a distribution from values of y that are missing. bnnz "
                "imputes them only in a series that is observed by a single site, with each row "
                "conditional on earlier rows. Drop the rows with missing values. To forecast, "
                "pass the new rows' x to predict."
            )
        return None
    last_seen = np.flatnonzero(~is_missing.reshape(len(is_missing), -1).all(axis=1))[-1]
    count = int(is_missing[:last_seen].sum())
    if count and not found["is_real"] and not found["is_positive"]:
        raise ValueError(
            f"y is missing in row {np.argwhere(is_missing)[0, 0]}, and later rows depend on it. "
            "bnnz can impute such a value only if it is a real or a positive number. Rows at the "
            "end of the series may be missing under any distribution."
        )
    return Imputation(response.name, count, bool(found["is_positive"]))


@jit_once("name")
def _terms(target: Target, name: str, point: Values, given: jax.Array, y: jax.Array) -> jax.Array:
    """Each row's log density of y, under the distribution that the model computes from `given`."""
    under, plain = (_sites(with_rows(target, target.x, own), point) for own in (given, y))
    fn, value = observed.base_of(under[name]["fn"]), plain[name]["value"]
    mask = observed.mask_of(plain[name]["fn"], jnp.shape(value))
    return observed.weighted_terms(fn, value, mask).reshape(len(y), -1).sum(axis=1)


@jit_once()
def _effects_of_nans(target: Target, point: Values) -> dict[str, jax.Array | bool]:
    sites, program = _sites(target, point), target.program
    bases = [observed.base_of(sites[name]["fn"]) for name in program.reads_y]
    return {
        "spread": jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(bases)]).any(),
        "spoil": jnp.isnan(log_likelihood(sites)),
        "is_real": bases[0].support is dist.constraints.real,
        "is_positive": any(bases[0].support is support for support in _POSITIVE),
    }


def _sites(target: Target, point: Values) -> dict[str, dict]:
    return execute(target.program.model, target.x, target.y, from_values(point))
