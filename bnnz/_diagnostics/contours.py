"""The evidence of a nested run, from the contours at which its points were born and died.

Counting the live points from the contours covers every way in which their number changes:
several points replaced at once, plateaus, merged runs and the final live points.
"""

import dataclasses
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from bnnz._core.records import stored_as


@stored_as("Contours")
@dataclasses.dataclass(frozen=True, eq=False)
class Contours:
    """A nested run in float64, in ascending order of `death`.

    Attributes:
        death: Each point's log-likelihood.
        birth: The log-likelihood that it was drawn above, or NaN for a draw from the whole prior.
            Minus infinity is a contour like any other: it bounds the excluded part of the prior.
        replicate: For merged runs, the number of the run that each point came from.
    """

    death: np.ndarray
    birth: np.ndarray
    replicate: np.ndarray | None = None

    def replicates(self) -> list["Contours"]:
        """The runs that were merged into this one, if any."""
        if self.replicate is None:
            return []
        members = (self.replicate == number for number in np.unique(self.replicate))
        return [Contours(self.death[member], self.birth[member]) for member in members]

    def tempered(self, beta: float, shift: float = 0.0) -> "Contours":
        """The same run for the log-likelihood beta * L + shift, which has the same contours."""
        return Contours(beta * self.death + shift, beta * self.birth + shift, self.replicate)

    def unexplored(self, weights: np.ndarray) -> float:
        """The weight of the points that outlived the last contour, unless they form a plateau."""
        last = ~(self.death <= np.nanmax(self.birth, initial=-np.inf))
        plateau = 2 * np.sum(self.death == self.death[-1]) > max(last.sum(), 2)
        return 0.0 if plateau else float(weights[last].sum())

    @cached_property
    def num_live(self) -> np.ndarray:
        """The number of live points just before each death."""
        births = np.sort(self.birth)  # NaN sorts last
        born = np.isnan(births).sum() + np.searchsorted(births, self.death, side="left")
        return born - np.arange(len(self.death))

    @cached_property
    def log_volume(self) -> np.ndarray:
        """The expected log of the prior mass above each point.

        The log of the expected mass would make log Z high, by half its squared error.
        """
        return -np.cumsum(1 / self.num_live)

    @cached_property
    def log_width(self) -> np.ndarray:
        """The log prior mass that each point stands for, by the trapezoid rule. They sum to 1."""
        shell = self.log_volume + np.log(np.expm1(1 / self.num_live))  # out to the point before
        outer = np.append(shell[0], shell[1:] - np.log(2))
        inner = np.append(shell[1:] - np.log(2), self.log_volume[-1])
        return np.logaddexp(outer, inner)

    def integrate(self) -> tuple[float, np.ndarray]:
        """The log of the prior mean of the likelihood, and the points' posterior weights."""
        log_terms = self.log_width + self.death
        log_evidence = float(logsumexp(log_terms))
        return log_evidence, np.exp(log_terms - log_evidence)

    def error(self) -> float:
        """The standard deviation of log Z that comes from not knowing the prior masses."""
        return self._error_of(np.ones(len(self.death)))

    def mean_error(self) -> float:
        """The standard deviation of the posterior mean log-likelihood, from the same cause."""
        weights = self.integrate()[1]
        values = np.where(weights > 0, self.death, 0.0)
        return self._error_of(values - weights @ values)

    def _error_of(self, values: np.ndarray) -> float:
        """The standard deviation of the integral of likelihood * values, over Z.

        The log shrinkage at a death has variance 1 / num_live^2. It scales the mass of all later
        points, and gives what it takes from them to the shell at that death.
        """
        log_evidence, weights = self.integrate()
        later = weights @ values - np.cumsum(weights * values)
        floor = values * np.exp(self.log_volume + self.death - log_evidence)
        return float(np.sqrt(np.sum(((later - floor) / self.num_live) ** 2)))

    def insertion_p_value(self) -> float:
        """Test that new points rank uniformly among the points that were alive at their birth.

        This is the test of Fowlie, Handley and Su (2020), arXiv:2006.03371. Ranks are divided by
        the live count, which varies, and spread at random over their ties.
        """
        rng = np.random.default_rng(0)
        ranks = [rank for run in self.replicates() or [self] for rank in run._insertion_ranks(rng)]
        return float(stats.kstest(np.concatenate(ranks), "uniform").pvalue) if ranks else 1.0

    def _insertion_ranks(self, rng: np.random.Generator) -> list[np.ndarray]:
        by_birth = np.argsort(self.birth, kind="stable")
        num_initial = int(np.isnan(self.birth).sum())
        later, alive = by_birth[: len(by_birth) - num_initial], self.death[np.isnan(self.birth)]
        contours, starts = np.unique(self.birth[later], return_index=True)
        ranks = []
        for contour, born in zip(contours, np.split(self.death[later], starts[1:]), strict=False):
            alive = alive[np.searchsorted(alive, contour, side="right") :]
            # Each newcomer is ranked among the old points and the newcomers before it. Such
            # sequential ranks are independent, which the Kolmogorov-Smirnov test needs.
            born = rng.permutation(born)
            earlier = np.tri(len(born), k=-1, dtype=bool)
            below = np.searchsorted(alive, born, "left") + (earlier & (born < born[:, None])).sum(1)
            up_to = np.searchsorted(alive, born, "right") + (earlier & (born <= born[:, None])).sum(
                1
            )
            ranks.append(rng.uniform(below, up_to + 1) / (len(alive) + np.arange(len(born)) + 1))
            alive = np.sort(np.concatenate([alive, born]))
        return ranks
