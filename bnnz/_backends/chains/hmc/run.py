"""Run HMC chains with BlackJAX's kernels and adaptation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.mass_matrix import mass_matrix_adaptation
from blackjax.adaptation.step_size import dual_averaging_adaptation
from blackjax.adaptation.window_adaptation import build_schedule

from bnnz._backends.base import GroupedRound, OneRound, Outcome, given
from bnnz._backends.chains import checks
from bnnz._backends.chains.chunks import gradients_per_call
from bnnz._backends.chains.schedules import annealed
from bnnz._compile.blocks import side_by_side, take
from bnnz._compile.cache import jit_once, jit_small
from bnnz._diagnostics import convergence, thermometers
from bnnz._diagnostics.evidence import check_nans
from bnnz._diagnostics.report import Check
from bnnz._kernels import population
from bnnz._target import origin
from bnnz._target.target import Target

# The first `_HASTE` of the warm-up aims for a lower acceptance rate. Until the mass matrix is
# roughly known, small steps would cost more than all the draws.
_HASTE, _HASTY_ACCEPTANCE = 0.55, 0.8
DIVERGENCE = 1000  # the error in energy at which BlackJAX, like Stan, ends a trajectory


class _Walker(NamedTuple):
    state: Any
    step_size: jax.Array
    averaging: Any
    mass: Any
    centre: jax.Array  # of the configurational temperature: where the warm-up ended
    key: jax.Array


class _Plan(NamedTuple):
    """What each iteration does besides moving."""

    active: Any
    tunes_step: Any
    tunes_mass: Any
    ends_window: Any
    ends_warmup: Any


class _Draws(NamedTuple):
    position: Any
    configurational: Any
    divergent: Any
    met_nan: Any
    acceptance: Any
    num_steps: Any
    energy: Any


class _Chain(NamedTuple):
    walker: _Walker
    iteration: int = 0
    draws: tuple[_Draws, ...] = ()


class HMCSampler(OneRound[_Chain], GroupedRound[_Chain]):
    settings: Any

    def __init__(self, settings: Any, target: Target) -> None:
        self.settings, self.target, self.num_replicates = settings, target, settings.num_chains
        self.group_size = population.group_size(target, settings.num_chains, is_ragged=True)
        self.num_warmup, self.num_draws = settings.num_warmup, settings.num_draws
        self.total = self.num_warmup + self.num_draws
        per_call = gradients_per_call(target, len(target.x))
        self.chunk = int(np.clip(per_call // given(settings.num_leapfrog, 400), 1, 10))
        index = np.arange(self.total + self.chunk)
        self.num_annealing = settings._num_annealing // self.chunk * self.chunk
        windows = np.zeros((len(index), 2), bool)
        windows[self.num_annealing : self.num_warmup] = build_schedule(
            self.num_warmup - self.num_annealing
        )
        self.plan = _Plan(
            active=index < self.total,
            tunes_step=index < self.num_warmup,
            tunes_mass=windows[:, 0],
            ends_window=windows[:, 1],
            ends_warmup=index == self.num_warmup - 1,
        )

    def start(self, replicate: int, key: jax.Array) -> _Chain:
        key, start_key = jax.random.split(key)
        position = origin.first_position(self.target.for_chain(replicate), start_key)
        return _Chain(_first_walker(self.target, position, key, self.settings.dense_mass))

    def advance_group(self, states: Sequence[_Chain]) -> list[_Chain]:
        stop = states[0].iteration + self.chunk
        plan = take(self.plan, slice(states[0].iteration, stop))
        acceptance = self.settings.target_acceptance
        if stop <= _HASTE * self.num_warmup:
            acceptance = min(acceptance, _HASTY_ACCEPTANCE)
        walked = _walk(
            annealed(self.target, stop / max(1, self.num_annealing)),
            [state.walker for state in states],
            plan,
            acceptance,
            self.settings.num_leapfrog,
        )
        is_kept = plan.active & ~plan.tunes_step
        return [
            _Chain(walker, stop, (*state.draws, take(jax.device_get(draws), is_kept)))
            for state, (walker, draws) in zip(states, walked, strict=True)
        ]

    def progress(self, state: _Chain) -> float:
        return min(1.0, state.iteration / self.total)

    def finish(self, states: Sequence[_Chain]) -> Outcome:
        draws = jax.tree.map(
            lambda *parts: np.concatenate(parts).reshape(len(states), -1, *parts[0].shape[1:]),
            *(part for state in states for part in state.draws),
        )
        # Momentum is drawn afresh for every trajectory, so its temperature would say nothing.
        readings = thermometers.tabulate(
            checks.tensor_sizes(self.target),
            np.full(self.num_draws, self.target.dynamics_temperature),
            np.full(self.num_draws, True),
            np.full(draws.configurational.shape, np.nan),
            draws.configurational,
        )
        num_divergent, num_nans = int(draws.divergent.sum()), int(draws.met_nan.sum())
        return checks.chain_outcome(
            self.target,
            self.settings,
            draws.position,
            readings,
            {
                "num_divergences": num_divergent,
                "num_nans": num_nans,
                "acceptance": float(draws.acceptance.mean()),
                "step_size": np.array([state.walker.step_size for state in states]),
                "num_gradients": int(draws.num_steps.sum()),
                "sample_stats": checks.sample_stats(
                    diverging=draws.divergent,
                    acceptance_rate=draws.acceptance,
                    n_steps=draws.num_steps,
                    energy=draws.energy,
                ),
            },
            (
                check_divergences(num_divergent, draws.divergent.size, self.settings),
                check_nans(num_nans),
            ),
        )


def check_divergences(count: int, total: int, settings: Any) -> Check:
    """Whether the integrator stayed stable, with a smaller step as the remedy."""
    remedy = (
        f"Set target_acceptance={1 - (1 - settings.target_acceptance) / 4:g} for smaller steps, "
        "which takes about twice as long. Also look for a NaN or a discontinuity in the "
        "likelihood."
    )
    return convergence.check_divergences(count, total, remedy)


@jit_once("dense")
def _first_walker(target: Target, position: jax.Array, key: jax.Array, dense: bool) -> _Walker:
    step_size = 0.1 * jnp.sqrt(target.dynamics_temperature).astype(position.dtype)
    walker = _Walker(
        blackjax.mcmc.hmc.HMCState(position, jnp.zeros(()), position),  # `_walk` evaluates it
        step_size,
        dual_averaging_adaptation(0.0)[0](step_size),
        mass_matrix_adaptation(not dense)[0](target.dimension),
        position,
        key,
    )
    # Python scalars among the initial values would make the second chunk compile again.
    return jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), walker)


def _is_nan(state: Any) -> jax.Array:
    return jnp.isnan(state.logdensity) | jnp.isnan(state.logdensity_grad).any()


def _leapfrog_to_nan(log_density: Any, kinetic_energy: Any) -> Any:
    """BlackJAX's integrator, which stays at the first NaN that it meets, as NUTS does."""
    leapfrog = blackjax.mcmc.integrators.velocity_verlet(log_density, kinetic_energy)

    def step(state: Any, step_size: jax.Array) -> Any:
        return jax.tree.map(partial(jnp.where, _is_nan(state)), state, leapfrog(state, step_size))

    return step


