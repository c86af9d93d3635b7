"""Evaluate a model under each draw on the training rows: densities and replicated data."""

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._compile.blocks import count_rows
from bnnz._model import enumeration, observed
from bnnz._model.component import Component
from bnnz._model.execution import (
    DERIVED,
    DRAW_KEY,
    POINT_KEY,
    Sites,
    as_key,
    log_density_of,
    random_key_data,
)
from bnnz._target.origin import values_from_prior
from bnnz._target.target import Target, Values, map_points

Arrays = dict[str, np.ndarray]


def observations(target: Target, values: Values) -> Values:
    """The observed value of each observed site."""
    return {name: site["value"] for name, site in _data_sites(target.sites_at(values)).items()}


def log_densities(target: Target, values: Values) -> Values:
    """The log densities of the likelihood's sites, given any discrete latents that have draws."""
    if target.program.undrawn:
        return {"y": log_density_of(target.sites_at(values)[enumeration.MARGINAL])}
    left_out = (*target.program.prior_factors, enumeration.MARGINAL)
    sites = target.sites_at(values).items()
    return {n: log_density_of(s) for n, s in sites if s.get("is_observed") and n not in left_out}


def log_prior(target: Target, values: Values) -> Values:
    """The tempered log prior of the sites' values."""
    return {"log_prior": target.value_densities(target.position_at(values))[0]}


def replicated(target: Target, draws: Arrays, seed: int) -> Arrays:
    """For each draw, new values of each observed site, given the data at the others."""
    key_data = random_key_data(np.random.default_rng([seed, 3]), count_rows(draws))
    return map_points(_replicas, target, draws | {POINT_KEY: key_data})


def prior_draws(target: Target, count: int, seed: int) -> Arrays:
    """Prior draws of the latent and the deterministic sites."""
    key_data = random_key_data(np.random.default_rng([seed, 4]), count)
    return map_points(_from_prior, target.centred(), key_data)


def _data_sites(sites: Sites) -> Sites:
    return {n: s for n, s in sites.items() if s.get("is_observed") and not observed.is_factor(s)}


def _replicas(target: Target, values: Values) -> Values:
    sites = _data_sites(target.sites_at(values))
    keys = jax.random.split(as_key(values[POINT_KEY]), len(sites))
    return {
        name: Component(site["fn"], jnp.shape(site["value"]), None).sample(key)
        for key, (name, site) in zip(keys, sites.items(), strict=True)
    }


def _from_prior(target: Target, key_data: jax.Array) -> Values:
    sites = target.sites_at(
        values_from_prior(target, key_data) | {DRAW_KEY: as_key(key_data[::-1])}
    )
    kinds = ("sample", "discrete", *DERIVED)
    return {
        n: s["value"] for n, s in sites.items() if s["type"] in kinds and not s.get("is_observed")
    }
