"""The course of an SGHMC chain: cycles, tuning, recovery from divergence, and readings."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bnnz._backends.base import OneRound, Outcome, host_seed
from bnnz._backends.chains import checks
from bnnz._backends.chains.chunks import gradients_per_call
from bnnz._backends.chains.schedules import Cycles
from bnnz._backends.chains.sghmc import kinks, tuning
from bnnz._backends.kernels import hyperparameters
from bnnz._backends.kernels.langevin import (
    Phase,
    Steps,
    kinetic_temperatures,
    simulate,
    simulate_unwatched,
    step_size,
)
from bnnz._compile.cache import jit_loop
from bnnz._compile.options import on_accelerator
from bnnz._core.errors import SamplingError
from bnnz._diagnostics import convergence, thermometers
from bnnz._model.execution import random_words
from bnnz._target import batches, origin
from bnnz._target.rows import mean_over
from bnnz._target.target import Target, Values

_MIN_CHUNK = 50  # steps between the checks of stability, which cost about one
_MAX_HALVINGS = 20  # a step a million times below the stable one is not what diverges
_LEAST_COOL_STEP = 0.01  # of the stable step: a chain any slower would only look cool
# Under adaptive masses, a sampling chain's step is cut only if it exceeds the stable one by this
# factor, so that the noise of the surveys does not ratchet it down.
_SLACK = 1.5
# Long before the draws, heating by minibatch noise does no harm. What is allowed grows by this
# factor for each cycle still to come, over at most `_LENIENT_CYCLES`.
_LENIENCE, _LENIENT_CYCLES = 16, 2
# The most that one survey raises the step by. One flat spot must not license a step that flings
# the chain away at the next steep one, and a hot chain meets many.
_ANNEALING_GROWTH, _BURN_IN_GROWTH = 1.1, 2.0
_RECOVERY = 1.2  # of the caution, at each survey: four make up for one divergence
# A stretch may gain an energy of T times (so much a dimension, plus a margin). Warming from rest
# gains T a dimension, and the margin covers the fluctuations of a small model.
_GAIN_PER_DIMENSION, _GAIN_MARGIN = 2, 50
_ROUNDING = 1e-4  # of the energy, in float32 sums


class _Reading(NamedTuple):
    kinetic: np.ndarray
    configurational: np.ndarray


class Chain(NamedTuple):
    phase: Phase
    seed: int
    stiffest: Values
    centre: Values  # of the configurational thermometer: where the last burn-in cycle ended
    step: int = 0
    step_size: float = math.inf
    caution: float = 1.0  # scales the stable step; a divergence halves it
    next_survey: int = 0
    num_trajectories: int = 0
    num_divergent: int = 0
    readings: tuple[_Reading, ...] = ()
    draws: tuple[np.ndarray, ...] = ()


class SGHMCSampler(OneRound[Chain]):
    """`SGHMC`, with its settings resolved, on one target."""

    settings: Any
    first_wait = 10  # steps: the potential changes fastest at the start, so the wait grows
    least_wait = 250  # steps between surveys, where an epoch is shorter than that
    most_chunk = math.inf
    block_size: int | None = None  # the rows of a step that are taken at a time, if not all
    when_given = ""  # what must be set with a learning rate

    def __init__(self, settings: Any, target: Target) -> None:
        self.settings, self.target, self.num_replicates = settings, target, settings.num_chains
        self.scales = hyperparameters.find(target)
        self.cycles = Cycles(
            settings.cycle_length,
            settings.num_annealing,
            settings.num_burn_in,
            settings.num_cycles,
            settings.schedule,
            self._is_warm(),
        )
        self.num_rows = target.num_rows
        per_call = gradients_per_call(target, settings.batch_size)
        self.chunk = int(min(max(per_call, _MIN_CHUNK), self.most_chunk, self.cycles.length))
        self.blocks = batches.full_pass(target, settings.batch_size)
        self.sizes, self.probe_size = checks.tensor_sizes(target), settings.batch_size
        self.unit_step = step_size(settings.integrator, 1.0, settings.momentum_decay, self.num_rows)

    def start(self, replicate: int, key: jax.Array) -> Chain:
        position = origin.first_pieces(self.target.for_chain(replicate), key, self.blocks)
        zeros = jax.tree.map(lambda piece: np.zeros(piece.shape, piece.dtype), position)
        mass = jax.tree.map(lambda piece: np.ones((), piece.dtype), position)
        phase, zeros = jax.device_put((Phase(position, zeros, mass), zeros))
        return Chain(phase, host_seed(key), zeros, phase.position)

    def advance(self, state: Chain) -> Chain:
        target = self.cycles.target_at(self.target, state.step)
        if state.step >= state.next_survey:
            state = self._survey(state, target)
        length = self.cycles.length
        count = min(self.chunk, length - state.step % length, state.next_survey - state.step)
        numbers = state.step + np.arange(self.chunk)
        dtype = jnp.result_type(float)
        steps = Steps(
            self.cycles.factor(numbers).astype(dtype),
            (target.dynamics_temperature * self.cycles.ramp(numbers)).astype(dtype),
            *self._randomness(state, 0, self.chunk, self.settings.batch_size),
        )
        scheme = self.settings.momentum_decay, self.settings.integrator, self.block_size
        run = simulate_unwatched if on_accelerator() else simulate
        phase = run(target, state.phase, steps, count, state.step_size, *scheme)
        state = state._replace(num_trajectories=state.num_trajectories + 1)
        if self._was_stable(target, state, phase):
            state = state._replace(phase=phase)
        elif self._tunes_step(state):
            return self._retreat(state)
        else:  # the user's step stands, so the chain loses this stretch
            state = state._replace(num_divergent=state.num_divergent + 1)
        state = state._replace(step=state.step + count)
        return state if state.step % length else self._end_cycle(state, target)

    def progress(self, state: Chain) -> float:
        return state.step / self.cycles.num_steps

    def finish(self, states: Sequence[Chain]) -> Outcome:
        ends = np.arange(self.cycles.length - 1, self.cycles.num_steps, self.cycles.length)
        kinetic, configurational = np.moveaxis(np.array([s.readings for s in states], float), 2, 0)
        temperatures = [
            self.cycles.target_at(self.target, int(end)).dynamics_temperature for end in ends
        ]
        readings = thermometers.tabulate(
            self.sizes,
            self.cycles.ramp(ends) * np.array(temperatures),
            ends >= self.cycles.first_sampling_step,
            kinetic,
            configurational,
        )
        rates = np.array(
            [(state.step_size / self._unit_step(state.phase)) ** 2 for state in states]
        )
        num_divergent = sum(state.num_divergent for state in states)
        total = sum(state.num_trajectories for state in states)
        lower = f"Lower learning_rate to {rates.min() / 4:.2g}{self.when_given}"
        larger = " Raise batch_size: minibatch noise heats a chain, and does not cool with it."
        larger = larger if self.settings.batch_size < self.num_rows else ""
        outcome = checks.chain_outcome(
            self.target,
            self.settings,
            np.array([state.draws for state in states]),
            readings,
            {"num_divergences": num_divergent, "learning_rate": rates},
            (convergence.check_divergences(num_divergent, total, f"{lower}."),),
            blocks=self.blocks,
            if_slow=larger,
            if_hot=f"{lower}, and cycle_length={2 * self.cycles.length} to travel as far, which "
            f"takes twice as long.{larger}",
        )
        if self.settings.learning_rate is None:
            outcome.tuned["learning_rate"] = float(f"{rates.min():.3g}")
        return outcome

    def _unit_step(self, phase: Phase) -> float:
        """The step of a learning rate of 1, which is that of the lightest tensor."""
        return self.unit_step

    def _is_warm(self) -> bool:
        """At temperature 0 a learned scale shrinks with its weights, and is slow to recover."""
        return not self.settings.num_annealing and bool(self.scales)

    def _tunes_step(self, state: Chain) -> bool:
        """A given learning rate goes with the masses, and so holds only once annealing is over."""
        return self.settings.learning_rate is None or state.step < self.cycles.first_burn_in_step

    def _survey(self, state: Chain, target: Target) -> Chain:
        """Renew the masses and the step, as far as the settings and the phase of the run allow."""
        mode = self.settings.preconditioner
        # A hot chain roams widely, and masses that follow it drive it out to saturated networks.
        renew_mass = mode != "none" and state.step >= self.cycles.first_burn_in_step
        state = state._replace(next_survey=self._next_survey(state.step))
        words, rows = self._randomness(state, 1, tuning.NUM_PROBES, self.probe_size)
        if not self._tunes_step(state):
            state = state._replace(step_size=self.unit_step * self.settings.learning_rate**0.5)
            if not renew_mass:
                return state
            if rows is not None and target.program.is_heavy(self.num_rows):
                return state._replace(phase=tuning.weigh(target, state.phase, words, rows))
        found = tuning.survey(target, state.phase, state.stiffest, words, rows, renew_mass)
        if not np.isfinite(found.curvature):
            return state._replace(step_size=min(state.step_size, self.unit_step))
        state = state._replace(phase=found.phase, stiffest=found.stiffest)
        return self._with_tuned_step(state, found, target) if self._tunes_step(state) else state

    def _next_survey(self, step: int) -> int:
        """Once an epoch, but sooner at the start, and at each change of phase.

        A step that followed the chain while it sampled would bias it, so then there are none.
        """
        cycles, wait = self.cycles, max(self.least_wait, self.num_rows // self.settings.batch_size)
        if step >= cycles.first_sampling_step:
            adaptive = self.settings.preconditioner == "adaptive"
            return step + wait if adaptive else cycles.num_steps
        annealing = step < cycles.first_burn_in_step
        end = cycles.first_burn_in_step if annealing else cycles.first_sampling_step
        return min(step + min(wait, self.first_wait + step // 2), end)

    def _with_tuned_step(self, state: Chain, found: tuning.Survey, target: Target) -> Chain:
        """Once sampling has begun, adaptive masses can only lower it."""
        stable = state.caution * tuning.stable_step(found)
        cycles_to_go = (self.cycles.first_sampling_step - state.step) / self.cycles.length
        if cycles_to_go < 0:
            most = min(stable, self._kink_step(found, target, 1.0))
            return state._replace(step_size=min(state.step_size, _SLACK * most))
        lenience = _LENIENCE ** min(_LENIENT_CYCLES, cycles_to_go)
        bearable = target.dynamics_temperature * lenience
        sizes, decay = np.array(list(self.sizes.values())), self.settings.momentum_decay
        cool = tuning.cool_step(found, sizes, decay, bearable, self.cycles.heat_at_draw(decay))
        step = min(stable, max(cool, _LEAST_COOL_STEP * stable))
        return self._with_step(state, min(step, self._kink_step(found, target, lenience)))

    def _kink_step(self, found: tuning.Survey, target: Target, lenience: float) -> float:
        smooth = abs(float(found.curvature))
        sharpest = max(
            kinks.crowded(curvature / float(found.phase.mass[name]), smooth)
            for name, curvature in kinks.curvatures(target, found.phase.position).items()
        )
        turn = kinks.longest_turn(self.settings.momentum_decay, lenience)
        return turn / math.sqrt(sharpest) if sharpest > 0 else math.inf

    def _with_step(self, state: Chain, wanted: float) -> Chain:
        annealing = state.step < self.cycles.first_burn_in_step
        growth = _ANNEALING_GROWTH if annealing else _BURN_IN_GROWTH
        step = min(wanted, growth * state.step_size)
        return state._replace(step_size=step, caution=min(1.0, _RECOVERY * state.caution))

    def _retreat(self, state: Chain) -> Chain:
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

    def _end_cycle(self, state: Chain, target: Target) -> Chain:
        readings = mean_over(self.blocks, _read, target, state.phase, state.centre)
        reading = _Reading(*jax.device_get(readings))
        state = state._replace(readings=(*state.readings, reading))
        if state.step <= self.cycles.first_sampling_step:
            return state._replace(centre=state.phase.position)
        draw = np.concatenate(
            [np.asarray(state.phase.position[name]).ravel() for name in self.sizes]
        )
        return state._replace(draws=(*state.draws, draw))

    def _randomness(self, state: Chain, stream: int, count: int, size: int) -> tuple[Any, Any]:
        """Words for the noise, and rows for `count` batches of this size."""
        rng = np.random.default_rng([state.seed, stream, state.num_trajectories, 1])
        rows = batches.batch_rows(state.seed + stream, self.num_rows, size, state.step, count)
        return random_words(rng, count), rows

    def _was_stable(self, target: Target, state: Chain, phase: Phase) -> bool:
        """Whether the energy, on one fixed batch, rose by no more than the noise explains."""
        rows = batches.batch_rows(state.seed, self.num_rows, self.settings.batch_size, 0, 1)
        before, after = (float(_total_energy(target, end, rows)) for end in (state.phase, phase))
        thermal = _GAIN_PER_DIMENSION * target.dimension + _GAIN_MARGIN
        allowed = target.dynamics_temperature * thermal + _ROUNDING * abs(before)
        if rows is not None or target.program.is_random:  # one batch's, or mask's, loss wanders
            allowed += self.num_rows
        if not self._tunes_step(state):  # a bold but stable step has a large energy error at first
            allowed += self.num_rows + abs(before)
        return after - before < allowed


@jit_loop()
def _total_energy(target: Target, phase: Phase, rows: jax.Array | None) -> jax.Array:
    kinetic = sum(jnp.sum(phase.momentum[name] ** 2) / mass for name, mass in phase.mass.items())
    return kinetic / 2 - target.dynamics_temperature * batches.on_batch(
        target, rows, 0
    ).log_density(phase.position)


@jit_loop()
def _read(target: Target, rows: Any, words: Any, phase: Phase, centre: Values) -> Any:
    score = jax.grad(target.on_rows(rows, words).log_density)(phase.position)
    configurational = checks.configurational(target, phase.position, centre, score)
    return kinetic_temperatures(target, phase), configurational
