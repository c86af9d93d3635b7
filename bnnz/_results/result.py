"""What `fit` returns."""

import dataclasses
import html
import os
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnnz._backends.base import Backend, Outcome, traits_of
from bnnz._backends.evidence.nested_run import has_added_modes, own_points, reweigh
from bnnz._compile.blocks import count_rows, take
from bnnz._core import archive
from bnnz._core.errors import SamplingWarning, require_flag, warn
from bnnz._core.temperature import Temperature
from bnnz._diagnostics.evidence import effective_size
from bnnz._diagnostics.report import Report
from bnnz._kernels import population
from bnnz._networks.base import conventions_of
from bnnz._results import dependence, importance, scores, sharing, storage
from bnnz._results.anesthetic import to_anesthetic
from bnnz._results.arviz import to_arviz
from bnnz._results.function import MeanFunction, Member, column_names, member_of
from bnnz._results.parts import Parts
from bnnz._results.prediction import Prediction
from bnnz._results.predictor import predict_site
from bnnz._results.sites import Site, find_site
from bnnz._tables import frames, pairing
from bnnz._tables.encoding import Encoding
from bnnz._target.discrete import with_discrete
from bnnz._target.target import Target, map_points

_DRAWS = (1000, 4000)  # a weighted run is resampled to its effective size, within these limits


class Weighted(NamedTuple):
    """A run's points. They are not posterior draws: every average needs the weights.

    `log_likelihood` is untempered.
    """

    points: dict[str, np.ndarray]
    weights: np.ndarray
    log_likelihood: np.ndarray


