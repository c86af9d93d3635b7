"""The paper's claims, each as a figure measured on every split."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp

from boston.networks import FAMILIES, SHAPES, name_of
from boston.tables import by_split

MEMBERS = {family: [name_of(family, hidden) for hidden in SHAPES] for family in FAMILIES}
HIERARCHICAL = [name for family in FAMILIES if "sv" in family for name in MEMBERS[family]]
ALL = [name for names in MEMBERS.values() for name in names]
GROUPS = {"all 45": ALL, "the 27 hierarchical": HIERARCHICAL} | {
    "the 9 {} {}".format(*FAMILIES[family]): names for family, names in MEMBERS.items()
}


def claims(runs: pd.DataFrame) -> pd.DataFrame:
    """Each figure's mean over the splits, its 95% t interval, and the splits where it is negative.

    The splits are independent given the 506 rows, so an interval speaks of those rows only.
    """
    rows = []
    for claim, figure, values in _figures(runs):
        mean, reach = values.mean(), values.sem() * stats.t.ppf(0.975, len(values) - 1)
        rows.append((claim, figure, mean, mean - reach, mean + reach, (values < 0).sum()))
    return pd.DataFrame(
        [*_across_splits(runs), *rows],
        columns=["claim", "figure", "mean", "lower", "upper", "num_negative"],
    )


def _across_splits(runs: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Correlations between Table 1's columns, with intervals from resampling the splits."""
    loss, evidence = (by_split(runs, "network", column) for column in ("test_mse", "log_evidence"))
    resamples = np.random.default_rng(0).integers(len(loss), size=(1000, len(loss)))
    for label, names in list(GROUPS.items())[:2]:
        losses, evidences = loss[names].to_numpy(), evidence[names].to_numpy()
        first, *others = (
            stats.spearmanr(logsumexp(evidences[rows], axis=0), losses[rows].mean(axis=0)).statistic
            for rows in (np.arange(len(loss)), *resamples)
        )
        figure = f"rank correlation in Table 1 among {label}"
        yield "evidence tracks loss", figure, first, *np.quantile(others, [0.025, 0.975]), None


def _figures(runs: pd.DataFrame) -> Iterator[tuple[str, str, pd.Series]]:
    loss, evidence = (by_split(runs, "network", column) for column in ("test_mse", "log_evidence"))

    def mean(table: pd.DataFrame, family: str) -> pd.Series:
        return table[MEMBERS[family]].mean(axis=1)

    for label, names in GROUPS.items():
        correlation = evidence[names].corrwith(loss[names], axis=1, method="spearman")
        yield "evidence tracks loss", f"rank correlation within a split among {label}", correlation

    for claim, label, first, second in [
        ("relu beats tanh", "relu - tanh", "r", ""),
        ("hierarchical beats fixed", "single - fixed tanh", "sh sv", ""),
        ("hierarchical beats fixed", "layer - fixed tanh", "lh sv", ""),
        ("hierarchical beats fixed", "input - fixed tanh", "ih sv", ""),
        ("hierarchical beats fixed", "layer - fixed relu", "lh sv", "r"),
        ("layer beats input", "layer - input", "lh sv", "ih sv"),
    ]:
        yield claim, f"loss, {label}", mean(loss, first) - mean(loss, second)
        yield claim, f"log Z, {label}", mean(evidence, first) - mean(evidence, second)

    hindsight = loss[ALL].mean().idxmin()
    chosen = evidence[MEMBERS["lh sv"]].idxmax(axis=1)
    rivals = {
        f"{hindsight}, the best in hindsight": loss[hindsight],
        "the member of highest evidence": pd.Series({s: loss.at[s, n] for s, n in chosen.items()}),
    }
    for weights, column in (("evidence", "test_mse"), ("equal", "equal_weights_test_mse")):
        mixed = by_split(runs, "ensemble", column)["an lh sv"]
        for label, rival in rivals.items():
            yield (
                "ensemble beats single",
                f"loss, an lh sv by {weights} weights - {label}",
                mixed - rival,
            )

    adam = by_split(runs, "adam", "test_mse")
    for family, baseline in (("", ""), ("r", "r"), ("lh sv", "")):
        label = "loss, {} {} - Adam".format(*FAMILIES[family])
        yield "bayes beats adam", label, mean(loss, family) - mean(adam, baseline)
