"""The paper's four tables, from the measurements."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from boston.networks import ENSEMBLES, NETWORKS, SHAPES, name_of

RESULTS = Path(__file__).parents[2] / "docs" / "results"


def read(name: str, folder: Path = RESULTS) -> pd.DataFrame:
    """A table of ours or of the paper's."""
    return pd.read_csv(folder / f"{name}.csv", comment="#", dtype={"hidden": str})


def write(table: pd.DataFrame, name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    digits = {column: 2 if "log_evidence" in column else 4 for column in table} | {"seconds": 1}
    table.round(digits | {"log_evidence_error": 3}).to_csv(folder / f"{name}.csv", index=False)


def update(fresh: pd.DataFrame, name: str, folder: Path) -> None:
    """Replace some networks' rows. The others come from `folder`, or else from `RESULTS`."""
    old = read(name, folder if (folder / f"{name}.csv").exists() else RESULTS)
    rows = pd.concat([old[~old["name"].isin(fresh["name"])], fresh])
    places = {network: place for place, network in enumerate([*NETWORKS, *ENSEMBLES])}
    rows = rows.assign(place=rows["name"].map(places)).sort_values(["split", "place"])
    write(rows[list(old)], name, folder)


def by_split(runs: pd.DataFrame, kind: str, column: str) -> pd.DataFrame:
    """One measurement, with a row for each split and a column for each name."""
    return runs[runs["kind"] == kind].pivot(index="split", columns="name", values=column)


def networks(runs: pd.DataFrame) -> pd.DataFrame:
    """Table 1."""
    rows = []
    for name, (hidden, activation, prior) in NETWORKS.items():
        own = runs[(runs["kind"] == "network") & (runs["name"] == name)]
        rows.append(
            {
                "name": name,
                "hidden": _spaced(hidden),
                "activation": activation if hidden else "",
                "prior": prior,
                **_over_splits(own),
                "dimension": int(own["dimension"].iloc[0]),
                "mean_log_evidence": own["log_evidence"].mean(),
                "backend": "smc",
                "seconds": own["seconds"].sum(),
                "num_flagged": own["failed_checks"].notna().sum(),
            }
        )
    return pd.DataFrame(rows)


def scales(runs: pd.DataFrame) -> pd.DataFrame:
    """Table 2."""
    columns = {"hidden": [_spaced(hidden) for hidden in SHAPES]}
    for column in ("train_mse", "num_scales", "scale"):
        for prior, family in (("layer", "lh sv"), ("input", "ih sv")):
            values = by_split(runs, "network", column)[[name_of(family, h) for h in SHAPES]]
            columns[f"{prior}_{column}"] = values.mean().to_numpy()
            if column == "scale":
                columns[f"{prior}_scale_error"] = values.sem().to_numpy()
    return pd.DataFrame(columns).astype({"layer_num_scales": int, "input_num_scales": int})


def ensembles(runs: pd.DataFrame) -> pd.DataFrame:
    """Table 3."""
    rows = []
    for name in ENSEMBLES:
        own = runs[(runs["kind"] == "ensemble") & (runs["name"] == name)]
        means = own[["log_evidence", "equal_weights_test_mse"]].mean()
        rows.append(
            {
                "name": name,
                **_over_splits(own),
                **means.rename({"log_evidence": "mean_log_evidence"}),
            }
        )
    return pd.DataFrame(rows)


def baselines(runs: pd.DataFrame) -> pd.DataFrame:
    """Table 4."""
    losses = by_split(runs, "adam", "test_mse").mean()
    return pd.DataFrame(
        {
            "hidden": _spaced(hidden),
            "tanh_test_mse": losses[name_of("", hidden)],
            "relu_test_mse": losses[name_of("r", hidden)],
        }
        for hidden in SHAPES
    )


def _over_splits(own: pd.DataFrame) -> dict[str, float]:
    """As in the paper, the mean loss and the log of the mean Z, with their propagated errors."""
    log_evidence = own["log_evidence"].to_numpy()
    return {
        "test_mse": own["test_mse"].mean(),
        "test_mse_error": np.linalg.norm(own["test_mse_error"]) / len(own),
        "log_evidence": logsumexp(log_evidence) - np.log(len(own)),
        "log_evidence_error": np.linalg.norm(softmax(log_evidence) * own["log_evidence_error"]),
    }


def _spaced(hidden: tuple[int, ...]) -> str:
    return " ".join(map(str, hidden))
