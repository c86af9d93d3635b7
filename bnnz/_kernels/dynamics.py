"""The one loop that follows a gradient, and the two rules that it follows: Adam and leapfrog.

Every function here runs inside compiled code, on positions of shape (points, dimension). A loop
holds one copy of the model's gradient, which is most of what there is to compile.

The leapfrog is that of isokinetic, or microcanonical, dynamics, in which the gradient turns the
velocity but cannot change its length (Robnik, Cohn-Gordon and Seljak 2025, Metropolis adjusted
microcanonical Hamiltonian Monte Carlo). One step size then serves points that meet very different
curvatures, as those of a hierarchical network do. BlackJAX has these dynamics too, but its
integrator turns the velocity twice in each step. Here the two half turns are made as one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bnnz._kernels.population import Points, times

# The dynamics need two dimensions or more, so the velocity has spare ones that feel no force.
SPARE = 2
# A short memory of the gradient's size lets Adam recover from a start far from the data.
_ADAM = optax.scale_by_adam(b2=0.99)
_ROUNDING = 8  # units in the last place of a product of unit vectors
_SLOWING = 1 / 3  # the last share of Adam's steps, over which its learning rate falls to zero


class Rule(NamedTuple):
    """A way of moving, and its first state.

    `step(number, points, gradient, state)` gives the change of position, and the next state.
    """

    step: Callable[[jax.Array, Points, jax.Array, Any], tuple[jax.Array, Any]]
    first_state: Any


class Trajectory(NamedTuple):
    """Both ends of a loop, the gradient at each, and the rule's last state."""

    start: Points
    end: Points
    first_gradient: Any
    gradient: Any
    state: Any


class Motion(NamedTuple):
    """The state of the leapfrog.

    Attributes:
        velocity: Of length at most 1. The spare dimensions hold the rest.
        shift: The distance covered, in whitened coordinates.
        kinetic_change: The change in kinetic energy since the start.
        expected: The log density that the next position would have if energy were conserved.
        squared_errors: The sum over steps of the squared change in energy.
        met_nan: Whether the model gave NaN before anything had overflowed.
    """

    velocity: Any
    shift: Any
    kinetic_change: Any
    expected: Any
    squared_errors: Any
    met_nan: Any


def follow(
    differentiate: Callable[[jax.Array], tuple[Points, jax.Array]],
    rule: Rule,
    position: jax.Array,
    num_steps: Any,
) -> Trajectory:
    """Take `num_steps` steps. The rule also sees the last position, which it cannot change."""

    def step(number: jax.Array, path: Trajectory) -> Trajectory:
        points, gradient = differentiate(path.end.position)
        change, state = rule.step(number, points, gradient, path.state)
        *first_densities, first_gradient = optax.tree.where(
            number == 0, (*points[1:], gradient), (*path.start[1:], path.first_gradient)
        )
        end = points._replace(position=points.position + jnp.where(number < num_steps, change, 0))
        return Trajectory(Points(position, *first_densities), end, first_gradient, gradient, state)

    unknown = Points(position, *[jnp.zeros_like(position[:, 0])] * 2)
    first = Trajectory(unknown, unknown, position, position, rule.first_state)
    return jax.lax.fori_loop(0, num_steps + 1, step, first)


def adam(learning_rates: jax.Array, num_steps: Any) -> Rule:
    """Climb by Adam, with a learning rate for each coordinate of each point."""

    def step(number: jax.Array, _: Points, gradient: jax.Array, moments: Any) -> tuple:
        direction, moments = _ADAM.update(jnp.where(jnp.isfinite(gradient), gradient, 0), moments)
        share = jnp.minimum(1, (1 - (number + 0.5) / num_steps) / _SLOWING)
        return share * learning_rates * direction, moments

    return Rule(step, _ADAM.init(learning_rates))


