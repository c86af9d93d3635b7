"""Problems with known answers."""

import dataclasses
import importlib.util
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import bnnz
from bnnz._backends.evidence.modes.estimation import ModeStage

fit = partial(bnnz.fit, progress=False)
fit_many = partial(bnnz.fit_many, progress=False)
needs_polychord = pytest.mark.skipif(
    not importlib.util.find_spec("pypolychord"), reason="pypolychord is not installed"
)


def reference(name):
    path = Path(__file__).parent / "data" / f"{name}.csv"
    return pd.read_csv(path, comment="#", dtype={"hidden": str}, keep_default_na=False)


def paper_network(hidden, prior, activation="tanh", **options):
    """One of the models of Javid et al., with `hidden` as in the reference tables."""
    if prior == "fixed":
        options |= {"prior": bnnz.NormalPrior(), "likelihood": bnnz.Regression(noise_scale=1.0)}
    else:
        options |= {"prior": bnnz.HierarchicalPrior(prior)}
    return bnnz.MLP(tuple(map(int, hidden.split())), activation=activation or "tanh", **options)


def assert_evidence(result, exact, error=0.0, most=0.5):
    """Within three quoted errors, of at most `most`. A flat likelihood has only its rounding."""
    assert result.log_evidence_error <= most
    allowed = 3 * np.hypot(result.log_evidence_error, error) + 1e-5
    assert result.log_evidence == pytest.approx(exact, abs=allowed)


def failed(judged):
    """The remedy of each check that it failed, by name."""
    table = judged.diagnose().table
    return dict(table.loc[~table["ok"], ["check", "remedy"]].to_numpy())


def assert_identical(result, other):
    """Bit for bit."""
    assert (result.backend, result.log_evidence) == (other.backend, other.log_evidence)
    assert repr(result.diagnose()) == repr(other.diagnose())
    np.testing.assert_equal(result.draws, other.draws)
    np.testing.assert_equal(result.weighted, other.weighted)


def assert_anesthetic_agrees(result):
    """anesthetic counts the live points. The rules differ in the first and last points' widths."""
    samples, ends = result.to_anesthetic(), result.weighted.weights[[0, -1]].sum()
    mass = np.r_[1, np.exp(-np.cumsum(1 / samples.nlive.to_numpy())), 0]
    log_terms = samples.logL.to_numpy() + np.log((mass[:-2] - mass[2:]) / 2)
    log_evidence = special.logsumexp(log_terms)
    assert log_evidence == pytest.approx(result.log_evidence, abs=ends + 1e-9)
    # Its own figure takes the mean of each shrinkage, and is high by half the squared error.
    excess = samples.logZ() - result.log_evidence
    assert -ends - 1e-9 <= excess <= result.log_evidence_error**2 + ends + 0.01
    return special.softmax(log_terms)


@dataclasses.dataclass
class Conjugate:
    """Linear regression with correlated inputs, N(0, prior_sd^2) weights and known noise."""

    num_weights: int = 3
    num_rows: int = 30
    prior_sd: float = 2.0
    noise_sd: float = 0.5

    def __post_init__(self):
        rng = np.random.default_rng(0)
        shape = (self.num_rows + 20, self.num_weights)
        inputs = (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) / shape[1] ** 0.5
        targets = inputs @ rng.normal(0, self.prior_sd, self.num_weights)
        targets += rng.normal(0, self.noise_sd, len(targets))
        self.x, self.test_x = inputs[20:], inputs[:20]
        self.y, self.test_y = targets[20:], targets[:20]

    def model(self, x, y=None):
        w = numpyro.sample("w", dist.Normal(0, self.prior_sd).expand([x.shape[1]]).to_event(1))
        numpyro.deterministic("total", w.sum())
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(x @ w, self.noise_sd), obs=y)

    def fit(self, backend, **options):
        return fit(self.model, self.x, self.y, backend=backend, **options)

    def job(self, backend, **options):
        return {"model": self.model, "x": self.x, "y": self.y, "backend": backend, **options}

    def posterior(self, likelihood=1.0, prior=1.0):
        """The mean and covariance at these temperatures."""
        noise = likelihood * self.noise_sd**2
        precision = self.x.T @ self.x / noise + np.eye(self.num_weights) / (
            prior * self.prior_sd**2
        )
        covariance = np.linalg.inv(precision)
        return covariance @ self.x.T @ self.y / noise, covariance

    def log_evidence(self, likelihood=1.0, prior=1.0):
        """Z is the likelihood times the prior over the posterior, at any point."""
        mean, covariance = self.posterior(likelihood, prior)
        at_mean = (
            stats.norm.logpdf(self.y, self.x @ mean, self.noise_sd).sum() / likelihood
            + stats.norm.logpdf(mean, 0, self.prior_sd * prior**0.5).sum()
        )
        return float(at_mean + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2)

    def predictive(self):
        """The mean and the epistemic standard deviation at the test inputs."""
        mean, covariance = self.posterior()
        return self.test_x @ mean, np.sqrt(np.sum(self.test_x @ covariance * self.test_x, axis=1))


class LogValue(dist.Distribution):
    """An observed site that contributes any log-likelihood, shared equally among its rows."""

    support = dist.constraints.real

    def __init__(self, value):
        self.value = value
        super().__init__()

    def log_prob(self, value):
        return jnp.full(value.shape, self.value / value.size)


def fit_function(log_likelihood, backend, dimension=2, **options):
    """Fit log_likelihood(theta, x) under a standard normal prior. `x` holds traced parameters."""

    def model(x, y=None):
        theta = numpyro.sample("theta", dist.Normal().expand([dimension]).to_event(1))
        numpyro.sample("y", LogValue(log_likelihood(theta, x[0])), obs=y)

    x = np.array([options.pop("x", [0.0])], float)
    return fit(model, x, [0.0], backend=backend, **options)


def independent_draws(result):
    """A cautious count: a nested run's points share ancestors, which its own figure ignores."""
    size = min(result.diagnostics["effective_sample_size"], len(next(iter(result.draws.values()))))
    return size / 2 if "insertion_p_value" in result.diagnostics else size


def without_search(monkeypatch):
    """Leave an evidence run as it is, whatever modes it lacks."""

    def unchanged(self, run, *arguments, **options):
        yield from ()
        return run

    monkeypatch.setattr(ModeStage, "completed", unchanged)
