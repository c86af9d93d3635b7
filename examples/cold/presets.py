"""The settings of the study. Those of the two sweeps are from Wenzel et al. (2020)."""

import dataclasses
from typing import Any, NamedTuple

import bnnz

HE = bnnz.NormalPrior(weight_scale=2**0.5, bias_scale=0.05, fan_in=True)
_LEARNING_RATE = 0.1
# The authors' scripts name one momentum decay, but do not pass it on, so their default applies.
NAMED_MOMENTUM_DECAY, _MOMENTUM_DECAY = 0.98, 0.9


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network, its share of a data set, and the course of a run, in cycles."""

    data: str
    network: Any
    num_train: int
    batch_size: int
    epochs_per_cycle: float
    num_burn_in: int
    num_draws: int
    temperatures: tuple[float, ...]
    seeds: tuple[int, ...]

    @property
    def cycle_length(self) -> int:
        return self.steps(self.epochs_per_cycle)

    @property
    def epochs(self) -> float:
        return self.epochs_per_cycle * (self.num_burn_in + self.num_draws)

    def steps(self, epochs: float) -> int:
        return round(epochs * self.num_train / self.batch_size)

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def with_prior(self, prior: Any) -> "Problem":
        return self.but(network=dataclasses.replace(self.network, prior=prior))

    def sghmc(self, **changes: Any) -> bnnz.SGHMC:
        """The paper's sampler."""
        settings = bnnz.SGHMC(
            learning_rate=_LEARNING_RATE,
            momentum_decay=_MOMENTUM_DECAY,
            batch_size=self.batch_size,
            num_cycles=self.num_draws,
            cycle_length=self.cycle_length,
            num_burn_in=self.num_burn_in,
            num_annealing=0,
            num_chains=1,
            integrator="euler",
            preconditioner="adaptive",
        )
        return dataclasses.replace(settings, **changes)

    def sgd(self) -> bnnz.MAP:
        """The baseline: SGD with momentum on the same posterior, for as many steps."""
        return bnnz.MAP(
            optimizer="sgd",
            learning_rate=_LEARNING_RATE,
            momentum_decay=_MOMENTUM_DECAY,
            batch_size=self.batch_size,
            num_steps=self.steps(self.epochs),
        )


class Preset(NamedTuple):
    """The sizes of all the experiments.

    Attributes:
        hypotheses: The shorter IMDB runs, which set T = 1 against one cold temperature.
        early_stops: The epochs of the shorter SGD baselines, which have less time to overfit.
        large_batch: The batch size that is set against the paper's.
    """

    cifar10: Problem
    imdb: Problem
    hypotheses: Problem
    early_stops: tuple[float, ...]
    large_batch: int
    num_teachers: int
    teacher_draws: int


_CIFAR10 = Problem(
    "cifar10",
    bnnz.ResNet(augment=True),
    num_train=50_000,
    batch_size=128,
    epochs_per_cycle=50,
    num_burn_in=3,
    num_draws=27,
    temperatures=(1, 0.562, 0.316, 0.178, 0.1, 0.01, 0.001, 0.0001),
    seeds=(0, 1, 2),
)
_IMDB = Problem(
    "imdb",
    bnnz.CNNLSTM(),
    num_train=20_000,
    batch_size=32,
    epochs_per_cycle=25,
    num_burn_in=2,
    num_draws=18,
    temperatures=(1, 0.3, 0.1, 0.01, 0.001),
    seeds=(0,),
)
PAPER = Preset(
    _CIFAR10,
    _IMDB,
    _IMDB.but(num_draws=4, temperatures=(1, 0.1)),
    early_stops=(3, 10, 30),
    large_batch=128,
    num_teachers=5,
    teacher_draws=100,
)