def leapfrog(
    velocity: jax.Array,
    step_sizes: jax.Array,
    num_steps: Any,
    beta: Any = 1.0,
    whitener: jax.Array | None = None,
) -> Rule:
    """Isokinetic dynamics under prior * likelihood^beta.

    A step moves each whitened coordinate by about its entry of `step_sizes`, which has a row for
    each point. Any field of force gives a valid move, so a gradient that is NaN or infinite is
    taken as zero.
    """
    freedom = velocity.shape[1] + SPARE - 1
    lengths = step_sizes * freedom**0.5
    # The barriers stop XLA from computing an array again for each of its uses.
    barrier = jax.lax.optimization_barrier

    def step(number: jax.Array, points: Points, gradient: jax.Array, old: Motion) -> tuple:
        log_density = points.log_prior + beta * points.log_likelihood
        force = barrier(lengths * (gradient if whitener is None else times(gradient, whitener.T)))
        size = jnp.sqrt(jnp.sum(force**2, axis=1))
        is_usable = jnp.isfinite(size) & (size > 0)
        along = jnp.where(is_usable, jnp.sum(force * old.velocity, axis=1) / size, 0.0)
        # Rounding can set the velocity exactly against the force. It would then never turn, and
        # the energy of a trajectory that overshot would seem to fall without limit.
        along = jnp.clip(along, _ROUNDING * jnp.finfo(along.dtype).eps - 1, 1)

        # Half a turn ends the last step, and half a turn begins the next.
        half = jnp.where(is_usable, size, 0.0) / (2 * freedom)
        arriving = jnp.where(number > 0, half, 0.0)
        angle = arriving + jnp.where(number < num_steps, half, 0.0)
        decay = jnp.exp(-angle)
        norm = (1 + along) + (1 - along) * decay**2
        pull = -jnp.expm1(-angle) * (1 + decay + along * (1 - decay)) / (norm * size)
        pull, keep, is_usable = barrier((pull, 2 * decay / norm, is_usable))
        velocity = jnp.where(is_usable[:, None], pull[:, None] * force, 0.0)
        velocity += keep[:, None] * old.velocity
        shift = jnp.where(number < num_steps, lengths * velocity, 0.0)

        gained, whole = (freedom * _log_stretch(part, along) for part in (arriving, angle))
        error = jnp.where(number > 0, old.expected - log_density + gained, 0.0)
        is_nan = jnp.isnan(log_density + size) & ~jnp.isinf(log_density)
        return shift if whitener is None else times(shift, whitener), Motion(
            velocity,
            old.shift + shift,
            old.kinetic_change + whole,
            log_density + (whole - gained),
            old.squared_errors + error**2,
            old.met_nan | (is_nan & jnp.isfinite(old.squared_errors + old.expected)),
        )

    zeros = jnp.zeros_like(velocity[:, 0])
    return Rule(step, Motion(velocity, jnp.zeros_like(velocity), zeros, zeros, zeros, zeros > 0))


def either(condition: jax.Array, if_true: Rule, if_false: Rule) -> Rule:
    """The rule that a traced condition picks. Its state is the pair of their states."""

    def step(number: jax.Array, points: Points, gradient: jax.Array, states: tuple) -> tuple:
        def first() -> tuple:
            change, state = if_true.step(number, points, gradient, states[0])
            return change, (state, states[1])

        def second() -> tuple:
            change, state = if_false.step(number, points, gradient, states[1])
            return change, (states[0], state)

        return jax.lax.cond(condition, first, second)

    return Rule(step, (if_true.first_state, if_false.first_state))


def energy_error(path: Trajectory, beta: Any = 1.0) -> jax.Array:
    """The change in energy along a leapfrog trajectory, or infinity if that is undefined.

    A Metropolis step accepts the end with probability exp(-error).
    """
    start, end = path.start, path.end
    error = path.state.kinetic_change - (end.log_prior - start.log_prior)
    error -= beta * (end.log_likelihood - start.log_likelihood)
    is_defined = jnp.isfinite(end.log_prior + end.log_likelihood) & ~jnp.isnan(error)
    return jnp.where(is_defined, error, jnp.inf)


def _log_stretch(angle: jax.Array, along: jax.Array) -> jax.Array:
    """log(cosh(angle) + along * sinh(angle)), in a form that is accurate at small angles."""
    return angle + jnp.log1p((1 - along) * jnp.expm1(-2 * angle) / 2)
