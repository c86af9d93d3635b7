"""The settings of Hamiltonian Monte Carlo."""

import dataclasses

from bnnz._backends.base import MODEL_SIZE, Backend, Sampler, Traits, given
from bnnz._backends.chains.chunks import draw_bytes
from bnnz._core.errors import require_count, require_flag, require_fraction
from bnnz._core.records import stored_as
from bnnz._kernels import hyperparameters
from bnnz._target.target import Target

_DENSE_UP_TO = 100
_WIDE_LEAPFROG = 300  # a network has long, flat valleys to cross
_NUM_DRAWS = _NUM_WARMUP = 1000
_ANNEALING = 0.4  # of the warm-up


@stored_as("HMC")
@dataclasses.dataclass(frozen=True, kw_only=True)
class HMC(Backend):
    """Hamiltonian Monte Carlo on the full data, with Stan's windowed adaptation.

    A model that has a hierarchical prior and more than 100 dimensions is sampled differently:
    isokinetic trajectories of a fixed length alternate with updates of the prior's scales. Both
    have a Metropolis accept step, so this sampler is exact too.

    bnnz chooses any setting that is left as None, and `Result.backend` shows the values it chose.

    Args:
        num_chains: The number of independent chains. They run on separate cores.
        num_draws: The number of draws kept from each chain.
        num_leapfrog: The number of leapfrog steps in a trajectory. With None, NUTS chooses the
            length of each trajectory. The exception is a large hierarchical model, as described
            above, which uses a fixed length unless you set `dense_mass`.
        num_warmup: The number of iterations in which each chain tunes its step size and mass
            matrix.
        anneal: Whether to spend the first 40% of the warm-up annealing from a high likelihood
            temperature, which helps each chain to find a good mode.
        target_acceptance: The acceptance rate that the step size is tuned for. A higher rate gives
            smaller steps.
        dense_mass: Whether to learn a dense mass matrix instead of a diagonal one. By default it is
            dense for models of up to 100 dimensions.

    Reference:
        Hoffman and Gelman (2014), The No-U-Turn Sampler.
    """

    num_chains: int = 4
    num_draws: int | None = None
    num_leapfrog: int | None = None
    num_warmup: int | None = None
    target_acceptance: float | None = None
    dense_mass: bool | None = None
    anneal: bool = True

    def __post_init__(self) -> None:
        require_count("num_chains", self.num_chains)
        for name in ("num_draws", "num_leapfrog", "num_warmup"):
            require_count(name, getattr(self, name), optional=True)
        require_flag("anneal", self.anneal)
        require_fraction("target_acceptance", self.target_acceptance, optional=True)
        if self.dense_mass is not None:
            require_flag("dense_mass", self.dense_mass)

    def _traits(self) -> Traits:
        return Traits(
            needs_gradient=True,
            length="num_draws",
            num_chains=self.num_chains,
            state_libraries=("blackjax",),
        )

    def _warm_started(self, is_extension: bool) -> "HMC":
        if not is_extension:
            return dataclasses.replace(self, anneal=False)
        num_warmup = given(self.num_warmup, _NUM_WARMUP) - self._num_annealing
        return dataclasses.replace(self, anneal=False, num_warmup=num_warmup)

    @property
    def _num_annealing(self) -> int:
        return int(_ANNEALING * given(self.num_warmup, _NUM_WARMUP)) if self.anneal else 0

    def _memory(self, target: Target) -> dict[str, float]:
        draws = self.num_chains * given(self.num_draws, _NUM_DRAWS)
        return {
            f"num_draws, num_chains or {MODEL_SIZE}": draw_bytes(target, draws),
            "num_warmup": 100 * given(self.num_warmup, _NUM_WARMUP),  # BlackJAX's list of them
        }

    def _device_memory(self, target: Target) -> dict[str, float]:
        matrices = 3 * self.num_chains * target.dimension * target.point_bytes
        return {
            "the mass matrix size, with dense_mass=False": matrices if self.dense_mass else 0,
            "the number of rows, or use backend='sghmc'": target.working_bytes(len(target.x)),
        }

    def _sampler(self, target: Target) -> Sampler:
        # Importing BlackJAX starts JAX's backend, after which a user can no longer choose devices.
        from bnnz._backends.chains.hmc.run import HMCSampler
        from bnnz._backends.chains.hmc.wide import WideHMC

        is_wide = (
            target.dimension > _DENSE_UP_TO
            and (self.dense_mass is None or (self.num_leapfrog and not self.dense_mass))
            and hyperparameters.find(target)
        )
        settings = dataclasses.replace(
            self,
            num_draws=given(self.num_draws, _NUM_DRAWS),
            num_warmup=given(self.num_warmup, _NUM_WARMUP),
            num_leapfrog=given(self.num_leapfrog, _WIDE_LEAPFROG if is_wide else None),
            target_acceptance=given(self.target_acceptance, 0.95 if is_wide else 0.98),
            dense_mass=given(self.dense_mass, target.dimension <= _DENSE_UP_TO),
        )
        return (WideHMC if is_wide else HMCSampler)(settings, target)
