"""SGHMC for a large dense network, with a mass for each direction of each layer's inputs.

Minibatch noise is what limits such a chain's step, and most of it lies in the few directions along
which a layer's inputs vary most. With those made heavy, the rest move tens of times as fast. Masses
by output would go stale, and the chain diverge, whenever a dead unit revived.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
import optax
from scipy import stats

from bnnz._backends.chains.sghmc import kinks, tuning
from bnnz._backends.chains.sghmc.run import Chain, SGHMCSampler
from bnnz._backends.kernels.langevin import Phase, kinetic_temperatures, shaped
from bnnz._compile.cache import jit_loop
from bnnz._target.target import Target, Values

Bend = Callable[[int, Values], tuple[Values, Values]]
# From a tensor's name, mean curvature and mean noise: its least mass, and that for a unit of noise.
MassRule = Callable[[str, float, float], tuple[float, float]]

# Of the temperature, at the full step. An epoch's batches have noises that sum to zero, so the
# positions, which take an epoch or more to relax, are heated far less than the momenta.
_MOST_HEATING = 0.2
# Of the temperature too. Where a network fits nearly every row, one bad row can start a burst that
# feeds itself. It is over before the next draw, so the kinetic thermometer would not show it.
_BURST = 0.6
_FALSE_BURST = 1e-8  # the chance, in a stretch, of the heat that is allowed a small model besides
_COOLING = 0.75  # of the burn-in, over which the heat that is borne falls to the target's
_INPUTS_PER_ROW = 2  # of a batch. A wider layer's matrix would cost more than its gradient


class WhitenedSampler(SGHMCSampler):
    """It chooses its own step, and freezes it with the masses when the burn-in ends."""

    least_wait = 500
    most_chunk = 100  # a burst shows only at the end of one
    when_given = " with preconditioner='directions'"

    def _is_warm(self) -> bool:
        """Directions that only the prior holds would not spread in one cycle."""
        return True

    def _tunes_step(self, state: Chain) -> bool:
        """A given learning rate is only a ceiling, once the chain has arrived."""
        return True

    def _unit_step(self, phase: Phase) -> float:
        """A rate is that of the heaviest direction, so that it is safe with scalar masses too."""
        least = {n: np.linalg.eigvalsh(shape)[0] for n, shape in (phase.shapes or {}).items()}
        masses = (float(mass / least.get(name, 1) ** 2) for name, mass in phase.mass.items())
        return self.unit_step * math.sqrt(max(masses))

    def _survey(self, state: Chain, target: Target) -> Chain:
        words, rows = self._randomness(state, 1, tuning.NUM_PROBES, self.probe_size)
        position, is_full = state.phase.position, self.settings.batch_size == self.num_rows

        def bend(index: int, direction: Values) -> tuple[Values, Values]:
            return jax.device_get(_bend(target, position, direction, rows[index], words[index]))

        def hessian(direction: Values) -> Values:
            batch = None if is_full else rows[0]
            return jax.device_get(_bend(target, position, direction, batch, words[0])[1])

        def rule(name: str, curvature: float, noise: float) -> tuple[float, float]:
            least, gain = if_smooth(name, curvature, noise)
            return least + slowing**2 * kinks.crowded(kinked[name], curvature), gain

        if_smooth, kinked = self._mass_rule(state), kinks.curvatures(target, position)
        slowing = self._turn(state) / kinks.longest_turn(self.settings.momentum_decay)
        rng, widest = np.random.default_rng(words[0]), _INPUTS_PER_ROW * len(rows[0])
        phase = weighed(state.phase, bend, rng, rule, widest, self.scales)
        state = state._replace(next_survey=self._next_survey(state.step))
        curvature = math.nan if phase is None else _greatest_curvature(phase, hessian, rng)
        if phase is None or not math.isfinite(curvature):
            return state._replace(step_size=min(state.step_size, self.unit_step))
        step = state.caution * self._turn(state) / max(1.0, curvature) ** 0.5
        if (rate := self.settings.learning_rate) is not None and not self._is_arriving(state):
            step = min(step, self._unit_step(phase) * math.sqrt(rate))
        return self._with_step(state._replace(phase=phase), step)

    def _turn(self, state: Chain) -> float:
        """The radians a step of the fastest oscillation."""
        return tuning.TURN

    def _is_arriving(self, state: Chain) -> bool:
        return state.step < _COOLING * self.cycles.first_sampling_step

    def _mass_rule(self, state: Chain) -> MassRule:
        """The tensor's mean curvature, and what the noise needs, as in `tuning.cool_step`."""
        decay = self.settings.momentum_decay
        heat = tuning.unreadable_heat(np.array(list(self.sizes.values())))
        heat = np.minimum(_MOST_HEATING, heat / self.cycles.heat_at_draw(decay))
        bearable = self._bearable(state.step)
        if self._is_arriving(state):
            # A chain that is still falling bears a share of its speed, or else it would crawl.
            bearable = max(bearable, self._kinetic(state.phase) - bearable)
        gains = tuning.TURN**2 / (heat * bearable * (1 - decay**2))
        by_name = dict(zip(self.sizes, gains.tolist(), strict=True))
        return lambda name, curvature, _: (curvature, by_name[name])

    def _bearable(self, step: int) -> float:
        """The temperature of which the heat is a share. A new cold chain first travels warm."""
        share = min(1.0, step / (_COOLING * self.cycles.first_sampling_step))
        return self.target.dynamics_temperature ** (1 if self.target.start else share)

    def _kinetic(self, phase: Phase) -> float:
        readings = kinetic_temperatures(self.target, phase)
        return float(np.average(readings, weights=list(self.sizes.values())))

    def _was_stable(self, target: Target, state: Chain, phase: Phase) -> bool:
        """The first descent heats a chain too, and does no harm, however long it lasts."""
        by_chance = stats.chi2.isf(_FALSE_BURST, target.dimension) / target.dimension
        most = target.dynamics_temperature * by_chance + _BURST * self._bearable(state.step)
        is_early = 4 * state.step < self.cycles.first_sampling_step
        is_calm = is_early or self._kinetic(phase) < most or self._kinetic(state.phase) > most
        return is_calm and super()._was_stable(target, state, phase)


