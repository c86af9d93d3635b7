"""The maximum a posteriori estimate, computed with Optax."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bnnz._backends.base import Backend, OneRound, Outcome, Traits, given, host_seed
from bnnz._backends.chains.chunks import gradients_per_call
from bnnz._compile.cache import jit_loop
from bnnz._core.errors import (
    SamplingError,
    require_choice,
    require_count,
    require_flag,
    require_fraction,
    require_positive,
)
from bnnz._core.records import stored_as
from bnnz._diagnostics.report import Check
from bnnz._model import factors
from bnnz._model.execution import random_key_data
from bnnz._target import batches, origin
from bnnz._target.rows import mean_over
from bnnz._target.statistics import with_statistics
from bnnz._target.target import Target, Values, map_points

_SETTLED = 0.01  # nats per row


@stored_as("MAP")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MAP(Backend):
    """The maximum a posteriori (MAP) estimate, as a baseline for the posterior's predictions.

    It maximises the posterior density of the sites' values, as the model defines them. The learning
    rate decays to zero on a cosine schedule.

    bnnz chooses any setting that is left as None, and `Result.backend` shows the values it chose.

    Args:
        optimizer: Either "adam", or "sgd" for stochastic gradient descent with momentum.
        learning_rate: The initial learning rate. It applies to the mean loss per row.
        momentum_decay: The momentum of SGD, or the decay rate of Adam's first moment.
        batch_size: The number of rows in a minibatch. The default is all the rows, up to a limit of
            1,024, or of 128 for a convolutional or very large model.
        num_steps: The number of updates.
        use_prior: Whether to include the prior. False gives the maximum likelihood estimate.
    """

    optimizer: str = "adam"
    learning_rate: float | None = None
    momentum_decay: float = 0.9
    batch_size: int | None = None
    num_steps: int | None = None
    use_prior: bool = True

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, ("adam", "sgd"))
        require_positive("learning_rate", self.learning_rate, optional=True)
        if self.momentum_decay != 0:
            require_fraction("momentum_decay", self.momentum_decay)
        require_count("batch_size", self.batch_size, optional=True)
        require_count("num_steps", self.num_steps, optional=True)
        require_flag("use_prior", self.use_prior)

    def _traits(self) -> Traits:
        return Traits(
            is_point_estimate=True,
            needs_gradient=True,
            needs_purity=False,
            state_libraries=("optax",),
        )

    def _device_memory(self, target: Target) -> dict[str, float]:
        return {"batch_size": target.working_bytes(min(given(self.batch_size, 1), len(target.x)))}

    def _sampler(self, target: Target) -> "_Optimiser":
        if not self.use_prior:
            factors.require_roles(target.program.undeclared_factors, "The prior is left out")
        settings = dataclasses.replace(
            self,
            learning_rate=given(self.learning_rate, 0.01),
            batch_size=batches.resolve_batch_size(target, self.batch_size),
            num_steps=given(self.num_steps, 10_000),
        )
        return _Optimiser(settings, target.for_descent())


class _Descent(NamedTuple):
    position: Values
    optimiser: Any
    seed: int
    first_loss: float
    step: int = 0


class _Loss(NamedTuple):
    """The mean loss for a row, its gradient, and the log-likelihood of all the rows."""

    value: Any
    gradient: Any
    log_likelihood: Any


class _Optimiser(OneRound[_Descent]):
    settings: MAP
    num_replicates = 1

    def __init__(self, settings: MAP, target: Target) -> None:
        self.settings, self.target = settings, target
        self.num_steps, self.batch_size = (
            given(settings.num_steps, 0),
            given(settings.batch_size, 0),
        )
        self.chunk = min(gradients_per_call(target, self.batch_size), 1000)
        self.blocks = batches.full_pass(target, self.batch_size)

    def start(self, replicate: int, key: jax.Array) -> _Descent:
        position = origin.first_pieces(self.target, key, self.blocks)
        optimiser = _transformation(self.settings).init(position)
        state = _Descent(position, optimiser, host_seed(key), math.nan)
        return state._replace(first_loss=float(self._loss(state).value))

    def advance(self, state: _Descent) -> _Descent:
        count = min(self.chunk, self.num_steps - state.step)
        rows = batches.batch_rows(
            state.seed, self.target.num_rows, self.batch_size, state.step, self.chunk
        )
        rng = np.random.default_rng([state.seed, state.step, 1])
        key_data = random_key_data(rng, self.chunk)
        position, optimiser, _ = jax.block_until_ready(
            _descend(self.target, *state[:2], rows, key_data, count, self.settings)
        )
        return state._replace(position=position, optimiser=optimiser, step=state.step + count)

    def progress(self, state: _Descent) -> float:
        return state.step / self.num_steps

    def finish(self, states: Sequence[_Descent]) -> Outcome:
        state, first_loss = states[0], states[0].first_loss
        position, found = jax.device_get(state.position), self._loss(state)
        loss = float(found.value)
        if not loss <= first_loss + _SETTLED:
            raise SamplingError(
                f"The optimiser diverged: the loss went from {first_loss:.3g} to {loss:.3g}. "
                f"Lower learning_rate from its current value of {self.settings.learning_rate:g}."
            )
        # The decaying learning rate brings any run to a halt, so a flat loss would not show
        # convergence.
        gain = self._line_search(state._replace(position=position), loss, found.gradient)
        finding = f"A line search would lower the loss per row by {gain:.2g}."
        remedy = "Raise num_steps or learning_rate, or scale the data with standardize=True."
        point = {name: piece[None] for name, piece in position.items()}
        values = map_points(Target.values, self.target, point)
        return Outcome(
            points=with_statistics(self.target, values, self.blocks),
            log_likelihood=np.array([float(found.log_likelihood)]),
            diagnostics={"loss": loss},
            checks=(Check("settled", gain <= _SETTLED, gain, finding, remedy),),
        )

    def _line_search(self, state: _Descent, loss: float, gradient: Values) -> float:
        """Return the largest fall in loss along the gradient. Each trial uses all the data."""
        slope, gain = sum(float(np.sum(np.square(part))) for part in gradient.values()), 0.0
        for length in np.logspace(-6, 6, 25).tolist():
            if length * slope < _SETTLED / 10:  # too short to matter
                continue
            point = {name: part - length * gradient[name] for name, part in state.position.items()}
            latest = loss - float(self._loss(state._replace(position=point)).value)
            gain = max(gain, latest)
            if not latest > -_SETTLED:  # past the minimum
                break
        return gain

    def _loss(self, state: _Descent) -> _Loss:
        """Return the full-data loss. It takes a step and discards it, to reuse compiled code."""

        def on_block(target: Target, rows: Any, key_data: Any) -> _Loss:
            rows = None if rows is None else rows[None]
            keys = np.tile(key_data, (self.chunk, 1))
            return _descend(target, position, state.optimiser, rows, keys, 1, self.settings)[2]

        position = jax.device_put(state.position)
        return jax.device_get(mean_over(self.blocks, on_block, self.target))


def _transformation(settings: MAP) -> Any:
    rate = optax.cosine_decay_schedule(settings.learning_rate, settings.num_steps)
    return {"adam": optax.adam, "sgd": optax.sgd}[settings.optimizer](rate, settings.momentum_decay)


@jit_loop("settings")
def _descend(
    target: Target,
    position: Values,
    optimiser: Any,
    rows: jax.Array | None,
    key_data: jax.Array,
    count: int,
    settings: MAP,
) -> tuple[Values, Any, _Loss]:
    """Take `count` steps. The loss is valid only for one step, as its batch's before the update.

    The steps need only the prior's gradient. Its value, which is a sum over all the parameters,
    would add a third to the cost of a step in a wide network.
    """

    def mean_loss(position: Values, i: Any) -> tuple[jax.Array, jax.Array]:
        batch = batches.on_batch(target, rows, i, key_data[i])
        log_prior, log_likelihood = batch.value_densities(position)
        return per_row(log_prior, log_likelihood), log_likelihood

    def per_row(log_prior: jax.Array, log_likelihood: jax.Array) -> jax.Array:
        log_density = log_likelihood + (log_prior if settings.use_prior else 0.0)
        return -target.dynamics_temperature * log_density / target.num_rows

    def update(i: jax.Array, carry: tuple) -> tuple[Values, Any, Values, jax.Array]:
        position, optimiser, *_ = carry
        gradient, log_likelihood = jax.grad(mean_loss, has_aux=True)(position, i)
        updates, optimiser = _transformation(settings).update(gradient, optimiser)
        return optax.apply_updates(position, updates), optimiser, gradient, log_likelihood

    log_prior, _ = batches.on_batch(target, rows, 0, key_data[0]).value_densities(position)
    first = position, optimiser, position, jnp.zeros(())
    position, optimiser, gradient, log_likelihood = jax.lax.fori_loop(0, count, update, first)
    return position, optimiser, _Loss(per_row(log_prior, log_likelihood), gradient, log_likelihood)
