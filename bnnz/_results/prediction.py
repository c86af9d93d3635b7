"""The posterior predictive distribution, in the user's units."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import elementwise

from bnnz._core import tables
from bnnz._core.encoding import Labels, Numbers
from bnnz._core.errors import require_count, require_fraction, require_seed
from bnnz._results.mixture import Mixture

_FALLBACK_DRAWS = 4000


class Prediction:
    """The distribution of y at some inputs: a mixture over the posterior. See `Result.predict`.

    Arrays have one row per input, and one column per output if there are several. For classes,
    `mean`, `std`, `epistemic_std` and `interval` have one column for each of `classes`.
    """

    def __init__(self, mixture: Mixture, encoding: Numbers | Labels) -> None:
        self._mixture, self._encoding = mixture, encoding

    @property
    def classes(self) -> np.ndarray | None:
        """The class labels in column order, or None for regression."""
        return self._encoding.classes if isinstance(self._encoding, Labels) else None

    @property
    def mean(self) -> np.ndarray:
        """The predictive mean, or the class probabilities."""
        return self._decode(self._moments[0])

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of y, noise included, or of each class's 0/1 indicator."""
        return self._decode_spread(np.sqrt(self._moments[1] + self._moments[2]))

    @property
    def epistemic_std(self) -> np.ndarray:
        """The posterior standard deviation of the mean, which leaves out the noise."""
        return self._decode_spread(np.sqrt(self._moments[1]))

    def interval(self, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval `(lower, upper)` that holds y with probability `prob`.

        The ends are the mixture's quantiles; for classes, those of the class probabilities. A
        likelihood with no `cdf` method has them estimated from 4,000 draws.
        """
        require_fraction("prob", prob)
        levels = ((1 - prob) / 2, (1 + prob) / 2)
        try:
            lower, upper = (self._quantile(level) for level in levels)
        except NotImplementedError:
            draws = self._mixture.sample(_FALLBACK_DRAWS, 0)
            lower, upper = np.quantile(draws, levels, axis=0, method="inverted_cdf")
        return self._decode(lower), self._decode(upper)

    def log_prob(self, y: Any) -> np.ndarray:
        """The log predictive density, or probability, of each row of y."""
        targets = self._encoding.encode(y)
        tables.require_equal_rows(self._mixture.shape[0], len(targets))
        return self._mixture.log_prob(targets) + self._encoding.log_jacobian

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """`n` draws of y or of the labels, on a new leading axis. Each is joint over the rows."""
        require_count("n", n)
        require_seed(seed)
        draws = self._mixture.sample(n, seed)
        return self._decode(draws) if self.classes is None else self.classes[draws]

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", classes {self.classes.tolist()}"
        return f"<Prediction for {self._mixture.shape[0]} rows{classes}>"

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._mixture.moments()

    def _decode(self, values: np.ndarray) -> np.ndarray:
        return self._encoding.decode(values) if isinstance(self._encoding, Numbers) else values

    def _decode_spread(self, values: np.ndarray) -> np.ndarray:
        return (
            self._encoding.decode_spread(values) if isinstance(self._encoding, Numbers) else values
        )

    def _quantile(self, level: float) -> np.ndarray:
        """Solve cdf = level in every entry at once, in units of the standard deviation."""
        mean, between, within = self._moments
        centre = np.nan_to_num(mean, posinf=0.0, neginf=0.0)
        spread = np.sqrt(between + within) + 1e-6 * np.abs(centre) + 1e-30
        spread = np.where(np.isfinite(spread), spread, 1.0)
        entries = np.arange(mean.size)

        def excess(scores: np.ndarray, entries: np.ndarray) -> np.ndarray:
            everywhere = np.zeros(mean.size)
            everywhere[entries] = scores
            cdf = self._mixture.cdf(centre + spread * everywhere.reshape(mean.shape))
            return cdf.ravel()[entries] - level

        # Cantelli's inequality brackets the quantile wherever the variance is finite.
        lower = np.full(mean.size, -1.01 * np.sqrt((1 - level) / level))
        upper = np.full(mean.size, 1.01 * np.sqrt(level / (1 - level)))
        if not np.isfinite(between + within).all():
            for end, sign in ((lower, -1), (upper, 1)):
                while (short := (sign * excess(end, entries) < 0) & (abs(end) < 1e30)).any():
                    end[short] *= 16
        found = elementwise.find_root(
            excess, (lower, upper), args=(entries,), tolerances={"xatol": 1e-4, "fatol": 0.0}
        )
        quantile = centre + spread * found.x.reshape(mean.shape)
        if self.classes is not None:
            return np.clip(quantile, 0.0, 1.0)
        return np.round(quantile) + 0.0 if self._mixture.discrete else quantile