def weighed(
    phase: Phase,
    bend: Bend,
    rng: np.random.Generator,
    rule: MassRule,
    widest: int,
    scales: tuple[str, ...],
) -> Phase | None:
    """A direction's mass is its tensor's least, plus its own noise times the tensor's gain.

    A log precision among the `scales` that is far too low has a steep slope and no curvature. Their
    sum is the curvature that it will meet, so with that mass it is not flung past its mode.
    """
    gradients, curvatures = [], []
    for index in range(tuning.NUM_PROBES):
        direction = _signs(phase.position, rng)
        gradient, bent = bend(index, direction)
        gradients.append(gradient)
        curvatures.append({name: np.mean(direction[name] * bent[name]) for name in bent})
    masses, shapes = {}, {}
    for name in phase.position:
        slopes = np.array([gradient[name] for gradient in gradients], float)
        noise, seen = slopes - slopes.mean(axis=0), np.array([c[name] for c in curvatures], float)
        curvature = abs(seen.mean()) + seen.std() / len(seen) ** 0.5
        curvature += np.mean(abs(slopes)) if name in scales else 0.0
        least, gain = rule(name, curvature, variance := float(np.mean(noise**2)))
        mass = least + gain * variance
        if not 0 < mass < math.inf:
            return None
        # Heat raises the noise, so a mass that fell all the way at each lull would oscillate.
        damped = max(mass, math.sqrt(mass * float(phase.mass[name])))
        masses[name] = np.asarray(damped, phase.position[name].dtype)
        if noise.ndim == 3 and 1 < noise.shape[2] <= widest:
            # Axes and variances come from different batches, or the least would be far too small.
            first, second = noise.reshape(2, -1, noise.shape[2])
            axes = np.linalg.eigh(first.T @ first)[1]
            own = least + gain * np.mean((second @ axes) ** 2, axis=0)
            shapes[name] = (axes * np.sqrt(mass / own) @ axes.T).astype(masses[name].dtype)
    return tuning.with_masses(phase, jax.device_put(masses))._replace(shapes=jax.device_put(shapes))


def _greatest_curvature(
    phase: Phase, hessian: Callable[[Values], Values], rng: np.random.Generator
) -> float:
    """Over the mass, by power iteration."""

    def lightened(vector: Values) -> Values:
        return {n: shaped(phase, n, part) / phase.mass[n] ** 0.5 for n, part in vector.items()}

    vector, size = _signs(phase.position, rng), 1.0
    for _ in range(tuning.POWER_STEPS):
        vector = lightened(hessian(lightened(optax.tree.scale(1 / size, vector))))
        size = float(optax.tree.norm(vector))
        if not size > 0:
            break
    return size


def _signs(like: Values, rng: np.random.Generator) -> Values:
    return jax.tree.map(lambda part: rng.choice(np.array([-1, 1], part.dtype), part.shape), like)


@jit_loop()
def _bend(
    target: Target, position: Values, direction: Values, rows: jax.Array | None, words: jax.Array
) -> tuple[Values, Values]:
    batch = target.on_rows(rows, words)
    return tuning.slope_and_bend(batch, position, direction, target.dynamics_temperature)
