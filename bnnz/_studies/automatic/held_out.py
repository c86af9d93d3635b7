"""Statistics of the pilot's predictions for its held-out rows."""

from typing import NamedTuple

import numpy as np

from bnnz._results.mixture import Summary


class HeldOut(NamedTuple):
    """The predictions of some rows, with their encoded y and their weights."""

    summary: Summary
    y: np.ndarray
    weights: np.ndarray

    @property
    def has_classes(self) -> bool:
        return self.summary.up_to is None

    @property
    def mean(self) -> np.ndarray:
        """A table with a column for each target, or for each class."""
        return self.summary.mean.reshape(len(self.y), -1)

    @property
    def truth(self) -> np.ndarray:
        """What `mean` predicts: y, with NaN where it is missing, or the classes' indicators."""
        if self.has_classes:
            return (self.y[:, None] == np.arange(self.mean.shape[1])).astype(float)
        return self.y.reshape(self.mean.shape).astype(float)

    @property
    def squared_errors(self) -> np.ndarray:
        """Each row's squared error, summed over its observed columns."""
        return np.sum(((truth := self.truth) - self.mean) ** 2, axis=1, where=~np.isnan(truth))

    def information(self) -> float:
        """The information that X gives about y, in nats per row, assuming normal errors."""
        truth = self.truth
        errors, spreads = (
            self.weights @ np.nan_to_num(truth - guess) ** 2
            for guess in (self.mean, np.nanmean(truth, axis=0))
        )
        if self.has_classes:
            errors, spreads = errors.sum(keepdims=True), spreads.sum(keepdims=True)
        is_better = (errors > 0) & (errors < spreads)
        return float(np.log(spreads[is_better] / errors[is_better]).sum() / 2)
