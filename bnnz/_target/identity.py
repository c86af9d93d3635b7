"""What makes two models the same, for compiled code, checkpoints, directories and `load`.

They are the same if they have the same sites with the same `infer` settings, and compute the same
in training and in prediction. `Program.digest` says so exactly, but only under one release of JAX
and NumPyro. So what is stored for good also has the model's values at a few points.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.cache import jit
from bnnz._core.records import stored_as
from bnnz._core.temperature import Temperature
from bnnz._model.coordinates import typical_value
from bnnz._model.enumeration import Summed
from bnnz._model.execution import execute, from_values, log_likelihood, log_prior_of, site_named
from bnnz._model.prior import Prior
from bnnz._target.rows import (
    SIZE_ERRORS,
    blocks_of,
    each,
    head,
    mean_over,
    predicted_terms,
    treats_rows_alone,
)
from bnnz._target.target import Target, Values, map_points

_PROBED_ROWS = 64  # part of the file format
_MOST_SPREAD, _SPREAD_ELEMENTS = 64, 2**16  # points, and numbers in them all
_LABELS = ("event_dims",)  # settings that only name axes, and may be added after a fit

Points = dict[str, np.ndarray]


@stored_as("Identity")
@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """A model on its training data. What is None was not recorded, and is not compared.

    Attributes:
        points: Values of the latent sites.
        densities: Each point's log prior and log-likelihood, with no temperature.
        predictions: Each point's log density of the first rows, when the model is not given y.
        settings: As in `Program`.
        code: The program's digest, unless the model calls back into Python.
    """

    points: Points
    densities: np.ndarray
    predictions: np.ndarray | None = None
    settings: dict[str, str] | None = None
    code: str | None = None

    def difference(self, target: Target) -> str:
        """How the target's model differs from this one, in words. Empty if it does not."""
        program = target.program
        if self.code == program.digest:
            return ""
        then = {name: values.shape[1:] for name, values in self.points.items()}
        values = jax.eval_shape(target.values, np.zeros(target.dimension))
        now = {name: value.shape for name, value in values.items()}
        if then not in (now, now | dict(program.statistics)):
            return f"its latent sites are {now}, and were {then}"
        for name in () if self.settings is None else self.settings | program.settings:
            old, new = (_effective(own, name) for own in (self.settings, program.settings))
            if old != new:
                return f"site {name!r} has infer={new}, and had infer={old}"
        found = identify(target, self.points)
        agrees = _close(found.densities, self.densities)
        for earlier in () if agrees.all() else _earlier_densities(target, self.points):
            agrees |= _close(earlier, self.densities)
        for column, part in enumerate(("prior", "likelihood")):
            if not agrees[:, column].all():
                return f"its {part} differs"
        if self.predictions is not None and found.predictions is not None:
            agrees = np.isnan(self.predictions) | np.isnan(found.predictions)
            agrees |= _close(found.predictions, self.predictions)
            if program.censored and not agrees.all():  # as format 2 recorded them
                earlier = _on_first_rows(_numpyro_predicted_density, target, self.points)
                agrees |= _close(earlier, self.predictions)
            if not agrees.all():
                return "it predicts otherwise, when y is None"
        return ""


def identify(target: Target, points: Points) -> Identity:
    """The identity of the target's model, probed at these points."""
    program = target.program
    densities = _densities(target, points, _stated_densities)
    predictions = _predictions(target, points)
    code = None if program.calls_back else program.digest
    return Identity(points, densities, predictions, program.settings, code)


