"""SGHMC's preconditioner for a dense network: a mass for each direction of each layer's inputs.

Minibatch noise limits the step size of such a chain, and most of the noise lies in the few
directions along which a layer's inputs vary most. Giving those directions large masses lets the
others move tens of times as fast. Masses for each output would become outdated whenever a dead unit
became active again, and the chain would diverge.

With full-batch gradients, only the curvature limits the step size, and small batches serve only to
find the directions. Such a chain needs little friction, so it is no slower at a low temperature
than at a high one.
"""

import math
from typing import Any

import jax
import numpy as np
from scipy import stats

from bnnz._backends.chains.schedules import Cycles
from bnnz._backends.chains.sghmc import directions, kinks, tuning
from bnnz._backends.chains.sghmc.preconditioner import Chain, Preconditioner
from bnnz._compile.options import on_accelerator
from bnnz._kernels import hyperparameters
from bnnz._kernels.langevin import Phase, kinetic_temperatures
from bnnz._target.target import Target, Values

# The largest excess temperature at the full step, as a fraction of the temperature. The noises of
# an epoch's batches sum to zero, so the positions, which take an epoch or more to relax, have far
# less excess than the momenta.
_MOST_EXCESS = 0.2
# The excess temperature, as a fraction of the temperature, that counts as a burst. When a network
# fits nearly every row, one badly fitted row can start a self-reinforcing burst of kinetic energy.
# It ends before the next draw, so the kinetic temperature of the draws would not show it.
_BURST = 0.6
# The probability, per chunk of steps, that chance alone exceeds the further allowance for a small
# model's fluctuations.
_FALSE_BURST = 1e-8
# The fraction of the burn-in over which the tolerated excess temperature falls to its final value.
_COOLING = 0.75

# The remaining constants are for full-batch steps.
_PROBE_ROWS = 1024
# A block of rows this small stays in a core's cache from the forward pass to the backward one.
# Fewer rows would make slow matrix products, and a few blocks fit in the shared cache together.
_CACHED_VALUES, _LEAST_BLOCK, _FEW_BLOCKS = 2**18, 256, 32
# The phase advance per step, in radians. A ReLU network's curvature fluctuates, and at 1.2 its
# chains often overheat or diverge.
_EXACT_TURN = 0.85
# The least mass, as a fraction of the tensor's mean curvature. The prior's curvature is at most
# that mean, so its ratio to a mass stays in the hundreds, which the stiffest direction reaches
# anyway.
_LEAST_MASS = 0.01


