"""The methods beside which the automatic estimators are scored on real tables."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

_FOLDS = KFold(5, shuffle=True, random_state=0)
_KERNEL = stats.t(4)  # a normal kernel would give one surprising row hundreds of nats
_NUM_RESIDUALS = 500


class Forecast(NamedTuple):
    """An equal mixture of distributions, whose locations have the shape (component, row).

    They are those of y, or if there is an `offset`, of log(y + offset).
    """

    family: Any
    location: np.ndarray
    scale: Any
    offset: float | None = None

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        terms = self.family.logpdf(self._standardised(y)) - np.log(self.scale)
        log_jacobian = 0 if self.offset is None else -np.log(y + self.offset)
        return special.logsumexp(terms, axis=0) - np.log(len(terms)) + log_jacobian

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self.family.cdf(self._standardised(y)).mean(axis=0)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        noise = self.family.rvs((8, *self.location.shape), random_state=0)
        found = np.quantile(np.vstack(self.location + self.scale * noise), levels, axis=0)
        return found if self.offset is None else np.exp(found) - self.offset

    @property
    def mean(self) -> np.ndarray:
        """On the log scale, this is Duan's (1983) smearing estimate."""
        if self.offset is None:
            return self.location.mean(axis=0)
        return np.exp(self.location + self.scale**2 / 2).mean(axis=0) - self.offset

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        value = y if self.offset is None else np.log(y + self.offset)
        return (value - self.location) / self.scale


def catboost(x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> Forecast:
    """CatBoost's defaults, with a conformal predictive distribution from five folds."""
    from catboost import CatBoostRegressor

    x, x_test = _with_text(x), _with_text(x_test)
    model = CatBoostRegressor(**_catboost_settings(x))
    return _conformal(model, x, y, x_test)


def bart(x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> Forecast:
    """Bayesian additive regression trees, by stochtree's defaults, with 500 draws."""
    from stochtree import BARTModel

    coding, model = _dummies(x).fit(x), BARTModel()
    model.sample(
        coding.transform(x),
        y,
        X_test=coding.transform(x_test),
        num_mcmc=500,
        general_params={"random_seed": 0, "num_threads": 1},
    )
    return Forecast(stats.norm(), model.y_hat_test.T, np.sqrt(model.global_var_samples)[:, None])


def linear(x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> Forecast:
    """Ridge regression, with a conformal predictive distribution from five folds."""
    return _conformal(make_pipeline(_dummies(x), RidgeCV(np.logspace(-3, 4, 15))), x, y, x_test)


def catboost_classes(x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> np.ndarray:
    """The probabilities of the sorted classes, by CatBoost's defaults."""
    from catboost import CatBoostClassifier

    x, x_test = _with_text(x), _with_text(x_test)
    return CatBoostClassifier(**_catboost_settings(x)).fit(x, y).predict_proba(x_test)


def linear_classes(x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> np.ndarray:
    """Likewise, by logistic regression whose penalty is tuned on five folds."""
    model = make_pipeline(_dummies(x), LogisticRegression(max_iter=2000))
    grid = {"logisticregression__C": np.logspace(-3, 3, 13)}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=5)
    return search.fit(x, y).predict_proba(x_test)


def _conformal(model: Any, x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> Forecast:
    """The prediction plus held-out residuals, smoothed with Silverman's bandwidth."""
    residuals = y - cross_val_predict(model, x, y, cv=_FOLDS)
    levels = (np.arange(_NUM_RESIDUALS) + 0.5) / _NUM_RESIDUALS
    bandwidth = 0.9 * min(residuals.std(), stats.iqr(residuals) / 1.34) * len(y) ** -0.2
    location = model.fit(x, y).predict(x_test) + np.quantile(residuals, levels)[:, None]
    return Forecast(_KERNEL, location, bandwidth)


def _text_columns(x: pd.DataFrame) -> list[str]:
    return list(x.select_dtypes(exclude="number"))


def _with_text(x: pd.DataFrame) -> pd.DataFrame:
    return x.assign(**{name: x[name].map(str) for name in _text_columns(x)})


def _catboost_settings(x: pd.DataFrame) -> dict[str, Any]:
    quiet = {"verbose": False, "allow_writing_files": False}
    return {"cat_features": tuple(_text_columns(x)), "thread_count": 1, **quiet}


def _dummies(x: pd.DataFrame) -> Any:
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    dummies = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((dummies, _text_columns(x)), remainder=numbers)
