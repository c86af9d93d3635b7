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

from bnnz._backends.chains.sghmc import tuning
from bnnz._backends.chains.sghmc.run import Chain, SGHMCSampler
from bnnz._backends.kernels.langevin import Phase, kinetic_temperatures, shaped
from bnnz._compile.cache import jit_loop
from bnnz._target.target import Target, Values

Bend = Callable[[int, Values], tuple[Values, Values]]

# Of the temperature, at the full step. An epoch's batches have noises that sum to zero, so the
# positions, which take an epoch or more to relax, are heated far less than the momenta.
_MOST_HEATING = 0.2
# Of the temperature too. Where a network fits nearly every row, one bad row can start a burst that
# feeds itself. It is over before the next draw, so the kinetic thermometer would not show it.
_BURST = 0.6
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
        words, rows = self._randomness(state, 1, state.step, tuning.NUM_PROBES)

        def bend(index: int, direction: Values) -> tuple[Values, Values]:
            position = state.phase.position
            return jax.device_get(_bend(target, position, direction, rows[index], words[index]))

        rng, widest = np.random.default_rng(words[0]), _INPUTS_PER_ROW * len(rows[0])
        phase = weighed(state.phase, bend, rng, self._gains(state), widest)
        state = state._replace(next_survey=self._next_survey(state.step))
        if phase is None or not math.isfinite(curvature := _greatest_curvature(phase, bend, rng)):
            return state._replace(step_size=min(state.step_size, self.unit_step))
        step = state.caution * tuning.TURN / max(1.0, curvature) ** 0.5
        if (rate := self.settings.learning_rate) is not None and not self._is_arriving(state):
            step = min(step, self._unit_step(phase) * math.sqrt(rate))
        return self._with_step(state._replace(phase=phase), step)

    def _is_arriving(self, state: Chain) -> bool:
        return state.step < _COOLING * self.cycles.first_sampling_step

    def _gains(self, state: Chain) -> dict[str, float]:
        """The mass that each tensor needs for a unit of noise, as in `tuning.cool_step`."""
        decay = self.settings.momentum_decay
        heat = tuning.unreadable_heat(np.array(list(self.sizes.values())))
        heat = np.minimum(_MOST_HEATING, heat / self.cycles.heat_at_draw(decay))
        bearable = self._bearable(state.step)
        if self._is_arriving(state):
            # A chain that is still falling bears a share of its speed, or else it would crawl.
            bearable = max(bearable, self._kinetic(state.phase) - bearable)
        gains = tuning.TURN**2 / (heat * bearable * (1 - decay**2))
        return dict(zip(self.sizes, gains.tolist(), strict=True))

    def _bearable(self, step: int) -> float:
        """The temperature of which the heat is a share. A new cold chain first travels warm."""
        share = min(1.0, step / (_COOLING * self.cycles.first_sampling_step))
        return self.target.dynamics_temperature ** (1 if self.target.start else share)

    def _kinetic(self, phase: Phase) -> float:
        readings = kinetic_temperatures(self.target, phase)
        return float(np.average(readings, weights=list(self.sizes.values())))

    def _was_stable(self, target: Target, state: Chain, phase: Phase) -> bool:
        """The first descent heats a chain too, and does no harm, however long it lasts."""
        usual = target.dynamics_temperature * (1 + 4 * math.sqrt(2 / target.dimension))
        most = usual + _BURST * self._bearable(state.step)
        is_early = 4 * state.step < self.cycles.first_sampling_step
        is_calm = is_early or self._kinetic(phase) < most or self._kinetic(state.phase) > most
        return is_calm and super()._was_stable(target, state, phase)


def weighed(
    phase: Phase, bend: Bend, rng: np.random.Generator, gains: dict[str, float], widest: int
) -> Phase | None:
    """A direction's mass is its tensor's mean curvature, plus its own noise times the gain."""
    gradients, curvatures = [], []
    for index in range(tuning.NUM_PROBES):
        direction = _signs(phase.position, rng)
        gradient, bent = bend(index, direction)
        gradients.append(gradient)
        curvatures.append({name: np.mean(direction[name] * bent[name]) for name in bent})
    masses, shapes = {}, {}
    for name, gain in gains.items():
        noise = np.array([gradient[name] for gradient in gradients], float)
        noise, seen = noise - noise.mean(axis=0), np.array([c[name] for c in curvatures], float)
        curvature = abs(seen.mean()) + seen.std() / len(seen) ** 0.5
        mass = curvature + gain * np.mean(noise**2)
        if not 0 < mass < math.inf:
            return None
        # Heat raises the noise, so a mass that fell all the way at each lull would oscillate.
        damped = max(mass, math.sqrt(mass * float(phase.mass[name])))
        masses[name] = np.asarray(damped, phase.position[name].dtype)
        if noise.ndim == 3 and 1 < noise.shape[2] <= widest:
            # Axes and variances come from different batches, or the least would be far too small.
            first, second = noise.reshape(2, -1, noise.shape[2])
            axes = np.linalg.eigh(first.T @ first)[1]
            own = curvature + gain * np.mean((second @ axes) ** 2, axis=0)
            shapes[name] = (axes * np.sqrt(mass / own) @ axes.T).astype(masses[name].dtype)
    return tuning.with_masses(phase, jax.device_put(masses))._replace(shapes=jax.device_put(shapes))


def _greatest_curvature(phase: Phase, bend: Bend, rng: np.random.Generator) -> float:
    """Over the mass, on one batch, by power iteration."""

    def lightened(vector: Values) -> Values:
        return {n: shaped(phase, n, part) / phase.mass[n] ** 0.5 for n, part in vector.items()}

    vector, size = _signs(phase.position, rng), 1.0
    for _ in range(tuning.POWER_STEPS):
        vector = lightened(bend(0, lightened(optax.tree.scale(1 / size, vector)))[1])
        size = float(optax.tree.norm(vector))
        if not size > 0:
            break
    return size


def _signs(like: Values, rng: np.random.Generator) -> Values:
    return jax.tree.map(lambda part: rng.choice(np.array([-1, 1], part.dtype), part.shape), like)


@jit_loop()
def _bend(
    target: Target, position: Values, direction: Values, rows: jax.Array, words: jax.Array
) -> tuple[Values, Values]:
    batch = target.on_rows(rows, words)
    return tuning.slope_and_bend(batch, position, direction, target.dynamics_temperature)
