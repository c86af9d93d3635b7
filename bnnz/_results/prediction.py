"""The posterior predictive distribution, in the user's units."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bnnz._core.errors import require_count, require_flag, require_fraction, require_seed
from bnnz._core.memory import require_memory
from bnnz._results import information, quantiles
from bnnz._results.blend import Blend
from bnnz._results.calibrated import Sharpened, Stretched
from bnnz._results.mixture import Mixture
from bnnz._tables import pairing
from bnnz._tables.encoding import Numbers
from bnnz._tables.labels import Labels

_FALLBACK_DRAWS = 4000
# the maximum number of cached distributions, counted as entries of y times points
_MOST_KEPT = 2**19


class Rows(NamedTuple):
    """What a prediction knows about its rows.

    `index` is the pandas index of x. `masks` has one function per model, which finds the entries of
    y that are scored. `pick` extracts one site's targets from a y that covers several sites. If the
    model needs y for scoring, as a series does, `given` predicts each row given the earlier rows of
    y.
    """

    index: Any = None
    masks: tuple[Callable[[Any], np.ndarray | None], ...] = ()
    pick: Callable[[Any], Any] = lambda y: y
    given: Callable[[Any], "Prediction"] | None = None


class Prediction:
    """The posterior predictive distribution of y at some inputs. See `Result.predict`.

    Arrays have one row per row of x, and one column per output if there are several. In
    classification, `mean`, `std`, `epistemic_std` and `interval` have one column for each of
    `classes`.
    """

    def __init__(
        self,
        mixture: Mixture | Blend | Stretched | Sharpened,
        encoding: Numbers | Labels,
        rows: Rows,
    ) -> None:
        self._mixture, self._encoding, self._rows = mixture, encoding, rows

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
        """The predictive standard deviation of y with its noise, or of each class indicator."""
        return self._decode_spread(np.sqrt(self._moments[1] + self._moments[2]))

    @property
    def epistemic_std(self) -> np.ndarray:
        """The posterior standard deviation of the mean of y, which excludes the noise."""
        return self._decode_spread(np.sqrt(self._moments[1]))

    @property
    def entropy(self) -> np.ndarray:
        """Each row's total uncertainty: the entropy of its predictive distribution, in nats.

        For a real-valued y it is the differential entropy, in your units. It is exact for classes,
        and computed by quadrature for one output with a smooth density. Otherwise it is a Monte
        Carlo estimate from 2,000 draws.
        """
        return self._information[0]

    @property
    def mutual_information(self) -> np.ndarray:
        """The mutual information between each row's y and the model's parameters, in nats.

        It is the part of `entropy` that is not due to noise, and is the score used in Bayesian
        active learning by disagreement (Houlsby et al. 2011). It cannot exceed the log of the
        number of draws. If a prediction averages over a missing input or a newly drawn latent, it
        includes the information about those too.
        """
        return self._information[1]

    def interval(self, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the central predictive interval `(lower, upper)` of probability `prob`.

        The ends are quantiles of the predictive distribution of y. In classification they are
        posterior quantiles of the class probabilities. If the likelihood has no `cdf` method, they
        are estimated from 4,000 draws.
        """
        require_fraction("prob", prob)
        levels = ((1 - prob) / 2, (1 + prob) / 2)
        if self.classes is not None:
            lower, upper = self._by_parts(lambda part: quantiles.of_probabilities(part, levels))
            return lower, upper
        try:
            lower, upper = self._by_parts(
                lambda part: quantiles.of_values(part, levels, self._has_point_mass)
            )
        except NotImplementedError:
            draws = self._mixture.sample(_FALLBACK_DRAWS, 0)
            lower, upper = np.quantile(draws, levels, axis=0, method="inverted_cdf")
        return self._decode(lower), self._decode(upper)

    def log_prob(self, y: Any) -> np.ndarray:
        """Return the log predictive density, or log probability, of each row of y.

        Masked or missing entries are left out, so a row with no observed entry gets 0. In an
        autoregressive series, each row's density is conditional on the rows before it.
        """
        pairing.check_pairing(self._rows.index, y, refuses=False)
        return self._given(y)._log_prob(y, self._seen(y))

    def sample(self, n: int, seed: int = 0, *, noise: bool = True) -> np.ndarray:
        """Return `n` draws of y or of the class labels, along a new leading axis.

        Each draw is joint over the rows. With `noise=False`, each draw is instead the mean of y, or
        the class probabilities, under one posterior draw of the parameters.
        """
        require_flag("noise", noise)
        require_count("n", n)
        require_seed(seed)
        require_memory({"n": n * (8 * math.prod(self._mixture.shape) + 16)})
        draws = self._mixture.sample(n, seed, noise)
        return self._decode(draws) if self.classes is None or not noise else self.classes[draws]

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", classes {self.classes.tolist()}"
        return f"<Prediction for {self._mixture.shape[0]} rows{classes}>"

    def _given(self, y: Any) -> "Prediction":
        return self._rows.given(y) if self._rows.given else self

    def _log_prob(self, y: Any, seen: np.ndarray | None) -> np.ndarray:
        targets = self._encoding.encode(self._rows.pick(y))
        counted = self._encoding.is_continuous(targets) * (1.0 if seen is None else seen)
        return self._mixture.log_prob(targets, seen) + self._encoding.log_jacobians(counted)

    def _cdf(self, targets: np.ndarray) -> np.ndarray:
        assert not isinstance(self._mixture, Sharpened)
        return self._mixture.cdf(targets)[0]

    @property
    def _has_point_mass(self) -> bool:
        return isinstance(self._encoding, Numbers) and self._encoding.point_masses is not None

    def _seen(self, y: Any) -> np.ndarray | None:
        """Check y, and find the entries that no model's mask hides. None means all."""
        targets = self._encoding.encode(self._rows.pick(y))
        pairing.require_equal_rows(self._mixture.shape[0], len(targets))
        masks = [mask for find in self._rows.masks if (mask := find(y)) is not None]
        masks += [~is_missing] if (is_missing := np.isnan(targets)).any() else []
        seen = np.all(masks, axis=0) if masks else None
        if isinstance(self._encoding, Labels) and self._encoding.has_fillers:
            shown = targets if seen is None else np.where(seen, targets, 0)
            Labels(self._encoding.classes).encode(shown)  # raises for a label that is no class
        return seen

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._mixture.moments()

    def _decode(self, values: np.ndarray) -> np.ndarray:
        return self._encoding.decode(values) if isinstance(self._encoding, Numbers) else values

    def _decode_spread(self, values: np.ndarray) -> np.ndarray:
        return (
            self._encoding.decode_spread(values) if isinstance(self._encoding, Numbers) else values
        )

    @cached_property
    def _information(self) -> np.ndarray:
        if self.classes is not None:
            return information.of_classes(self._mixture)
        if self._mixture.bounds(np.zeros(self._mixture.shape, np.float32)) is not None:
            raise ValueError(
                "The entropy is not available for a censored y, because it depends on the "
                "censoring."
            )
        return self._by_parts(lambda part: information.of_values(part, self._encoding))

    def _by_parts(self, function: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Apply a function to the rows in parts, and join its results along their second axis.

        This is for functions that make many passes over the points.
        """
        size = max(1, _MOST_KEPT // (self._mixture.num_points * math.prod(self._mixture.shape[1:])))
        return np.hstack([function(part) for part in self._mixture.parts(size)])


def some_means(prediction: Prediction, count: int) -> np.ndarray:
    """The means of `count` equally weighted networks, in the user's units."""
    return prediction._decode(prediction._mixture.some_means(count))


def count_points(prediction: Prediction) -> int:
    """The number of networks that a prediction mixes."""
    return prediction._mixture.num_points


def output_names(prediction: Prediction) -> tuple[Any, ...] | None:
    """The names of y's columns, if it has several with names."""
    return prediction._encoding.columns if isinstance(prediction._encoding, Numbers) else None
