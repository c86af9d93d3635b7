"""Posteriors of posteriordb, as NumPyro models with its priors and its names for the parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, plate, sample

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
FLAT_POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


class Posterior(NamedTuple):
    source: str
    model: Callable[..., None]
    data: Callable[[dict[str, np.ndarray]], tuple[Any, Any]]
    is_proper: bool


def schools(x: jax.Array, y: Any = None, *, centred: bool) -> None:
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", len(x)):
        if centred:
            theta = sample("theta", dist.Normal(mu, tau))
        else:
            theta = deterministic("theta", mu + tau * sample("z", dist.Normal()))
        sample("y", dist.Normal(theta, x), obs=y)


def mixture(x: jax.Array, y: Any = None) -> None:
    """The components may swap their labels, so they are reported in the order of their means."""
    share = sample("share", dist.Beta(5, 5))
    with plate("components", 2):
        means, sds = sample("means", dist.Normal(0, 2)), sample("sds", dist.HalfNormal(2))
    shares, order = jnp.stack([share, 1 - share]), jnp.argsort(means)
    deterministic("mu", means[order])
    deterministic("sigma", sds[order])
    deterministic("theta", shares[order[0]])
    with plate("rows", len(x)):
        sample(
            "y", dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(means, sds)), obs=y
        )


def autoregression(x: jax.Array, y: Any = None) -> None:
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand(x.shape[1:]))
    sample("y", dist.Normal(alpha + x @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def arma(x: jax.Array, y: Any = None) -> None:
    """x is the series too."""
    mu = sample("mu", dist.Normal(0, 10))
    phi, theta = sample("phi", dist.Normal(0, 2)), sample("theta", dist.Normal(0, 2))

    def step(last: tuple[Any, Any], value: jax.Array) -> Any:
        mean = mu + phi * last[0] + theta * last[1]
        return (value, value - mean), mean

    _, means = jax.lax.scan(step, (mu, 0.0), x)
    sample("y", dist.Normal(means, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def garch(x: jax.Array, y: Any = None) -> None:
    """x is the series too. The pair (alpha1, beta1) is uniform on a triangle."""
    mu, alpha0 = sample("mu", FLAT), sample("alpha0", FLAT_POSITIVE)
    shares = sample("shares", dist.Dirichlet(jnp.ones(3)))
    alpha1, beta1 = deterministic("alpha1", shares[0]), deterministic("beta1", shares[1])

    def step(variance: jax.Array, value: jax.Array) -> Any:
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    sample("y", dist.Normal(mu, jnp.sqrt(jax.lax.scan(step, 0.5**2, x)[1])), obs=y)


def regression(
    x: jax.Array, y: Any = None, *, weights: Any = FLAT, noise: Any = FLAT_POSITIVE
) -> None:
    beta = sample("beta", weights.expand(x.shape[1:]))
    sample("y", dist.Normal(x @ beta, sample("sigma", noise)), obs=y)


def trend(x: jax.Array, y: Any = None) -> None:
    """x holds years near 4,000, so the two coefficients are all but collinear."""
    alpha, beta = sample("alpha", dist.Normal(9.3129, 100)), sample("beta", dist.Normal(0, 1 / 30))
    sample("y", dist.Normal(alpha + beta * x, sample("sigma", FLAT_POSITIVE)), obs=y)


def process(x: jax.Array, y: Any = None) -> None:
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    covariance = kernel + sample("sigma", dist.HalfNormal(1)) * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(0.0, covariance), obs=y)


def _design(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(columns[0])), *columns])


def _lags(data: dict[str, np.ndarray]) -> tuple[Any, Any]:
    y, order = data["y"], int(data["K"])
    return np.column_stack([y[order - k : -k] for k in range(1, order + 1)]), y[order:]


def _bushes(data: dict[str, np.ndarray]) -> tuple[Any, Any]:
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    return _design(*(np.log(data[name]) for name in sizes), data["group"]), np.log(data["weight"])


def _blr(x: jax.Array, y: Any = None) -> None:
    regression(x, y, weights=dist.Normal(0, 10), noise=dist.HalfNormal(10))


def _kidiq(x: jax.Array, y: Any = None) -> None:
    regression(x, y, noise=dist.HalfCauchy(2.5))


_SCHOOLS = "eight_schools-eight_schools_noncentered"
POSTERIORS = {
    "schools": Posterior(
        _SCHOOLS, partial(schools, centred=False), lambda d: (d["sigma"], d["y"]), True
    ),
    "funnel": Posterior(
        _SCHOOLS, partial(schools, centred=True), lambda d: (d["sigma"], d["y"]), True
    ),
    "mixture": Posterior(
        "low_dim_gauss_mix-low_dim_gauss_mix", mixture, lambda d: (0 * d["y"], d["y"]), True
    ),
    "arK": Posterior("arK-arK", autoregression, _lags, True),
    "arma11": Posterior("arma-arma11", arma, lambda d: (d["y"], d["y"]), True),
    "sblrc": Posterior("sblrc-blr", _blr, lambda d: (d["X"], d["y"]), True),
    "gp_regr": Posterior("gp_pois_regr-gp_regr", process, lambda d: (d["x"], d["y"]), True),
    "garch11": Posterior("garch-garch11", garch, lambda d: (d["y"], d["y"]), False),
    "earn_height": Posterior(
        "earnings-earn_height", regression, lambda d: (_design(d["height"]), d["earn"]), False
    ),
    "logearn_interaction": Posterior(
        "earnings-logearn_interaction",
        regression,
        lambda d: (_design(d["height"], d["male"], d["height"] * d["male"]), np.log(d["earn"])),
        False,
    ),
    "kidscore_momiq": Posterior(
        "kidiq-kidscore_momiq", _kidiq, lambda d: (_design(d["mom_iq"]), d["kid_score"]), False
    ),
    "kilpisjarvi": Posterior(
        "kilpisjarvi_mod-kilpisjarvi", trend, lambda d: (d["x"], d["y"]), False
    ),
    "logmesquite": Posterior("mesquite-logmesquite", regression, _bushes, False),
}
