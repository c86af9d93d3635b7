"""The sizes of the study: as in Wenzel et al. (2020), or for two cores."""

import dataclasses
from typing import Any, NamedTuple

import bnnz


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network, its share of a data set, and the course of a run, in epochs."""

    data: str
    network: Any
    num_train: int
    num_test: int
    batch_size: int
    epochs_per_cycle: float
    num_burn_in: int
    num_draws: int
    momentum_decay: float
    temperatures: tuple[float, ...]
    seeds: tuple[int, ...]
    shrink: int = 1  # each pixel is the mean of a square of this side

    @property
    def cycle_length(self) -> int:
        return round(self.epochs_per_cycle * self.num_train / self.batch_size)

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def with_network(self, **changes: Any) -> "Problem":
        return self.but(network=dataclasses.replace(self.network, **changes))

    def sghmc(self, **changes: Any) -> bnnz.SGHMC:
        """The paper's sampler."""
        settings = bnnz.SGHMC(
            learning_rate=0.1,
            momentum_decay=self.momentum_decay,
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
            learning_rate=0.1,
            momentum_decay=self.momentum_decay,
            batch_size=self.batch_size,
            num_steps=self.cycle_length * (self.num_burn_in + self.num_draws),
        )


class Preset(NamedTuple):
    """The two main sweeps, and what the hypotheses are tried on.

    Those that set T = 1 against one other temperature take `cold`, at which cooling still helps.
    """

    cifar10: Problem
    imdb: Problem
    hypotheses: Problem
    cold: float
    batch_sizes: tuple[int, ...]
    most_draws: int
    num_teachers: int
    teacher_draws: int


_ALL = (1, 0.562, 0.316, 0.178, 0.1, 0.01, 0.001, 0.0001)
_RESNET = Problem(
    "cifar10",
    bnnz.ResNet(augment=True),
    num_train=50_000,
    num_test=10_000,
    batch_size=128,
    epochs_per_cycle=50,
    num_burn_in=3,
    num_draws=27,
    momentum_decay=0.9,
    temperatures=_ALL,
    seeds=(0, 1, 2),
)
_LSTM = _RESNET.but(
    data="imdb",
    network=bnnz.CNNLSTM(),
    num_train=20_000,
    num_test=25_000,
    batch_size=32,
    epochs_per_cycle=25,
    num_burn_in=2,
    num_draws=18,
)
# With few rows and few steps, the higher momentum lets a chain travel five times as far.
_SMALL_RESNET = _RESNET.with_network(depth=8, width=8).but(
    num_train=5000,
    num_test=5000,
    batch_size=64,
    epochs_per_cycle=6,
    num_burn_in=3,
    num_draws=7,
    momentum_decay=0.98,
    temperatures=(1, 0.3, 0.1, 0.01),
    seeds=(0,),
)

_PAPER = Preset(
    _RESNET,
    _LSTM,
    _RESNET,
    cold=0.1,
    batch_sizes=(32, 64, 128, 256),
    most_draws=_RESNET.num_draws,
    num_teachers=10,
    teacher_draws=1000,
)

PRESETS = {
    "paper": _PAPER,
    # The CIFAR-10 sweep whose figures the authors published with their code.
    "short": _PAPER._replace(cifar10=_RESNET.but(num_draws=12, seeds=(0,))),
    "small": Preset(
        _SMALL_RESNET.but(epochs_per_cycle=15),
        _LSTM.but(
            num_test=10_000,
            epochs_per_cycle=2,
            num_draws=5,
            momentum_decay=0.98,
            temperatures=(1, 0.3, 0.1, 0.01, 0.001),
            seeds=(0,),
        ),
        _SMALL_RESNET.but(
            num_train=2048, num_test=2000, shrink=2, temperatures=(1, 0.1, 0.01), seeds=(0, 1, 2)
        ),
        cold=0.01,
        batch_sizes=(32, 64, 128),
        most_draws=27,
        num_teachers=3,
        teacher_draws=100,
    ),
}
