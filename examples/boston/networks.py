"""The networks and ensembles of Javid et al. (2020), under the names that they have there."""

from typing import NamedTuple

import bnnz

SPLITS = range(1, 11)
SHAPES = [(2,), (4,), (8,), (2, 2), (4, 4), (2, 2, 2), (4, 4, 4), (2, 2, 2, 2), (4, 4, 4, 4)]
FAMILIES = {
    "": ("tanh", "fixed"),
    "r": ("relu", "fixed"),
    "sh sv": ("tanh", "single"),
    "lh sv": ("tanh", "layer"),
    "ih sv": ("tanh", "input"),
}
PRIORS = ("fixed", "single", "layer", "input")


class Network(NamedTuple):
    hidden: tuple[int, ...]
    activation: str
    prior: str

    @property
    def has_baseline(self) -> bool:
        """Whether the study also trains it with Adam."""
        return self.prior == "fixed" and bool(self.hidden)

    @property
    def is_easy(self) -> bool:
        """Whether its evidence is cheap to pin down with more particles."""
        return self.prior == "fixed" or not self.hidden

    @property
    def model(self) -> bnnz.MLP:
        if self.prior == "fixed":
            parts = {"prior": bnnz.NormalPrior(), "likelihood": bnnz.Regression(noise_scale=1.0)}
        else:
            parts = {"prior": bnnz.HierarchicalPrior(self.prior)}
        return bnnz.MLP(self.hidden, activation=self.activation, **parts)


def name_of(family: str, hidden: tuple[int, ...]) -> str:
    shape = f"({', '.join(map(str, hidden))})" if hidden else ""
    return f"{family} {shape}".strip() or "br"


NETWORKS = {
    name_of(family, hidden): Network(hidden, *FAMILIES[family])
    for hidden in [(), *SHAPES]
    for family in FAMILIES
    if hidden or family != "r"
}

_SHAPE_GROUPS = {
    **{f"{depth}l": [h for h in SHAPES if len(h) == depth] for depth in (1, 2, 3, 4)},
    **{f"{width}n": [h for h in SHAPES if h[0] == width] for width in (2, 4)},
    "an": SHAPES,
}
_FAMILY_GROUPS = {"": [""], "r": ["r"], "aa": ["", "r"]} | {f: [f] for f in FAMILIES if "sv" in f}
ENSEMBLES = {
    f"{group} {label}".strip(): [name_of(family, h) for family in families for h in shapes]
    for label, families in _FAMILY_GROUPS.items()
    for group, shapes in _SHAPE_GROUPS.items()
}
