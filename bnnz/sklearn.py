"""Bayesian neural networks as scikit-learn estimators, for pipelines and cross-validation."""

import copy
import datetime
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

from bnnz._backends.base import Backend
from bnnz._core.errors import each_warning_once, needing_extra, require_flag
from bnnz._core.temperature import Temperature
from bnnz._networks.likelihoods import Classification, Regression
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import HierarchicalPrior, Prior
from bnnz._results.prediction import Prediction
from bnnz._running.fit import fit
from bnnz._tables import arrays, frames, pairing
from bnnz._tables.reading import Targets

with needing_extra("sklearn", "bnnz.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.utils import check_consistent_length, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

    from bnnz._studies.automatic.fitting import fit_table


__all__ = ["AutoBNNClassifier", "AutoBNNRegressor", "BNNClassifier", "BNNRegressor"]


class _Paired:
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return scikit-learn's score: R squared for a regressor, or accuracy for a classifier."""
        pairing.require_same_order(X, y)
        return super().score(X, y, sample_weight)  # type: ignore[misc]


class _Estimator(BaseEstimator):
    random_state: int | np.random.RandomState | None
    result_: Any

    def predict_interval(self, X: Any, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the central interval `(lower, upper)` that has posterior probability `prob`.

        For a regressor it is the predictive interval of y. For a classifier it is the credible
        interval of each class's probability.
        """
        return self._prediction(X).interval(prob)

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior. A run that fails a check gives a `SamplingWarning`.

        If the fit raises an error, the estimator is left unchanged.
        """
        return self._fit_a_copy(X, y, None)

    def _fit_a_copy(self, X: Any, y: Any, weights: Any) -> Self:
        state: Any = self.random_state
        seed = state if isinstance(state, Integral) else check_random_state(state).randint(2**31)
        fitted = copy.copy(self)
        with each_warning_once():
            pairing.require_same_order(X, y)
            for table in (X, y):
                pairing.require_same_index("sample_weight", weights, table)
            fitted._fit(X, frames.as_pandas(y), weights, int(seed))
        self.__dict__ = fitted.__dict__
        return self

    def _fit(self, x: Any, y: Any, weights: Any, seed: int) -> None:
        raise NotImplementedError

    def _sample(self, x: Any, y: Any, weights: Any, are_labels: bool, seed: int) -> Any:
        raise NotImplementedError

    def _prediction(self, x: Any) -> Prediction:
        check_is_fitted(self, "result_")
        return self.result_.predict(self._inputs(x, reset=False))

    def _inputs(self, x: Any, reset: bool) -> Any:
        """Validate X. A frame is left to bnnz's checks, which name a fault's column and row."""
        x, allow_nan = frames.as_pandas(x), self.__sklearn_tags__().input_tags.allow_nan
        if isinstance(x, pd.DataFrame):
            return validate_data(self, x, reset=reset, skip_check_array=True)
        if allow_nan and _holds_labels_or_dates(x):
            array = np.asarray(x, object)
            return validate_data(self, array, reset=reset, dtype=None, ensure_all_finite=False)
        finite = "allow-nan" if allow_nan else True
        return validate_data(self, x, reset=reset, ensure_all_finite=finite)

    def _checked(self, x: Any, y: Any, **options: Any) -> tuple[Any, np.ndarray]:
        if isinstance(y, pd.Series):
            arrays.refuse_missing("y", y)
        y = validate_data(self, y=y, **options)
        check_consistent_length(x := self._inputs(x, reset=True), y)
        return x, y


def _holds_labels_or_dates(x: Any) -> bool:
    is_mixed = isinstance(x, list) or getattr(x, "dtype", np.dtype(float)).kind in "OU"
    kinds = str | datetime.date | datetime.time
    return is_mixed and any(isinstance(value, kinds) for value in np.asarray(x, object).flat)


class _Chosen(_Estimator):
    def __init__(
        self,
        hidden: Sequence[int] = (4,),
        *,
        activation: str = "tanh",
        prior: Prior | None = None,
        backend: Backend | str = "smc",
        temperature: Temperature | float = 1.0,
        random_state: int | np.random.RandomState | None = 0,
        progress: bool = False,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.prior = prior
        self.backend = backend
        self.temperature = temperature
        self.random_state = random_state
        self.progress = progress

    def _sample(self, x: Any, y: Any, weights: Any, are_labels: bool, seed: int) -> Any:
        prior = HierarchicalPrior("layer") if self.prior is None else self.prior
        likelihood = Classification() if are_labels else Regression()
        return fit(
            MLP(self.hidden, activation=self.activation, prior=prior, likelihood=likelihood),
            x,
            y,
            backend=self.backend,
            temperature=self.temperature,
            seed=seed,
            progress=self.progress,
        )


class _Automatic(_Estimator):
    def __init__(
        self,
        *,
        effort: float = 1.0,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        progress: bool = False,
    ) -> None:
        self.effort = effort
        self.warm_start = warm_start
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Sample the posterior. Predictions that fail a check give a `SamplingWarning`.

        If the fit raises an error, the estimator is left unchanged.

        Args:
            X, y: The table and its targets. Rows that are exact copies of others are used once.
            sample_weight: The relative importance of the rows. The weights are rescaled to sum to
                the effective number of rows. The exception is a frequency table, whose columns are
                all discrete and whose rows are distinct: whole-number weights are then treated as
                counts.
        """
        return self._fit_a_copy(X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _sample(self, x: Any, y: Any, weights: Any, are_labels: bool, seed: int) -> Any:
        require_flag("warm_start", self.warm_start)
        self._fitted = fit_table(
            x,
            y,
            weights,
            are_labels,
            effort=self.effort,
            seed=seed,
            progress=self.progress,
            earlier=getattr(self, "_fitted", None) if self.warm_start else None,
        )
        return self._fitted.ensemble


class _Regressor(_Paired, MultiOutputMixin, RegressorMixin, _Estimator):
    def _fit(self, x: Any, y: Any, weights: Any, seed: int) -> None:
        if isinstance(y, pd.Series) and len(y) and Targets(y).holds_text:
            other = "Auto" * isinstance(self, _Automatic) + "BNNClassifier"
            raise ValueError(f"y holds text, such as {y.iloc[0]!r}. For class labels, use {other}.")
        if isinstance(y, pd.DataFrame | np.ndarray) and y.ndim == 2 and y.shape[1] > 1:
            x = self._inputs(x, reset=True)  # y keeps its names, and may have missing entries
        else:
            y = arrays.as_numbers("y", y) if isinstance(y, pd.Series) else y
            x, y = self._checked(x, y, y_numeric=True, multi_output=True)
        self.result_ = self._sample(x, y, weights, False, seed)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean, and with `return_std` also the predictive sd of y.

        The standard deviation includes the observation noise.
        """
        prediction = self._prediction(X)
        return (prediction.mean, prediction.std) if return_std else prediction.mean


class _Classifier(_Paired, ClassifierMixin, _Estimator):
    def _fit(self, x: Any, y: Any, weights: Any, seed: int) -> None:
        if isinstance(y, pd.Series):
            arrays.as_labels("y", y)
        x, y = self._checked(x, y)
        check_classification_targets(y)
        self.result_ = self._sample(x, y, weights, True, seed)
        self.classes_ = np.unique(y if weights is None else y[np.ravel(weights) != 0])

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label for each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any, return_std: bool = False) -> Any:
        """Return the probabilities of `classes_`, and with `return_std` their posterior sds."""
        prediction = self._prediction(X)
        mean = prediction.mean / prediction.mean.sum(axis=1, keepdims=True)  # to float64's digits
        return (mean, prediction.epistemic_std) if return_std else mean


class BNNRegressor(_Regressor, _Chosen):
    """A scikit-learn regressor that fits a Bayesian `MLP` with normal noise of unknown scale.

    It standardises X and y itself.

    Args:
        hidden, activation: As for `MLP`.
        prior: As for `MLP`. None means `HierarchicalPrior("layer")`.
        backend, temperature, progress: As for `fit`.
        random_state: An integer seed. With a `RandomState` or None, the seed is drawn at random, as
            usual in scikit-learn.

    Attributes:
        result_: The `Result` of the fit, with the checks, the draws and any estimate of the
            evidence.
    """


class BNNClassifier(_Classifier, _Chosen):
    """A scikit-learn classifier that fits a Bayesian `MLP` with a softmax likelihood.

    The arguments are the same as for `BNNRegressor`.

    Attributes:
        result_: The `Result` of the fit, with the checks, the draws and any estimate of the
            evidence.
        classes_: The labels, sorted.
    """


class AutoBNNRegressor(_Regressor, _Automatic):
    """A Bayesian neural network regressor for tabular data that chooses its own settings.

    X may hold numbers, categories, text, dates and missing values. The estimator standardises X and
    y itself. It samples one network with a `MixtureDensity` likelihood, which models y on the log
    scale or includes a point mass if the data call for that.

    A pilot run holds out each quarter of the rows in turn, to choose how the chains start and to
    check the predictions. The chains then continue on all the rows. Before the fit, tied values of
    y are spread over the interval that rounds to them, and `result_` holds this modified y.

    Save the estimator with `pickle`, or use `result_.save` for a file that any later release can
    read.

    Args:
        effort: A multiplier on the length of the chains, and so on the running time.
        warm_start: Whether `fit`, when called again on the same data, continues the chains of the
            last fit. `effort` sets the length of the continuation, and the new draws replace the
            old ones. On any other data the fit starts afresh.
        random_state: An integer seed. With a `RandomState` or None, the seed is drawn at random, as
            usual in scikit-learn.
        progress: Show progress bars.

    Attributes:
        result_: The fitted `Ensemble`, which can predict, score, rank the inputs and report the
            checks.
    """


class AutoBNNClassifier(_Classifier, _Automatic):
    """A Bayesian neural network classifier for tabular data that chooses its own settings.

    It works like `AutoBNNRegressor` and takes the same arguments, but has a softmax likelihood.

    Attributes:
        result_: The fitted `Ensemble`.
        classes_: The labels, sorted.
    """