class Result:
    """A model's posterior, and its evidence where the backend gives one. Made by `fit` or `load`.

    Attributes:
        backend: The backend's settings, as resolved.
        seed: The run's seed.
    """

    def __init__(
        self, outcome: Outcome, target: Target, encoding: Encoding, backend: Backend, seed: int
    ) -> None:
        self._outcome, self._target, self._encoding = outcome, target, encoding
        self.backend, self.seed = backend, seed
        self._sites: dict[str | None, Site] = {}

    @property
    def dimension(self) -> int:
        """The number of free parameters, hyperparameters included."""
        return self._target.dimension

    @property
    def temperature(self) -> Temperature:
        """The posterior's temperature."""
        return self._target.temperature

    @property
    def log_evidence(self) -> float | None:
        """log p(y | x), for y in the user's units. None if the backend gives no evidence.

        At other temperatures than 1 it is the log of the mean of the tempered likelihood, under
        the tempered and normalised prior.
        """
        value = self._outcome.log_evidence
        return None if value is None else value + self._parts.log_jacobian

    @property
    def log_evidence_error(self) -> float | None:
        """The standard error of `log_evidence`, without any bias that all replicates share."""
        return self._outcome.log_evidence_error

    @property
    def log_evidence_bounds(self) -> tuple[float, float] | None:
        """A lower and an upper bound on `log_evidence`, from an `SMC` run's two directions.

        Each lies two errors beyond that direction's estimate. The upper one assumes that the run
        missed no mode. None under other backends, for which `bracket_evidence` finds bounds.
        """
        found = self.diagnostics
        if "lower_log_evidence" not in found:
            return None
        return found["lower_log_evidence"], found["upper_log_evidence"]

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """Equal-weight draws of each site, in the model's units, with any batch statistics."""
        draws = self._points
        if self._outcome.weights is not None:
            draws = {name: values[self._drawn] for name, values in draws.items()}
        if not self._target.program.deterministic:
            return dict(draws)
        return draws | map_points(Target.derived, self._target, draws)

    @property
    def weighted(self) -> Weighted | None:
        """A nested or SMC run's `points` by site, with their `weights` and `log_likelihood`."""
        if self._outcome.weights is None:
            return None
        tempered = self._outcome.log_likelihood + self._parts.log_jacobian
        log_likelihood = tempered * self.temperature.likelihood
        return Weighted(dict(self._outcome.points), self._outcome.weights, log_likelihood)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The backend's figures by name. `diagnose` interprets them."""
        return {
            name: value + self._parts.log_jacobian if name.endswith("log_evidence") else value
            for name, value in self._outcome.diagnostics.items()
        }

    def diagnose(self) -> Report:
        """The verdict: `.ok`, and in `.table` one row per check, with a remedy where it failed."""
        traits = traits_of(self.backend)
        return Report(self._outcome.checks, "run", traits.is_biased or traits.is_point_estimate)

    def predict(
        self, x: Any, *, draws: Any = None, site: str | None = None, fresh: Iterable[str] = ()
    ) -> Prediction:
        """The posterior predictive distribution at x. A DataFrame's columns are matched by name.

        Args:
            x: Inputs like those of the fit. If it had none: a number of new rows, or None for the
                training rows.
            draws: An index into `Result.draws`, to use those alone: `slice(100)` for the first
                hundred, a list, or one integer for one draw.
            site: Which observed site to predict, if there are several.
            fresh: Latent sites to draw anew from their priors, as for groups that training never
                saw. Independent latents for each row always are, unless x is the training x. In a
                series, the observed site's name makes x a separate series, and not a continuation.
        """
        return self._predict(x, draws, site, fresh)

    def _predict(
        self, x: Any, draws: Any = None, site: str | None = None, fresh: Any = (), y: Any = None
    ) -> Prediction:
        points, weights = self._points, self._outcome.weights
        if draws is not None:
            points, weights = take(points, picked(self._drawn, draws)), None
        return predict_site(self._site(site), points, weights, x, fresh, y)

    def _site(self, site: str | None) -> Site:
        if site not in self._sites:
            self._sites[site] = find_site(self._target, self._encoding, site)
        for name in self._target.program.likelihood_factors:
            warn(f"Site {name!r} is a factor of the likelihood, which predictions leave out.")
        for name in self._target.program.undrawn[:1]:
            warn(f"Site {name!r} has no posterior draws, so predictions take it from its prior.")
        return self._sites[site]

    def function(self, *, draws: Any = None, site: str | None = None) -> MeanFunction:
        """A pure JAX function, from inputs to the mean of y under each draw, in your units.

        It takes numbers of shape (rows, inputs), with the columns in their training order, or a
        DataFrame, whose columns are matched by name. It gives an array of shape (draws, rows), with
        a last axis for several outputs or classes. It works under `jit`,
        `grad` and `vmap`, and inside another NumPyro model. It is also a pytree, so code that takes
        it as an argument is not compiled again for a new fit to about as many rows. The arguments
        are as for `predict`.

        Raises:
            ValueError: If x had categories or dates, or if the model ties its rows together or
                draws random numbers to predict.
        """
        member = self._member(picked(np.arange(len(self._drawn)), draws), site)
        return MeanFunction(
            (member,), np.arange(count_rows(member.points)), column_names(self._encoding.x)
        )

    def _member(self, draws: np.ndarray, site: str | None) -> Member:
        return member_of(self._site(site), take(self._points, self._drawn[draws]))

    def score(
        self,
        x: Any,
        y: Any,
        *,
        draws: Any = None,
        site: str | None = None,
        fresh: Iterable[str] = (),
    ) -> dict[str, float]:
        """Score the predictions at x against y. The other arguments are as for `predict`.

        Entries that are masked or missing are left out. With `site`, y may be whole, or its part.
        In an autoregressive series, each row is scored given the rows before it. Censored rows are
        left out of `mse`.

        Returns:
            `log_density`, the mean log predictive density of a row. For regression also `mse`;
            `mse_error`, each prediction's `epistemic_std` propagated to the `mse`, as in Javid et
            al. (2020); and `coverage_90`, the share of y inside the 90% interval. For classes,
            `accuracy`; `cross_entropy`; `brier`, summed over the classes; and `ece`, the expected
            calibration error of the top class in ten equal bins.
        """
        pairing.require_same_order(x, y)
        rows = frames.inputs_for(x, y)
        return scores.score(self._predict(rows, draws, site, fresh, y), y)

    def importance(self, x: Any = None) -> pd.DataFrame:
        """A table of how much each input matters, the largest first, under any model and prior.

        An input's `importance` is the sd of one network's mean as that input alone varies over its
        values: the root of its total Sobol effect (Jansen 1999), in y's units, or in probability.
        With several columns of y, it is the rms over them, each in units of its own sd.
        `lower` and `upper` hold 90% of the posterior, and `share` is its part of their squares.
        Shuffling one of two correlated inputs makes rows unlike any in the data, so read their
        figures together. An input whose effect is merely uncertain has some importance too.

        Args:
            x: The rows to average over. By default the training rows.
        """
        return importance.importance(partial(self._predict, fresh=None), self._parts, x)

    def partial_dependence(
        self, column: Any, *, x: Any = None, grid: Any = None, prob: float = 0.9
    ) -> pd.DataFrame:
        """The mean prediction over the rows, as one input is set to each value (Friedman 2001).

        The table is indexed by the value, after any output or class. It has the posterior `mean`,
        and the `lower` and `upper` ends of a central credible interval at each value. Where inputs
        are correlated, some of the rows that it averages over are unlike any in the data.

        Args:
            column: The input's name, or its number if the columns have no names.
            x: The rows to average over, of which up to 500 are used. By default the training rows.
            grid: The values. By default a category's levels, or 25 across the input's range.
            prob: The interval's probability.
        """
        predict = partial(self._predict, fresh=None)
        return dependence.partial_dependence(predict, self._parts, column, x, grid, prob)

    def retemper(self, temperature: Temperature | float) -> "Result":
        """Reweigh a nested run to another likelihood temperature, with no new sampling.

        Here a bare number is the likelihood's temperature alone: the prior's cannot change.
        A run covers every temperature above its own, and little below it.

        Warns:
            SamplingWarning: If too few points carry the weight, the run stopped too early, or
                modes were estimated apart from it. Reweighting leaves those out.
        """
        if not isinstance(temperature, Temperature):
            temperature = dataclasses.replace(self.temperature, likelihood=temperature)
        if temperature.prior != self.temperature.prior:
            raise ValueError(
                f"Reweighting cannot change the prior temperature from {self.temperature.prior:g} "
                f"to {temperature.prior:g}. Fit again at that temperature."
            )
        contours = self._parts.contours().tempered(
            self.temperature.likelihood / temperature.likelihood
        )
        outcome, target = reweigh(self._outcome, contours), self._target.at(temperature)
        return warn_if_failed(Result(outcome, target, self._encoding, self.backend, self.seed))

    def to_arviz(self, *, log_likelihood: bool = True, predictive: bool = True) -> Any:
        """The run as ArviZ data: `InferenceData` under ArviZ 0.23, and a `DataTree` under 1.x.

        A nested or SMC run becomes one chain of resampled draws, whose R-hat and effective size
        mean nothing. A slash in a site's name becomes a full stop.

        Args:
            log_likelihood: Add each training row's, untempered and in your units, for `loo`. It
                takes 8 bytes for each draw and row.
            predictive: Add draws from the prior, and replicas of the data under it and under the
                posterior. Huge models, and those with dropout, batch norm or convolutions, have
                none.
        """
        require_flag("log_likelihood", log_likelihood)
        require_flag("predictive", predictive)
        self._parts.require_data("to_arviz")
        attributes: dict[str, Any] = {
            "backend": repr(self.backend),
            "likelihood_temperature": self.temperature.likelihood,
            "prior_temperature": self.temperature.prior,
            "verdict": self._verdict,
        }
        if self.log_evidence is not None:
            attributes["log_evidence"] = self.log_evidence
            attributes["log_evidence_error"] = self.log_evidence_error
        return to_arviz(
            self._parts, self.draws, self._drawn, attributes, log_likelihood, predictive
        )

    def to_anesthetic(self) -> Any:
        """A nested run as `anesthetic.NestedSamples`, whose `logZ(n).mean()` is log Z.

        Warns:
            SamplingWarning: If modes were estimated apart from the run. The export lacks them.
        """
        contours = self._parts.contours().tempered(1.0, self._parts.log_jacobian)
        if has_added_modes(self._outcome):
            warn(
                "Some modes were estimated apart from the nested run, so this export lacks them. "
                "Take the evidence from log_evidence, and the posterior from weighted.",
                SamplingWarning,
            )
        return to_anesthetic(own_points(self._outcome), contours)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        num_draws: int | None = None,
        training_data: bool = True,
    ) -> None:
        """Write the result to one file that `load` reads.

        A file already at `path` is replaced in one step, and survives if the writing fails.

        Args:
            path: The file.
            num_draws: Keep at most this many draws, and equally many from each chain. The file is
                then smaller, and predicts sooner. The evidence and the verdict stay as they are.
            training_data: If false, keep only the columns' summaries, such as their means and the
                names of their levels. The result still predicts, but cannot be sampled further. It
                is not anonymous: a rare level, or a quantile, can be a single row's value.
        """
        parts = sharing.reduced(self._parts, self._drawn, num_draws, training_data)
        storage.write(archive.as_path(path), parts)

    def __repr__(self) -> str:
        lines = [f"Result of {self.backend!r}", f"  dimension     {self.dimension}"]
        if (temperature := self.temperature) != Temperature():
            lines.append(
                f"  temperature   likelihood {temperature.likelihood:g}, "
                f"prior {temperature.prior:g}"
            )
        if self.log_evidence is not None:
            lines.append(f"  log evidence  {self.log_evidence:.2f} ± {self.log_evidence_error:.2f}")
        if bounds := self.log_evidence_bounds:
            lines[-1] += ", between {:.2f} and {:.2f}".format(*bounds)
        lines.append("  verdict       " + self._verdict.replace("\n", "\n" + " " * 16))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'

    @cached_property
    def _points(self) -> dict[str, np.ndarray]:
        return with_discrete(self._target, self._outcome.points, self.seed)

    @cached_property
    def _drawn(self) -> np.ndarray:
        """The points that make up `draws`."""
        if self._outcome.weights is None:
            return np.arange(len(self._outcome.log_likelihood))
        return _resample(self._outcome.weights, self.seed)

    @property
    def _verdict(self) -> str:
        scope = " on its predictions; the draws are biased" * traits_of(self.backend).is_biased
        return self.diagnose().failures or f"passed every check{scope}"

    @property
    def _parts(self) -> Parts:
        return Parts(self._outcome, self._target, self._encoding, self.backend, self.seed)


