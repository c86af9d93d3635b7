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
from bnnz._target.target import Target

_PROBE_ROWS = 1024
# Of its tensor's mean curvature. The prior's is at most that, so its ratio to a mass stays within
# the hundreds that the stiffest direction has anyway.
_LEAST_MASS = 0.01


class NoiselessSampler(WhitenedSampler):
    """Small batches serve only to find the directions."""

    def __init__(self, settings: Any, target: Target) -> None:
        super().__init__(settings, target)
        self.probe_size = min(_PROBE_ROWS, self.num_rows // 2)
        if settings.integrator == "baoab":  # Euler's bias would grow with the step
            self.turn = 2 * tuning.TURN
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

    def _mass_rule(self, state: Chain) -> MassRule:
        """A tensor's curvature is shared among its directions as its gradient's noise is."""
        return lambda _, curvature, noise: (
            (_LEAST_MASS * curvature, curvature / noise) if noise > 0 else (curvature, 0.0)
        )
