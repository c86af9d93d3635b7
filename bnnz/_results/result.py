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
    """The weighted points of a nested sampling or SMC run.

    They are not equally weighted posterior draws, so every average must use `weights`.
    `log_likelihood` is untempered.
    """

    points: dict[str, np.ndarray]
    weights: np.ndarray
    log_likelihood: np.ndarray


class Result:
    """A model's posterior, and its evidence if the backend estimates it.

    `fit` and `load` return a `Result`.

    Attributes:
        backend: The backend's settings, with any automatic ones filled in.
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
        """The log marginal likelihood, log p(y | x), for y in your units.

        It is None if the backend does not estimate the evidence. At a temperature other than 1, it
        is the log of the expectation of the tempered likelihood under the tempered and normalised
        prior.
        """
        value = self._outcome.log_evidence
        return None if value is None else value + self._parts.log_jacobian

    @property
    def log_evidence_error(self) -> float | None:
        """The standard error of `log_evidence`. It excludes any bias common to all replicates."""
        return self._outcome.log_evidence_error

    @property
    def log_evidence_bounds(self) -> tuple[float, float] | None:
        """Lower and upper bounds on `log_evidence`, from an `SMC` run.

        They come from the forward and the reverse annealing estimates, each moved outward by two
        standard errors. The upper bound assumes that the run missed no mode. This is None for other
        backends, for which `bracket_evidence` computes bounds.
        """
        found = self.diagnostics
        if "lower_log_evidence" not in found:
            return None
        return found["lower_log_evidence"], found["upper_log_evidence"]

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """Equally weighted posterior draws of each site, in the model's units.

        The model's units are standardised if the fit standardised the data. Any batch norm
        statistics are included.
        """
        draws = self._points
        if self._outcome.weights is not None:
            draws = {name: values[self._drawn] for name, values in draws.items()}
        if not self._target.program.deterministic:
            return dict(draws)
        return draws | map_points(Target.derived, self._target, draws)

    @property
    def weighted(self) -> Weighted | None:
        """The `points` of a nested sampling or SMC run, with `weights` and `log_likelihood`.

        It is None if the run's points have no weights.
        """
        if self._outcome.weights is None:
            return None
        tempered = self._outcome.log_likelihood + self._parts.log_jacobian
        log_likelihood = tempered * self.temperature.likelihood
        return Weighted(dict(self._outcome.points), self._outcome.weights, log_likelihood)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The backend's diagnostic statistics, by name. `diagnose` interprets them."""
        return {
            name: value + self._parts.log_jacobian if name.endswith("log_evidence") else value
            for name, value in self._outcome.diagnostics.items()
        }

    def diagnose(self) -> Report:
        """Report whether the run passed its checks.

        The report's `ok` is the verdict. Its `table` has one row per check, with a remedy for each
        check that failed.
        """
        traits = traits_of(self.backend)
        return Report(self._outcome.checks, "run", traits.is_biased or traits.is_point_estimate)

    def predict(
        self, x: Any, *, draws: Any = None, site: str | None = None, fresh: Iterable[str] = ()
    ) -> Prediction:
        """Return the posterior predictive distribution at x.

        Args:
            x: Inputs in the same form as in the fit. A DataFrame's columns are matched by name. If
                the fit had no inputs, pass a number of new rows, or None for the training rows.
            draws: An index into `Result.draws`, to use only those draws. It may be a slice, such as
                `slice(100)` for the first hundred, a list, or one integer.
            site: Which observed site to predict, if there are several.
            fresh: Latent sites to redraw from their priors, for example for groups that were not in
                the training data. Independent per-row latents are always redrawn, unless x is the
                training x. For a series, name the observed site to treat x as a separate series and
                not as a continuation.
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
            warn(f"Site {name!r} has no posterior draws, so predictions draw it from its prior.")
        return self._sites[site]

    def function(self, *, draws: Any = None, site: str | None = None) -> MeanFunction:
        """Return the mean of y under each draw, in your units, as a pure JAX function of x.

        The function takes an array of shape (rows, inputs), with the columns in their training
        order, or a DataFrame, whose columns are matched by name. It returns an array of shape
        (draws, rows), with a further axis if there are several outputs or classes.

        It works under `jit`, `grad` and `vmap`, and inside another NumPyro model. It is also a
        pytree, so code that takes it as an argument is not recompiled for a new fit to a similar
        number of rows. `draws` and `site` are as for `predict`.

        Raises:
            ValueError: If the training x had categories or dates, or if the model has dependent
                rows or draws random numbers to predict.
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

        Masked or missing entries are left out. With `site`, y may be either the whole y or only
        that site's part. In an autoregressive series, each row is scored given the rows before it.
        Censored rows are left out of `mse`.

        Returns:
            A dict. `log_density` is the mean log predictive density per row. Regression adds `mse`,
            the mean squared error; `mse_error`, its uncertainty propagated from each prediction's
            `epistemic_std`, as in Javid et al. (2020); and `coverage_90`, the fraction of y inside
            the 90% interval. Classification adds `accuracy`; `cross_entropy`; `brier`, the Brier
            score summed over the classes; and `ece`, the expected calibration error of the most
            probable class, in ten bins of equal width.
        """
        pairing.require_same_order(x, y)
        rows = frames.inputs_for(x, y)
        return scores.score(self._predict(rows, draws, site, fresh, y), y)

    def importance(self, x: Any = None) -> pd.DataFrame:
        """Return a table of each input's importance, largest first, for any model and prior.

        An input's `importance` is the standard deviation of one network's mean prediction as only
        that input varies. This is the square root of its total Sobol effect (Jansen 1999), in the
        units of y or of probability. If y has several columns, it is the root mean square over
        them, each in units of its own standard deviation.

        `lower` and `upper` are the ends of a 90% credible interval. `share` is the input's fraction
        of the sum of the squared importances.

        The estimate shuffles one input at a time. For correlated inputs this makes rows unlike any
        in the data, so interpret their figures together. An input whose effect is merely uncertain
        also has some importance.

        Args:
            x: The rows to average over. By default these are the training rows.
        """
        return importance.importance(partial(self._predict, fresh=None), self._parts, x)

    def partial_dependence(
        self, column: Any, *, x: Any = None, grid: Any = None, prob: float = 0.9
    ) -> pd.DataFrame:
        """Return the partial dependence of the mean prediction on one input (Friedman 2001).

        This is the prediction averaged over the rows, with that input set to each value of a grid.
        The table is indexed by the value, and first by the output or class if there are several.
        Its columns are the posterior `mean`, and the `lower` and `upper` ends of a central credible
        interval. If inputs are correlated, some of the averaged rows are unlike any in the data.

        Args:
            column: The input's name, or its number if the columns have no names.
            x: The rows to average over, of which up to 500 are used. By default these are the
                training rows.
            grid: The values of the input. By default these are a categorical input's levels, or up
                to 25 values across a numeric input's range.
            prob: The probability of the credible interval.
        """
        predict = partial(self._predict, fresh=None)
        return dependence.partial_dependence(predict, self._parts, column, x, grid, prob)

    def retemper(self, temperature: Temperature | float) -> "Result":
        """Reweight a nested sampling run to another likelihood temperature, without sampling.

        Here a plain number sets only the likelihood temperature, because the prior temperature
        cannot change. Reweighting works for any temperature above that of the run, but only for
        temperatures slightly below it.

        Warns:
            SamplingWarning: If the weight falls on too few points, if the run stopped too early, or
                if some modes were estimated separately from the nested run. Reweighting leaves
                those modes out.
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
        """Export the run to ArviZ: `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

        A nested sampling or SMC run becomes one chain of resampled draws, so its R-hat and
        effective sample size are meaningless. A slash in a site's name becomes a full stop.

        Args:
            log_likelihood: Include each training row's log-likelihood, untempered and in your
                units, for `loo`. This takes 8 bytes for each draw and row.
            predictive: Include prior draws, and prior and posterior predictive draws of the data.
                They are omitted for very large models, and for models with dropout, batch norm or
                convolutions.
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
        """Export a nested sampling run as `anesthetic.NestedSamples`.

        The export's `logZ(n).mean()` is the log evidence.

        Warns:
            SamplingWarning: If some modes were estimated separately from the nested run. The export
                omits them.
        """
        contours = self._parts.contours().tempered(1.0, self._parts.log_jacobian)
        if has_added_modes(self._outcome):
            warn(
                "Some modes were estimated separately from the nested run, so this export lacks "
                "them. Use Result.log_evidence for the evidence, and Result.weighted for the "
                "posterior.",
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

        An existing file at `path` is replaced atomically, so it survives if the writing fails.

        Args:
            path: The file to write.
            num_draws: Keep at most this many draws, equally many from each chain. The file is then
                smaller, and its predictions are faster. The evidence and the verdict are unchanged.
            training_data: If False, keep only summaries of the columns, such as their means and the
                names of their levels. The result can still predict, but cannot be sampled further.
                This does not anonymise the data: a rare level or a quantile can be a single row's
                value.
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
        """The indices of the points that make up `draws`."""
        if self._outcome.weights is None:
            return np.arange(len(self._outcome.log_likelihood))
        return _resample(self._outcome.weights, self.seed)

    @property
    def _verdict(self) -> str:
        limit = " of its predictions (the draws of parameters are biased; use HMC for those)"
        scope = limit if traits_of(self.backend).is_biased else ""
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
        raise ValueError(f"draws selects none of the {len(rows)} draws.")
    return chosen


def parts_of(result: Result) -> Parts:
    """The internal parts of a result."""
    return result._parts


def advice_on(result: Result) -> str | None:
    """Any warning from the network about the fit, separate from the sampler's checks."""
    outcome, target = result._outcome, result._target
    if (advice := conventions_of(target.program.source).advice) is None:
        return None
    small = {name: values for name, values in outcome.points.items() if values.ndim <= 2}
    means = {name: np.average(values, 0, outcome.weights) for name, values in small.items()}
    num_rows = len(target.x) if target.row_weights is None else np.sum(target.row_weights)
    return advice(means, num_rows / target.temperature.likelihood)


def warn_if_failed(result: Result) -> Result:
    """Warn of any check that the result failed, and return the result."""
    if failures := result.diagnose().failures:
        warn(failures, SamplingWarning)
    return result


def _resample(weights: np.ndarray, seed: int) -> np.ndarray:
    """Systematic resampling, shuffled so that any part of the draws is a fair sample too."""
    rng = np.random.default_rng(seed)
    count = int(np.clip(effective_size(weights), *_DRAWS))
    return rng.permutation(population.resample(weights, count, rng))
