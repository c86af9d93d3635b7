"""The tables and models of the results in tests/data. Changing one would break those files."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.control_flow import scan


def messy_table(num_rows=300, seed=0):
    """Categories with rare levels, dates, few and many missing values, and useless columns."""
    rng = np.random.RandomState(seed)
    hours = pd.to_timedelta(rng.randint(24 * 800, size=num_rows), "h")
    x = pd.DataFrame(
        {
            "size": rng.normal(size=num_rows),
            "dose": rng.normal(size=num_rows),
            "colour": rng.choice(["red", "green", "blue"], num_rows),
            "shop": [f"shop {number}" for number in rng.zipf(2.0, num_rows)],
            "grade": pd.Categorical(rng.choice([1, 2, 5], num_rows)),
            "sold": (pd.Timestamp("2020", tz="UTC") + hours).tz_convert("America/Denver"),
            "listed": (pd.Timestamp("2019") + hours).strftime("%Y-%m-%d"),
            "constant": 1.0,
            "empty": np.nan,
        }
    )
    y = 2 * x["size"] + x["dose"] + (x["colour"] == "red") + np.sin(x["sold"].dt.hour / 4)
    x.loc[:4, "size"] = np.nan
    x.loc[5:39, "dose"] = np.nan
    x.loc[40:42, "colour"] = None
    return x, y + 0.2 * rng.normal(size=num_rows)


def new_rows():
    """Rows of that table with each kind of missing or unseen value."""
    x = messy_table(50, seed=1)[0].iloc[[0, 5, 40, 45, 46, 47, 48, 49]].reset_index(drop=True)
    x.loc[3, "colour"], x.loc[4, "shop"], x.loc[5, "sold"] = "pink", "shop 0", pd.NaT
    x.loc[6, "constant"], x.loc[7, "empty"] = 1.5, 0.5
    return x


def plain_table():
    """Columns that an MLP takes, one of them a category of numbers."""
    x, y = messy_table(60, seed=2)
    return x[["colour", "grade", "constant"]].fillna({"colour": "red"}).astype(
        {"colour": "category"}
    ), y


def censored(x, y=None):
    noise = dist.Normal(numpyro.sample("mu", dist.Normal(0, 3)))
    numpyro.sample("y", dist.RightCensoredDistribution(noise, x == 1), obs=y)


def censored_rows():
    y = np.append(np.random.RandomState(0).normal(size=37), [10.0] * 3)
    return (y == 10) * 1.0, y


def autoregression(x, y=None):
    a = numpyro.sample("a", dist.Normal())

    def step(last, now):
        return numpyro.sample("y", dist.Normal(a * last), obs=now), None

    scan(step, 0.0, y, length=len(x))


MOVES = np.array([[0.8, 0.2], [0.3, 0.7]])


def hidden_markov(x, y=None):
    a = numpyro.sample("a", dist.Normal())

    def step(last, now):
        state = numpyro.sample("state", dist.Categorical(jnp.asarray(MOVES)[last]))
        numpyro.sample("y", dist.Normal(a * state), obs=now)
        return state, None

    scan(step, 0, y, length=len(x))


def exposure_factor(x, y=None):
    rate = numpyro.sample("rate", dist.Exponential())
    numpyro.factor("c", (-rate * x).sum())
    numpyro.sample("y", dist.Exponential(rate), obs=y)


SERIES = np.arange(6.0), np.array([0.9, 1.3, 0.4, 0.2, 1.4, 1.1])
