"""Bayesian neural networks as scikit-learn estimators, for pipelines and cross-validation."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.utils import check_consistent_length, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "bnnz.sklearn needs scikit-learn 1.6 or later: pip install --upgrade scikit-learn"
    ) from error

from bnnz._backends.base import Backend
from bnnz._core import tables
from bnnz._core.columns import has_levels
from bnnz._core.temperature import Temperature
from bnnz._networks.likelihoods import Classification, Regression
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import HierarchicalPrior, Prior
from bnnz._results.prediction import Prediction
from bnnz._running.fit import fit
from bnnz._studies import auto

__all__ = ["AutoBNNClassifier", "AutoBNNRegressor", "BNNClassifier", "BNNRegressor"]


class _Paired:
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """scikit-learn's score: R squared, or the accuracy."""
        tables.require_same_order(X, y)
        return super().score(X, y, sample_weight)  # type: ignore[misc]


class _Estimator(BaseEstimator):
    random_state: int | np.random.RandomState | None
    result_: Any

    def predict_interval(self, X: Any, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval `(lower, upper)` of y, or of each class's probability."""
        return self._prediction(X).interval(prob)

    def _fit(self, x: Any, y: np.ndarray, are_labels: bool) -> Self:
        state: Any = self.random_state
        seed = state if isinstance(state, Integral) else check_random_state(state).randint(2**31)
        self.result_ = self._sample(x, y, are_labels, int(seed))
        return self

    def _sample(self, x: Any, y: np.ndarray, are_labels: bool, seed: int) -> Any:
        raise NotImplementedError

    def _prediction(self, x: Any) -> Prediction:
        check_is_fitted(self, "result_")
        return self.result_.predict(self._inputs(x, reset=False))

    def _inputs(self, x: Any, reset: bool) -> Any:
        """A table of mixed types is left to our own checks, which name a fault's column and row."""
        x, allow_nan = tables.as_pandas(x), self.__sklearn_tags__().input_tags.allow_nan
        if isinstance(x, pd.DataFrame):
            validate_data(self, x, reset=reset, skip_check_array=True)
            if allow_nan or any(has_levels(column) for _, column in x.items()):
                return x
            tables.as_numbers("x", x)
        elif allow_nan and _holds_text(x):
            return validate_data(
                self, np.asarray(x, object), reset=reset, dtype=None, ensure_all_finite=False
            )
        finite = "allow-nan" if allow_nan else True
        array = validate_data(self, x, reset=reset, ensure_all_finite=finite)
        names = getattr(self, "feature_names_in_", None)
        return array if names is None else pd.DataFrame(array, columns=names)

    def _checked(self, x: Any, y: Any, **options: Any) -> tuple[Any, np.ndarray]:
        tables.require_same_order(x, y)
        if isinstance(y := tables.as_pandas(y), pd.Series):
            tables.refuse_missing("y", y.to_numpy())
        y = validate_data(self, y=y, **options)
        check_consistent_length(x := self._inputs(x, reset=True), y)
        return x, y


def _holds_text(x: Any) -> bool:
    is_mixed = isinstance(x, list) or getattr(x, "dtype", np.dtype(float)).kind in "OU"
    return is_mixed and any(isinstance(value, str) for value in np.asarray(x, object).flat)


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

    def _sample(self, x: Any, y: np.ndarray, are_labels: bool, seed: int) -> Any:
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
        random_state: int | np.random.RandomState | None = 0,
        progress: bool = False,
    ) -> None:
        self.effort = effort
        self.random_state = random_state
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _sample(self, x: Any, y: np.ndarray, are_labels: bool, seed: int) -> Any:
        likelihood = Classification() if are_labels else auto.NOISE
        return auto.fit_table(x, y, likelihood, self.effort, seed, self.progress)


class _Regressor(_Paired, MultiOutputMixin, RegressorMixin, _Estimator):
    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior. A run that fails a check gives a `SamplingWarning`."""
        if isinstance(y := tables.as_pandas(y), pd.Series) and not pd.api.types.is_numeric_dtype(
            y.infer_objects()
        ):
            other = "Auto" * isinstance(self, _Automatic) + "BNNClassifier"
            raise ValueError(f"y has the dtype {y.dtype}. For class labels, use {other}.")
        if not (isinstance(y, pd.DataFrame | np.ndarray) and y.ndim == 2 and y.shape[1] > 1):
            return self._fit(*self._checked(X, y, y_numeric=True, multi_output=True), False)
        tables.require_same_order(X, y)  # scikit-learn would refuse a gap among several targets
        return self._fit(self._inputs(X, reset=True), tables.as_targets(y), are_labels=False)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and with `return_std` also the sd of y, noise included."""
        prediction = self._prediction(X)
        return (prediction.mean, prediction.std) if return_std else prediction.mean


class _Classifier(_Paired, ClassifierMixin, _Estimator):
    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior. A run that fails a check gives a `SamplingWarning`."""
        if isinstance(y, pd.Series):
            tables.as_labels("y", y)
        X, y = self._checked(X, y)
        check_classification_targets(y)
        self._fit(X, y, are_labels=True)
        self.classes_ = np.unique(y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any, return_std: bool = False) -> Any:
        """The probabilities of `classes_`, and with `return_std` also their posterior sd."""
        prediction = self._prediction(X)
        mean = prediction.mean / prediction.mean.sum(axis=1, keepdims=True)  # to float64's digits
        return (mean, prediction.epistemic_std) if return_std else mean


class BNNRegressor(_Regressor, _Chosen):
    """An `MLP` with learned normal noise. It whitens X and y itself.

    Args:
        hidden, activation: As for `MLP`.
        prior: Likewise. None is `HierarchicalPrior("layer")`.
        backend, temperature, progress: As for `fit`.
        random_state: The seed; or a `RandomState`, or None, to draw one from.

    Attributes:
        result_: The `Result`, with the verdict, the draws and any evidence.
    """


class BNNClassifier(_Classifier, _Chosen):
    """An `MLP` with a softmax. The arguments are those of `BNNRegressor`.

    Attributes:
        result_: The `Result`, with the verdict, the draws and any evidence.
        classes_: The labels, sorted.
    """


class AutoBNNRegressor(_Regressor, _Automatic):
    """Bayesian networks for a table, with nothing to choose. It whitens X and y itself.

    X may hold numbers, categories, text, dates and gaps. It samples two networks, each with
    Student-t noise that depends on X. Training rows, left out in turn, give their weights and
    calibrate the intervals. A y with many ties gets constant, normal noise. The table's size fixes
    the sampler and its effort. Save it with `pickle`, or for any later release with `result_.save`.

    Args:
        effort: A factor on the sampling, and so on its time.
        random_state: The seed; or a `RandomState`, or None, to draw one from.
        progress: Show progress bars.

    Attributes:
        result_: The `Ensemble`, which predicts, scores, ranks the inputs and holds the verdict.
    """


class AutoBNNClassifier(_Classifier, _Automatic):
    """As `AutoBNNRegressor`, with a softmax, and with a linear model as a third member.

    Attributes:
        result_: The `Ensemble`.
        classes_: The labels, sorted.
    """
