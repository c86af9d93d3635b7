"""The network that is fitted to a table, where its chains start, and how long they run."""

import math

import numpy as np

from bnnz._backends.chains.mclmc import MCLMC
from bnnz._networks.likelihoods import Likelihood
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import HierarchicalPrior
from bnnz._tables.reading import Table

NUM_CHAINS, NUM_FOLDS = 8, 4
_HIDDEN = (16, 16, 16)
_RAMPS, _MOST_RAMPS = 8, 512  # for each column, and in all
_ROWS_PER_RAMP = 50  # with fewer, ramps make a smooth function rough
# One chain's numbers of Adam steps, warm-up steps and sampling steps. The final run continues from
# the pilot, and its Adam steps adjust to the rows that were held out.
_PILOT_STEPS, _FINAL_STEPS = (600, 1000, 300), (300, 1400, 2600)
# Up to this many rows times weights, chains have their full length. Beyond it, the time grows as
# the square root of that product.
_FULL_WORK = 1.2e7
_FEWEST_PILOT_ROWS = 8000  # below which the pilot takes fewer steps, rather than fewer rows
_THINNING, _FEWEST_DRAWS, _MOST_DRAWS = 50, 2, 100  # of each chain
# Unadjusted steps add excess temperature in the directions that the data determine, and the fewer
# those are, the less energy error they tolerate. So the variance of a step's energy error, summed
# over all dimensions, is `_VARIANCE_PER_NAT` for each nat of information in the data. The sum has a
# floor, and the variance per dimension has a ceiling.
_VARIANCE_PER_NAT, _LEAST_VARIANCE, _MOST_ENERGY_VARIANCE = 0.003, 0.05, 0.002
_PILOT_NATS = 1.5  # for each row: the pilot's guess at that information


def most_ramps(x: Table) -> int:
    """Each ramp costs as much time as a column, so a very wide table gets fewer."""
    assert x.reader is not None
    return min(_RAMPS, _MOST_RAMPS // max(1, int(np.sum(~x.reader.unscaled))))


def network(x: Table, likelihood: Likelihood) -> MLP:
    """Return the network. Its prior can shrink it to an additive or linear model.

    The prior can also shrink the noise to a shape that does not depend on the inputs.
    """
    return MLP(
        _HIDDEN,
        activation="smooth_relu",
        prior=HierarchicalPrior("column"),
        likelihood=likelihood,
        skip=True,
        robust=True,
        ramps=min(most_ramps(x), len(x.numbers) // _ROWS_PER_RAMP),
    )


def starts(num_groups: int) -> dict[str, dict[str, np.ndarray]]:
    """The first prior scales of each member, for a table with this many groups of inputs.

    A chain remembers its start for a long time. From wide priors it finds fine structure, and from
    narrow ones it cannot fit the noise of a short, wide table. Both sample the same posterior.
    """

    def narrow(scale: str, precision: str) -> dict[str, np.ndarray]:
        return {scale: np.array(num_groups**-0.5), precision: np.full(num_groups, num_groups)}

    wide = narrow("skip_input_scale", "skip_precision")
    hidden = {"layer_scale": np.array(_HIDDEN) ** -0.5}
    return {"wide": wide, "narrow": wide | hidden | narrow("input_scale", "weight_precision_1")}


def num_pilot_rows(num_rows: int) -> int:
    """The number of rows in the pilot, which for a long table grows as the square root."""
    return min(num_rows, round(math.sqrt(_FEWEST_PILOT_ROWS * num_rows)))


def pilot_run(num_rows: int, dimension: int, effort: float) -> MCLMC:
    """The settings of each fold's chains, for a table with this many rows in all."""
    own_rows = num_pilot_rows(num_rows)
    share = min(1.0, _share(num_rows, dimension) * num_rows / own_rows)
    return _settings(_PILOT_STEPS, effort * share, _PILOT_NATS * own_rows, dimension)


def final_run(num_rows: int, dimension: int, effort: float, information: float) -> MCLMC:
    """The settings of the final chains. `information` is the total of X about y, in nats."""
    return _settings(_FINAL_STEPS, effort * _share(num_rows, dimension), information, dimension)


def _share(num_rows: int, dimension: int) -> float:
    return min(1.0, math.sqrt(_FULL_WORK / (num_rows * dimension)))


def _settings(steps: tuple[int, int, int], factor: float, nats: float, dimension: int) -> MCLMC:
    variance = max(_LEAST_VARIANCE, _VARIANCE_PER_NAT * nats) / dimension
    optimizer, warmup, sampling = (math.ceil(count * factor) for count in steps)
    num_draws = int(np.clip(sampling // _THINNING, _FEWEST_DRAWS, _MOST_DRAWS))
    return MCLMC(
        num_chains=NUM_CHAINS,
        num_draws=num_draws,
        thinning=math.ceil(sampling / num_draws),
        num_warmup=warmup,
        num_optimizer_steps=min(optimizer, steps[0]),
        energy_variance=float(f"{min(variance, _MOST_ENERGY_VARIANCE):.2g}"),
    )