def probe_size(num_rows: int) -> int:
    """The size of the batches that find the directions, when the steps use all the rows."""
    return min(_PROBE_ROWS, num_rows // 2)


class ByDirection(Preconditioner):
    """Masses by direction. It also chooses the step size, and freezes both after burn-in."""

    least_wait = 500
    most_chunk = 100  # a burst can be detected only at the end of a chunk
    when_given = " with preconditioner='directions'"

    def __init__(self, settings: Any, target: Target, cycles: Cycles) -> None:
        super().__init__(settings, target, cycles)
        self.scales = hyperparameters.find(target)
        self.is_noisy = settings.batch_size < target.num_rows
        self.probe_size = settings.batch_size if self.is_noisy else probe_size(target.num_rows)
        size = max(_LEAST_BLOCK, _CACHED_VALUES // target.program.footprint)
        is_cut = not (self.is_noisy or on_accelerator() or target.program.is_random)
        if is_cut and target.num_rows > _FEW_BLOCKS * size:
            self.block_size = size
        # A survey then costs thirty steps, and a chain that is given a start has already descended.
        if target.start and not self.is_noisy:
            self.first_wait = self.least_wait

    def tunes_step(self, state: Chain) -> bool:
        """Always true: a given learning rate only caps the step, from late in the burn-in."""
        return True

    def first_shapes(self, position: Values) -> Values:
        return {
            name: np.eye(part.shape[1], dtype=part.dtype)  # type: ignore[misc]
            for name, part in position.items()
            if directions.has_directions(part.shape, self.probe_size)
        }

    def step_of_unit_rate(self, phase: Phase) -> float:
        """The rate refers to the heaviest direction, so that it is also safe with scalar masses."""
        least = {n: np.linalg.eigvalsh(shape)[0] for n, shape in (phase.shapes or {}).items()}
        masses = (float(mass / least.get(name, 1) ** 2) for name, mass in phase.mass.items())
        return self.unit_step * math.sqrt(max(masses))

    def is_calm(self, state: Chain, phase: Phase) -> bool:
        """Whether there was no burst of kinetic energy. The initial descent does not count."""
        dimension = self.target.dimension
        by_chance = stats.chi2.isf(_FALSE_BURST, dimension) / dimension
        most = self.target.dynamics_temperature * by_chance + _BURST * self._bearable(state.step)
        is_early = 4 * state.step < self.cycles.first_sampling_step
        return is_early or self._kinetic(phase) < most or self._kinetic(state.phase) > most

    def surveyed(self, state: Chain, target: Target) -> Chain:
        phase, curvature = self._measured(state, target)
        if phase is None or not math.isfinite(curvature):
            return state._replace(step_size=min(state.step_size, self.unit_step))
        step = state.caution * self._turn(state) / max(1.0, curvature) ** 0.5
        if (rate := self.settings.learning_rate) is not None and not self._is_arriving(state):
            step = min(step, self.step_of_unit_rate(phase) * math.sqrt(rate))
        if not (self.is_noisy or state.step):
            phase = _with_thermal_momentum(phase, target.dynamics_temperature, state.seed)
        return self.with_step(state._replace(phase=phase), step)

    def _measured(self, state: Chain, target: Target) -> tuple[Phase | None, float]:
        """Return the phase under new masses, and the largest mass-scaled curvature."""
        key_data, rows = state.randomness(1, tuning.NUM_PROBES, self.probe_size, target.num_rows)
        position = state.phase.position

        def on_batch(batch: Any, own_key_data: Any, direction: Values) -> tuple[Values, Values]:
            found = directions.slope_and_bend(target, position, direction, batch, own_key_data)
            return jax.device_get(found)

        def hessian(direction: Values) -> Values:
            return on_batch(rows[0] if self.is_noisy else None, key_data[0], direction)[1]

        def rule(name: str, curvature: float, noise: float) -> tuple[float, float]:
            least, gain = if_smooth(name, curvature, noise)
            return least + slowing**2 * kinks.crowded(kinked[name], curvature), gain

        if_smooth = self._noisy_masses(state) if self.is_noisy else _noiseless_masses
        kinked = kinks.curvatures(target, position)
        slowing = self._turn(state) / kinks.longest_turn(self.decay)
        rng = np.random.default_rng(key_data[0])
        phase = directions.with_masses_by_direction(
            state.phase,
            lambda index, direction: on_batch(rows[index], key_data[index], direction),
            rng,
            rule,
            self.probe_size,
            self.scales,
        )
        if phase is None:
            return None, math.nan
        return phase, directions.greatest_curvature(phase, hessian, rng)

    def _turn(self, state: Chain) -> float:
        """The phase advance of the fastest oscillation in one step, in radians.

        With full-batch gradients, a longer step is exact only under BAOAB, and it would resonate
        with the restarts of a cosine schedule. A new chain takes a shorter step, because its units
        saturate if it overheats.
        """
        if self.is_noisy:
            return tuning.TURN
        if not self.target.start and self._is_arriving(state):
            return tuning.TURN / 2
        is_exact = (self.settings.integrator, self.settings.schedule) == ("baoab", "constant")
        return _EXACT_TURN if is_exact else tuning.TURN

    def _is_arriving(self, state: Chain) -> bool:
        return state.step < _COOLING * self.cycles.first_sampling_step

    def _noisy_masses(self, state: Chain) -> directions.MassRule:
        """Mass is the tensor's mean curvature plus a term for noise, as in `tuning.cool_step`."""
        heat = tuning.undetectable_excess(np.array(list(self.sizes.values())))
        heat = np.minimum(_MOST_EXCESS, heat / self.cycles.excess_at_draw(self.decay))
        bearable = self._bearable(state.step)
        if self._is_arriving(state):
            # A chain that is still descending tolerates an excess in proportion to its kinetic
            # temperature. Otherwise it would move very slowly.
            bearable = max(bearable, self._kinetic(state.phase) - bearable)
        gains = tuning.TURN**2 / (heat * bearable * (1 - self.decay**2))
        by_name = dict(zip(self.sizes, gains.tolist(), strict=True))
        return lambda name, curvature, _: (curvature, by_name[name])

    def _bearable(self, step: int) -> float:
        """The temperature to which the tolerated excess is relative.

        For a new chain it moves geometrically from 1 to the target's during the burn-in.
        """
        share = min(1.0, step / (_COOLING * self.cycles.first_sampling_step))
        return self.target.dynamics_temperature ** (1 if self.target.start else share)

    def _kinetic(self, phase: Phase) -> float:
        readings = kinetic_temperatures(self.target, phase)
        return float(np.average(readings, weights=list(self.sizes.values())))


def _noiseless_masses(name: str, curvature: float, noise: float) -> tuple[float, float]:
    """Divide a tensor's curvature among its directions in proportion to their gradient noise."""
    return (_LEAST_MASS * curvature, curvature / noise) if noise > 0 else (curvature, 0.0)


def _with_thermal_momentum(phase: Phase, temperature: float, seed: int) -> Phase:
    """Draw the momenta at the temperature, which weak friction takes hundreds of steps to reach."""
    rng = np.random.default_rng(seed)

    def thermal(like: jax.Array, mass: jax.Array) -> jax.Array:
        sd = math.sqrt(temperature * float(mass))
        return jax.device_put(rng.normal(0, sd, like.shape).astype(like.dtype))

    return phase._replace(momentum=jax.tree.map(thermal, phase.momentum, phase.mass))