def spread_points(target: Target) -> Points:
    """Fixed points, which lie far wider than a posterior's."""
    count = int(np.clip(_SPREAD_ELEMENTS // target.dimension, 1, _MOST_SPREAD))
    positions = np.random.default_rng(0).normal(size=(count, target.dimension))
    return map_points(Target.values, target, positions)


def code_digest(target: Target) -> str:
    """A digest of what the model computes: the same in every process with the same software."""
    if not target.program.calls_back:
        return target.program.digest
    # The trace does not show the Python code that is called, so its values must stand for it.
    untempered = target.at(Temperature())
    found = identify(untempered, {n: v[:4] for n, v in spread_points(untempered).items()})
    values = (np.asarray(part, float).tobytes() for part in (found.densities, found.predictions))
    return hashlib.sha256(target.program.digest.encode() + b"".join(values)).hexdigest()


def _close(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Within the rounding of another machine, or of another precision."""
    return np.isclose(now, then, rtol=1e-4, atol=1e-2, equal_nan=True)


def _effective(settings: dict[str, str] | None, site: str) -> dict[str, object]:
    infer = json.loads((settings or {}).get(site, "{}")).items()
    return {k: v for k, v in infer if k not in _LABELS and (k, v) != ("tempered", True)}


def _earlier_densities(target: Target, points: Points) -> Iterator[np.ndarray]:
    """What the files of earlier formats hold for the same model.

    Format 1 has NumPyro's own densities of large counts, and format 2 those of censored rows.
    Format 2 took a hidden Markov model's likelihood for a random one.
    """
    yield _densities(target, points, _numpyro_densities)
    if set(dict(target.program.discrete)) & set(target.program.looped):
        yield _on_first_rows(_impure_densities, target, points)


def _densities(target: Target, points: Points, method: Callable[..., Values]) -> np.ndarray:
    """With chance or batch statistics there is no one likelihood, and predictions stand for it."""
    points = {latent.name: points[latent.name] for latent in target.program.latents}
    num_rows, size = len(target.x), target.program.block_size
    if not target.program.is_pure:
        return _on_first_rows(_impure_densities, target, points)
    if size < num_rows and treats_rows_alone(target, next(each(points)), size):
        blocks = blocks_of(num_rows, size)
        return np.array([mean_over(blocks, _on_block, target, p, method) for p in each(points)])
    return map_points(method, target, points)["densities"]


def _predictions(target: Target, points: Points) -> np.ndarray | None:
    program = target.program
    if not program.predicting.works or (program.response and program.response.joins_rows):
        return None
    return _on_first_rows(_predicted_density, target, points)


def _on_first_rows(method: Callable[..., Values], target: Target, points: Points) -> np.ndarray:
    try:
        return map_points(method, head(target, _PROBED_ROWS), points)["densities"]
    except SIZE_ERRORS:
        return map_points(method, target, points)["densities"]


@jit("method")
def _on_block(target: Target, rows: Any, key_data: Any, values: Values, method: Any) -> jax.Array:
    densities = method(target.on_rows(rows), values)["densities"]
    return densities * jnp.array([1, len(target.x) / len(rows)])


def _stated_densities(target: Target, values: Values) -> Values:
    sites = execute(target.program.model, target.x, target.y, lambda prior: values[prior.name])
    return {"densities": jnp.stack([log_prior_of(sites), log_likelihood(sites)])}


def _numpyro_densities(target: Target, values: Values) -> Values:
    if isinstance(model := target.program.model, Summed):
        model = dataclasses.replace(model, own_formulas=False)
    sites = execute(model, target.x, target.y, lambda prior: values[prior.name])
    with jax.default_matmul_precision("highest"):
        terms = [
            jnp.sum(
                site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
            )
            for site in sites.values()
            if site.get("is_observed")
        ]
    return {"densities": jnp.stack([log_prior_of(sites), sum(terms)])}


def _impure_densities(target: Target, values: Values) -> Values:
    try:
        predicted = _unless_random(target, lambda own: predicted_terms(own, from_values(values)))
    except (TypeError, AttributeError):  # it needs y
        predicted = jnp.array(jnp.nan)
    return {"densities": _stated_densities(target, values)["densities"].at[1].set(predicted)}


def _numpyro_predicted_density(target: Target, values: Values) -> Values:
    assert target.program.response is not None
    sites = execute(target.program.model, target.x, None, from_values(values))
    fn = site_named(sites, target.program.response.name)["fn"]
    return {"densities": fn.log_prob(target.y).sum()}


def _predicted_density(target: Target, values: Values) -> Values:
    """A latent that only prediction has takes a fixed value, and adds its own log density."""
    response = target.program.response
    assert response is not None

    def terms(own: Target) -> jax.Array:
        log_priors = []

        def choose(prior: Prior) -> jax.Array:
            if prior.name in values:
                return values[prior.name]
            value = typical_value(prior)
            log_priors.extend([] if prior.name == response.name else [prior.log_prob(value)])
            return value

        return predicted_terms(own, choose, values).sum() + sum(log_priors)

    return {"densities": _unless_random(target, terms)}


def _unless_random(target: Target, terms: Callable[[Target], jax.Array]) -> jax.Array:
    """The sum of the terms, or NaN if they are random: JAX's random numbers may change."""
    one, other = (
        terms(dataclasses.replace(target, key_data=jnp.full(2, seed, jnp.uint32))).sum()
        for seed in (0, 1)
    )
    return jnp.where(one == other, one, jnp.nan)
