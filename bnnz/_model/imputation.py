"""Missing values in a series whose later rows are computed from its earlier ones.

A mask cannot hide such a value, since the next row's distribution needs it. One that has observed
rows after it becomes a latent. Those at the end affect no density, and any number will do.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from bnnz._model.loops import FIRST_STEPS
from bnnz._tables.encoding import Imputation

CORRECTION = "/imputation"  # the factor that cancels the latents' prior
OBSERVES_Y = "observes_y"  # marks the message of the site whose missing values were filled in
_DEGREES_OF_FREEDOM = 4.0


def latent_name(imputation: Imputation) -> str:
    """The site that holds the imputed values, in the order of y's rows."""
    return f"{imputation.site}_missing"


def run(model: Callable[..., Any], imputation: Imputation, x: jax.Array, y: jax.Array) -> None:
    """Run the model on y with its NaNs filled in. The site still sees those at the end, as NaN."""
    known = filled(y, _sample_missing(imputation, y)) if imputation.count else y
    with _Restore(imputation.site, known):
        model(x, jnp.where(jnp.isnan(known), stand_in(y), known))


def stand_in(y: jax.Array) -> jax.Array:
    """A row of observed values that hardly moves any summary of y, such as a starting variance."""
    return jnp.nanquantile(jnp.asarray(y, float), 0.5, axis=0, method="lower")


def filled(y: jax.Array, values: jax.Array) -> jax.Array:
    """y with these values in place of its first NaNs."""
    return jnp.ravel(y).at[_first_nans(y, len(values))].set(values, mode="drop").reshape(y.shape)


def _first_nans(y: jax.Array, count: int) -> jax.Array:
    return jnp.flatnonzero(jnp.isnan(y), size=count, fill_value=y.size)


def _sample_missing(imputation: Imputation, y: jax.Array) -> jax.Array:
    """The model gives these values their density, so their own prior must cancel.

    The evidence needs a proper one all the same. It is about as wide as the observed values.
    """
    table = (jnp.log(y) if imputation.is_positive else y).reshape(len(y), -1)
    table = jnp.where(jnp.isinf(table), jnp.nan, table)
    columns = _first_nans(y, imputation.count) % table.shape[1]
    centre, spread = (moment(table, axis=0)[columns] for moment in (jnp.nanmean, jnp.nanstd))
    spread = jnp.where(spread > 0, spread, 1.0)
    if imputation.is_positive:
        prior = dist.LogNormal(centre, 2 * spread)
    else:
        prior = dist.StudentT(_DEGREES_OF_FREEDOM, centre, spread)
    values = numpyro.sample(latent_name(imputation), prior.to_event(1))
    with handlers.infer_config(config_fn=lambda site: {"likelihood": True}):
        numpyro.factor(CORRECTION, -prior.log_prob(values).sum())
    return values


class _Restore(Messenger):
    def __init__(self, site: str, known: jax.Array) -> None:
        super().__init__()
        self.site, self.known = site, known

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"].replace(FIRST_STEPS, "") == self.site:
            # To sum over discrete latents, NumPyro takes a scan's first step apart from the rest.
            value, flat = jnp.asarray(msg["value"]), self.known.ravel()
            own = flat[: value.size] if msg["name"] != self.site else flat[flat.size - value.size :]
            msg["value"], msg[OBSERVES_Y] = own.reshape(value.shape), True