def picked(rows: np.ndarray, draws: Any) -> np.ndarray:
    """The rows that a user's `draws` picks."""
    try:
        chosen = rows if draws is None else np.ravel(rows[draws])
    except IndexError as error:
        raise IndexError(
            f"draws must be an index into the {len(rows)} draws, such as slice(10), not {draws!r}."
        ) from error
    if not len(chosen):
        raise ValueError(f"draws picks none of the {len(rows)} draws.")
    return chosen


def parts_of(result: Result) -> Parts:
    """The inside of a result."""
    return result._parts


def advice_on(result: Result) -> str | None:
    """What its network has to say of a fit, apart from the verdict on the sampler."""
    outcome, target = result._outcome, result._target
    if (advice := conventions_of(target.program.source).advice) is None:
        return None
    small = {name: values for name, values in outcome.points.items() if values.ndim <= 2}
    means = {name: np.average(values, 0, outcome.weights) for name, values in small.items()}
    num_rows = len(target.x) if target.row_weights is None else np.sum(target.row_weights)
    return advice(means, num_rows / target.temperature.likelihood)


def warn_if_failed(result: Result) -> Result:
    """Pass a result on, and warn of any check that it failed."""
    if failures := result.diagnose().failures:
        warn(failures, SamplingWarning)
    return result


def _resample(weights: np.ndarray, seed: int) -> np.ndarray:
    """Systematic resampling, shuffled so that any part of the draws is a fair sample too."""
    rng = np.random.default_rng(seed)
    count = int(np.clip(effective_size(weights), *_DRAWS))
    return rng.permutation(population.resample(weights, count, rng))
