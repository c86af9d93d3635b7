"""Stochastic-gradient Hamiltonian Monte Carlo: its settings."""

import dataclasses
import math

from bnnz._backends.base import MODEL_SIZE, Backend, Traits, given
from bnnz._backends.chains.chunks import draw_bytes, reading_bytes
from bnnz._backends.chains.schedules import SCHEDULES
from bnnz._backends.chains.sghmc.by_direction import probe_size
from bnnz._backends.chains.sghmc.run import SGHMCSampler
from bnnz._core.dense import Dense
from bnnz._core.errors import require_choice, require_count, require_fraction, require_positive
from bnnz._core.records import stored_as
from bnnz._kernels.langevin import INTEGRATORS
from bnnz._target import batches
from bnnz._target.target import Target

_PRECONDITIONERS = ("frozen", "directions", "adaptive", "none")
_NUM_CYCLES = 100  # four chains then give 400 draws, of which the `ess` check needs 100
_CYCLE_LENGTH = 1000  # many times the 50 steps for which the momentum lasts
_MOMENTUM_DECAY = 0.98  # that which Wenzel et al. name
_WHITENED_DECAY = 0.9  # more friction sheds more heat, and slows no direction that noise limits
_NUM_BURN_IN = 2  # one to settle at temperature 0, and one to warm up
_ANNEALING = 0.3  # of the sampling cycles: slow cooling finds better modes
# A larger network does not come back from the prior. With 90,000 N(0, 1) weights, a chain that
# annealed got 66% of Fashion-MNIST right, and one that did not 86%.
_MOST_ANNEALED = 10_000


@stored_as("SGHMC")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SGHMC(Backend):
    """Langevin dynamics with momentum and minibatch gradients, in cycles that each end in a draw.

    There is no accept step, so thermometers check the result. None leaves a setting to bnnz;
    `Result.backend` shows its choice.

    Args:
        learning_rate: As for SGD with momentum on the mean loss. By default each chain takes the
            largest that its curvature keeps stable and that minibatch noise does not heat.
        momentum_decay: The share of the momentum that a full step keeps.
        batch_size: The rows in a batch. By default all of them, up to 1,024, or 128 for a
            convolutional or very large model.
        num_cycles: The sampling cycles, and so the draws, of each chain.
        cycle_length: The steps in a cycle.
        num_burn_in: The cycles before those. They run at temperature 0, and the last warms up.
            A hierarchical model that is not annealed keeps its own temperature in them, and so
            does a model with masses by direction.
        num_annealing: The cycles before the burn-in, in which the target cools from a hot
            likelihood so that chains find a good mode. They tune their own step. Wenzel et al.
            have none, nor by default has a model of over 10,000 dimensions.
        num_chains: The independent chains, which run on separate cores.
        integrator: "baoab", which is exact for a Gaussian at any stable step, or "euler", the
            symplectic Euler scheme of Wenzel et al.
        schedule: "cosine" lowers the step to zero over each cycle. "constant" does not.
        preconditioner: Each tensor's mass. "frozen" learns it during burn-in. "adaptive" renews
            it for ever, as Wenzel et al. do, which is not exactly invariant. "none" leaves it at 1.
            "directions" learns a frozen mass for each direction of each layer's inputs, for an
            `MLP` without annealing. On minibatches, over 10,000 dimensions, "frozen" becomes that,
            unless you give a `learning_rate` or "euler".

    Reference:
        Wenzel et al. (2020), How good is the Bayes posterior in deep neural networks really?
    """

    learning_rate: float | None = None
    momentum_decay: float | None = None
    batch_size: int | None = None
    num_cycles: int | None = None
    cycle_length: int | None = None
    num_burn_in: int | None = None
    num_annealing: int | None = None
    num_chains: int = 4
    integrator: str = "baoab"
    schedule: str = "cosine"
    preconditioner: str = "frozen"

    def __post_init__(self) -> None:
        require_positive("learning_rate", self.learning_rate, optional=True)
        require_fraction("momentum_decay", self.momentum_decay, optional=True)
        for name in ("batch_size", "num_cycles", "cycle_length", "num_burn_in"):
            require_count(name, getattr(self, name), optional=True)
        require_count("num_annealing", self.num_annealing, 0, optional=True)
        require_count("num_chains", self.num_chains)
        require_choice("integrator", self.integrator, INTEGRATORS)
        require_choice("schedule", self.schedule, SCHEDULES)
        require_choice("preconditioner", self.preconditioner, _PRECONDITIONERS)

    def _traits(self) -> Traits:
        return Traits(
            needs_gradient=True, needs_purity=False, length="num_cycles", num_chains=self.num_chains
        )

    def _warm_started(self, is_extension: bool) -> "SGHMC":
        burn_in = self.num_burn_in
        if is_extension and burn_in and self.cycle_length:  # the chains have only to tune again
            burn_in = min(burn_in, _NUM_BURN_IN * math.ceil(_CYCLE_LENGTH / self.cycle_length))
        return dataclasses.replace(self, num_annealing=0, num_burn_in=burn_in)

    def _memory(self, target: Target) -> dict[str, float]:
        num_cycles = given(self.num_cycles, _NUM_CYCLES)
        others = given(self.num_burn_in, 0) + given(self.num_annealing, 0)
        return {
            f"num_cycles, num_chains or {MODEL_SIZE}": draw_bytes(
                target, self.num_chains * num_cycles
            ),
            "num_burn_in or num_annealing": reading_bytes(target, self.num_chains * others),
        }

    def _device_memory(self, target: Target) -> dict[str, float]:
        return {"batch_size": target.working_bytes(min(given(self.batch_size, 1), len(target.x)))}

    def _sampler(self, target: Target) -> SGHMCSampler:
        batch_size = batches.resolve_batch_size(target, self.batch_size)
        num_cycles = given(self.num_cycles, _NUM_CYCLES)
        is_whitened = self._is_whitened(target, batch_size)
        annealing = 0 if is_whitened or target.dimension > _MOST_ANNEALED else _ANNEALING
        is_noisy = batch_size < target.num_rows
        decay = _WHITENED_DECAY if is_whitened and is_noisy else _MOMENTUM_DECAY
        burn_in = max(_NUM_BURN_IN, math.ceil(is_whitened * _ANNEALING * num_cycles))
        settings = dataclasses.replace(
            self,
            momentum_decay=given(self.momentum_decay, decay),
            preconditioner="directions" if is_whitened else self.preconditioner,
            batch_size=batch_size,
            num_cycles=num_cycles,
            cycle_length=given(self.cycle_length, _CYCLE_LENGTH),
            num_burn_in=given(self.num_burn_in, burn_in),
            num_annealing=given(self.num_annealing, math.ceil(annealing * num_cycles)),
        )
        return SGHMCSampler(settings, target.for_descent())

    def _is_whitened(self, target: Target, batch_size: int) -> bool:
        """Euler's bias grows with the friction, so is not given more of it unasked."""
        is_dense = isinstance(target.program.source, Dense)
        is_able, probe = is_dense and not self.num_annealing, probe_size(target.num_rows)
        if self.preconditioner != "directions":
            is_plain = (self.preconditioner, self.integrator) == ("frozen", "baoab")
            is_large = target.dimension > _MOST_ANNEALED and batch_size < target.num_rows
            return is_able and is_plain and is_large and self.learning_rate is None
        if not (is_able and probe and batches.takes_batches(target, probe)):
            raise ValueError(
                "preconditioner='directions' needs an MLP that takes minibatches, two rows or "
                "more, and no annealing. Use 'frozen'."
            )
        return True
