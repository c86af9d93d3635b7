"""The course of an SGHMC chain: cycles, tuning, recovery from divergence, and readings."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends import chains
from bnnz._backends import sghmc_tuning as tuning
from bnnz._backends.base import Outcome, Sampler
from bnnz._backends.compilation import jit_loop
from bnnz._backends.moves.langevin import Phase, Steps, kinetic_temperatures, simulate, step_size
from bnnz._backends.schedules import Cycles
from bnnz._core.errors import SamplingError
from bnnz._diagnostics import convergence, thermometers
from bnnz._target.target import Target, Values

_MIN_RENEWAL = 250  # steps between surveys, where an epoch is shorter than that
_MAX_HALVINGS = 20
_LEAST_COOL_STEP = 0.01  # of the stable step: a chain any slower would only look cool


class _Reading(NamedTuple):
    kinetic: np.ndarray
    configurational: np.ndarray


class _Chain(NamedTuple):
    phase: Phase
    seed: int
    stiffest: Values
    centre: Values  # of the configurational thermometer: where the last burn-in cycle ended
    energy: float
    step: int = 0
    step_size: float = math.inf
    caution: float = 1.0  # scales the stable step; a divergence halves it
    next_survey: int = 0
    num_trajectories: int = 0
    num_divergent: int = 0
    readings: tuple[_Reading, ...] = ()
    draws: tuple[np.ndarray, ...] = ()


class SGHMCSampler(Sampler[_Chain]):
    """`SGHMC`, with its settings resolved, on one target."""

    settings: Any

    def __init__(self, settings: Any, target: Target) -> None:
        self.settings, self.target, self.num_lanes = settings, target, settings.num_chains
        self.cycles = Cycles(
            settings.cycle_length, settings.num_burn_in, settings.num_cycles, settings.schedule
        )
        self.num_rows, self.heat = len(target.x), float(target.heat)
        self.chunk = min(chains.gradients_per_call(target, settings.batch_size), self.cycles.length)
        self.sizes = chains.tensor_sizes(target)
        self.unit_step = step_size(settings.integrator, 1.0, settings.momentum_decay, self.num_rows)
        self.tunes_step = settings.learning_rate is None

    def start(self, lane: int, key: jax.Array) -> _Chain:
        position = chains.first_pieces(self.target, key)
        zeros = jax.tree.map(lambda piece: np.zeros(piece.shape, piece.dtype), position)
        mass = jax.tree.map(lambda piece: np.ones((), piece.dtype), position)
        phase, zeros = jax.device_put((Phase(position, zeros, mass), zeros))
        seed = chains.host_seed(key)
        chain = _Chain(phase, seed, zeros, phase.position, self._energy(phase, seed))
        if self.tunes_step:
            return chain
        return chain._replace(step_size=self.unit_step * self.settings.learning_rate**0.5)

    def advance(self, state: _Chain) -> _Chain:
        if state.step >= state.next_survey:
            state = self._survey(state)
        length = self.cycles.length
        count = min(self.chunk, length - state.step % length, state.next_survey - state.step)
        numbers = state.step + np.arange(self.chunk)
        dtype = jnp.result_type(float)
        steps = Steps(
            self.cycles.factor(numbers).astype(dtype),
            (self.heat * self.cycles.warmth(numbers)).astype(dtype),
            *self._randomness(state, 0, state.step, self.chunk),
        )
        decay, integrator = self.settings.momentum_decay, self.settings.integrator
        phase = simulate(self.target, state.phase, steps, count, state.step_size, decay, integrator)
        energy = self._energy(phase, state.seed)
        state = state._replace(num_trajectories=state.num_trajectories + 1)

        # Thermal energy is about T per dimension, and a batch's loss wanders by far less than N.
        if energy < state.energy + self.num_rows + 20 * self.heat * self.target.dimension:
            state = state._replace(phase=phase, energy=energy)
        elif self.tunes_step:
            return self._retreat(state)
        else:  # the user's step stands, so the chain loses this stretch
            state = state._replace(num_divergent=state.num_divergent + 1)
        state = state._replace(step=state.step + count)
        return state if state.step % length else self._end_cycle(state)

    def progress(self, state: _Chain) -> float:
        return state.step / self.cycles.num_steps

    def finish(self, states: Sequence[_Chain]) -> Outcome:
        ends = np.arange(self.cycles.length - 1, self.cycles.num_steps, self.cycles.length)
        kinetic, configurational = np.moveaxis(np.array([s.readings for s in states], float), 2, 0)
        readings = thermometers.tabulate(
            self.sizes,
            self.heat * self.cycles.warmth(ends),
            ends >= self.cycles.first_sampling_step,
            kinetic,
            configurational,
        )
        rates = np.array([(state.step_size / self.unit_step) ** 2 for state in states])
        num_divergent = sum(state.num_divergent for state in states)
        total = sum(state.num_trajectories for state in states)
        lower = f"Lower learning_rate from {rates.min():.2g}"
        larger = " Raise batch_size: minibatch noise heats a chain, and does not cool with it."
        larger = larger if self.settings.batch_size < self.num_rows else ""
        outcome = chains.chain_outcome(
            self.target,
            np.array([state.draws for state in states]),
            readings,
            {"num_divergences": num_divergent, "learning_rate": rates},
            convergence.check_divergences(num_divergent, total, f"{lower}."),
            if_hot=f"{lower} if it is too hot, or raise num_burn_in and cycle_length.{larger}",
            if_slow=f"Raise cycle_length or num_cycles.{larger}",
        )
        if self.tunes_step:
            outcome.tuned["learning_rate"] = float(rates.min())
        return outcome

    def _survey(self, state: _Chain) -> _Chain:
        """Renew the masses and the step. Once sampling has begun, the step can only fall."""
        first_sampling = self.cycles.first_sampling_step
        burning_in = state.step <= first_sampling
        mode = self.settings.preconditioner
        renew_mass = mode == "adaptive" or (mode == "frozen" and burning_in)
        wait = max(_MIN_RENEWAL, self.num_rows // self.settings.batch_size)
        if state.step < first_sampling:  # the landscape changes fastest at the start
            next_survey = min(state.step + min(wait, 10 + state.step // 2), first_sampling)
        else:
            next_survey = state.step + (
                wait if renew_mass and not burning_in else max(wait, self.cycles.length)
            )
        state = state._replace(next_survey=next_survey)
        if not (renew_mass or self.tunes_step):
            return state

        randomness = self._randomness(state, 1, state.step, tuning.NUM_PROBES)
        found = tuning.survey(self.target, state.phase, state.stiffest, *randomness, renew_mass)
        if not np.isfinite(found.curvature):
            return state._replace(step_size=min(state.step_size, self.unit_step))
        state = state._replace(phase=found.phase, stiffest=found.stiffest)
        if not self.tunes_step:
            return state
        stable = state.caution * tuning.stable_step(found)
        # Early in the burn-in, heat does no harm.
        bearable = self.heat * 16 ** min(
            4, max(0, first_sampling - state.step) / self.cycles.length
        )
        sizes = np.array(list(self.sizes.values()))
        cool = tuning.cool_step(found, sizes, self.settings.momentum_decay, bearable)
        if burning_in:
            step = min(stable, max(cool, _LEAST_COOL_STEP * stable), 2 * state.step_size)
            return state._replace(step_size=step, caution=min(1.0, 1.5 * state.caution))
        return state._replace(step_size=min(state.step_size, 1.5 * stable))

    def _retreat(self, state: _Chain) -> _Chain:
        """Go back to the start of a stretch that diverged, to try it with half the step."""
        if state.caution < 0.5**_MAX_HALVINGS:
            raise SamplingError(
                "SGHMC diverges at any step size. Look for a NaN or a jump in the likelihood, "
                "or use backend='nested'."
            )
        return state._replace(
            step_size=state.step_size / 2,
            caution=state.caution / 2,
            num_divergent=state.num_divergent + (state.step >= self.cycles.first_sampling_step),
        )

    def _end_cycle(self, state: _Chain) -> _Chain:
        reading = _Reading(*jax.device_get(_read(self.target, state.phase, state.centre)))
        state = state._replace(readings=(*state.readings, reading))
        if state.step <= self.cycles.first_sampling_step:
            return state._replace(centre=state.phase.position)
        draw = np.concatenate(
            [np.asarray(state.phase.position[name]).ravel() for name in self.sizes]
        )
        return state._replace(draws=(*state.draws, draw))

    def _randomness(self, state: _Chain, stream: int, first: int, count: int) -> tuple[Any, Any]:
        """Words for the noise, and rows for the batches."""
        rng = np.random.default_rng([state.seed, stream, state.num_trajectories, 1])
        rows = chains.batch_rows(
            state.seed + stream, self.num_rows, self.settings.batch_size, first, count
        )
        return rng.integers(2**32, size=(count, 2), dtype=np.uint32), rows

    def _energy(self, phase: Phase, seed: int) -> float:
        """The total energy, with the potential always on the chain's first batch."""
        rows = chains.batch_rows(seed, self.num_rows, self.settings.batch_size, 0, 1)
        return float(_total_energy(self.target, phase, rows))


@jit_loop()
def _total_energy(target: Target, phase: Phase, rows: jax.Array | None) -> jax.Array:
    kinetic = sum(jnp.sum(phase.momentum[name] ** 2) / mass for name, mass in phase.mass.items())
    return kinetic / 2 - target.heat * chains.on_batch(target, rows, 0).log_density(phase.position)


@jit_loop()
def _read(target: Target, phase: Phase, centre: Values) -> tuple[jax.Array, jax.Array]:
    score = jax.grad(target.log_density)(phase.position)
    configurational = chains.configurational(target, phase.position, centre, score)
    return kinetic_temperatures(target, phase), configurational