@jit_small()
def _walk(
    target: Target, walkers: list[_Walker], plan: _Plan, acceptance: float, num_leapfrog: int | None
) -> list[tuple[_Walker, _Draws]]:
    return side_by_side(
        lambda walker: _chunk(target, walker, plan, acceptance, num_leapfrog), walkers
    )


def _chunk(
    target: Target, walker: _Walker, plan: _Plan, acceptance: float, num_leapfrog: int | None
) -> tuple[_Walker, _Draws]:
    """A chunk of iterations. `blackjax.window_adaptation` does the same, but in one long call."""
    restart, average, averaged = dual_averaging_adaptation(acceptance)
    _, accumulate, estimate = mass_matrix_adaptation(walker.mass.inverse_mass_matrix.ndim == 1)

    def when(condition: jax.Array, new: Any, old: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), new, old)

    def iterate(old: _Walker, plan: _Plan) -> tuple[_Walker, _Draws]:
        key, move_key, jitter_key = jax.random.split(old.key, 3)
        common = (move_key, old.state, target.log_density)
        metric = old.mass.inverse_mass_matrix
        if num_leapfrog is None:
            state, info = blackjax.nuts.build_kernel()(*common, old.step_size, metric)
            ends = (info.trajectory_leftmost_state, info.trajectory_rightmost_state)
            met_nan, energy = jnp.isnan(ends[0].logdensity + ends[1].logdensity), info.energy
        else:  # a trajectory of fixed duration could be periodic
            step = old.step_size * jax.random.uniform(jitter_key, minval=0.5, maxval=1.5)
            state, info = blackjax.hmc.build_kernel(_leapfrog_to_nan)(
                *common, step, metric, num_leapfrog
            )
            kinetic_energy = blackjax.mcmc.metrics.default_metric(metric).kinetic_energy
            energy = kinetic_energy(info.momentum) - old.state.logdensity  # the end may be refused
            # The trajectory continues past a divergence, so a NaN where the prior is negligible may
            # be only an overflow.
            end, start = (target.densities(s.position)[0] for s in (info.proposal, old.state))
            met_nan = _is_nan(info.proposal) & (end > start - population.IMPLAUSIBLE)
        # Far out on a divergence, a dense metric's kinetic energy can overflow to minus infinity,
        # and BlackJAX then accepts the point. No trajectory has the momentum to climb this far.
        is_lost = ~(state.logdensity > old.state.logdensity - target.dimension - DIVERGENCE)
        state = when(is_lost, old.state, state)
        info = info._replace(
            is_divergent=info.is_divergent | is_lost,
            acceptance_rate=jnp.where(is_lost, 0.0, info.acceptance_rate),
        )

        averaging = when(
            plan.tunes_step, average(old.averaging, info.acceptance_rate), old.averaging
        )
        mass = when(plan.tunes_mass, accumulate(old.mass, state.position), old.mass)
        step_size = when(plan.tunes_step, jnp.exp(averaging.log_step_size), old.step_size)
        step_size = when(plan.ends_window | plan.ends_warmup, averaged(averaging), step_size)
        averaging, mass = when(
            plan.ends_window, (restart(step_size), estimate(mass)), (averaging, mass)
        )
        centre = when(plan.tunes_step, state.position, old.centre)
        pieces = map(target.split, (state.position, centre, state.logdensity_grad))
        return _Walker(state, step_size, averaging, mass, centre, key), _Draws(
            state.position,
            checks.configurational(target, *pieces),
            info.is_divergent,
            met_nan,
            info.acceptance_rate,
            info.num_integration_steps,
            energy,
        )

    state = blackjax.hmc.init(walker.state.position, target.log_density)  # annealing moves it
    return jax.lax.scan(iterate, walker._replace(state=state), plan)
