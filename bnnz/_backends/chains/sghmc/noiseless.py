"""Masses by direction with all the rows in each step, so that curvature alone limits the step.

With no noise to shed, a chain needs little friction, and coasts along the directions in which a
minibatch chain diffuses. So a cold chain is no slower than a warm one.
"""

import math
from typing import Any

import jax
import numpy as np

from bnnz._backends.chains.sghmc import tuning
from bnnz._backends.chains.sghmc.run import Chain
from bnnz._backends.chains.sghmc.whitened import MassRule, WhitenedSampler
from bnnz._compile.options import on_accelerator
from bnnz._target.target import Target

_PROBE_ROWS = 1024
# A block of rows this small stays in a core's cache from the forward pass to the backward one.
# Fewer rows would make slow matrix products, and a few blocks fit in the shared cache together.
_CACHED_VALUES, _LEAST_BLOCK, _FEW_BLOCKS = 2**18, 256, 32
_EXACT_TURN = 0.85  # a ReLU network's curvature wanders: at 1.2 its chains often heat or diverge
# Of its tensor's mean curvature. The prior's is at most that, so its ratio to a mass stays within
# the hundreds that the stiffest direction has anyway.
_LEAST_MASS = 0.01


def probe_size(num_rows: int) -> int:
    """The rows in each of the batches that find the directions."""
    return min(_PROBE_ROWS, num_rows // 2)


class NoiselessSampler(WhitenedSampler):
    """Small batches serve only to find the directions."""

    def __init__(self, settings: Any, target: Target) -> None:
        super().__init__(settings, target)
        self.probe_size = probe_size(self.num_rows)
        size = max(_LEAST_BLOCK, _CACHED_VALUES // target.program.footprint)
        is_cut = not on_accelerator() and not target.program.is_random
        if is_cut and self.num_rows > _FEW_BLOCKS * size:
            self.block_size = size
        if target.start:  # a survey costs thirty steps, and this chain is past its first descent
            self.first_wait = self.least_wait

    def _survey(self, state: Chain, target: Target) -> Chain:
        """From rest, friction this weak would take hundreds of steps to warm a chain."""
        state = super()._survey(state, target)
        if state.step:
            return state
        rng, phase = np.random.default_rng(state.seed), state.phase

        def thermal(like: jax.Array, mass: jax.Array) -> jax.Array:
            sd = math.sqrt(target.dynamics_temperature * float(mass))
            return jax.device_put(rng.normal(0, sd, like.shape).astype(like.dtype))

        momentum = jax.tree.map(thermal, phase.momentum, phase.mass)
        return state._replace(phase=phase._replace(momentum=momentum))

    def _turn(self, state: Chain) -> float:
        """A long step is exact only under BAOAB, and resonates with a cosine's restarts.

        A new chain that overheats saturates its units. Its masses then fall, and it runs away.
        """
        if not self.target.start and self._is_arriving(state):
            return tuning.TURN / 2
        is_exact = (self.settings.integrator, self.settings.schedule) == ("baoab", "constant")
        return _EXACT_TURN if is_exact else tuning.TURN

    def _mass_rule(self, state: Chain) -> MassRule:
        """A tensor's curvature is shared among its directions as its gradient's noise is."""
        return lambda _, curvature, noise: (
            (_LEAST_MASS * curvature, curvature / noise) if noise > 0 else (curvature, 0.0)
        )
