"""The particle sampler: Euler-Maruyama steps of a process, corrected by rules at the boundary.

A particle walks back in time from the point asked for. Its weight changes by the reaction, it
accumulates the source, and it ends on the initial value or on a Dirichlet boundary. By the
Feynman-Kac formula, u(x, t) = E[accumulated + weight·u(position, t₀)].
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.stochastic.noise import NormalSource, independent_normals
from kacflow.stochastic.particles import ParticleState, Rule, Step
from kacflow.stochastic.process import Coefficients, Process

_LoopState = tuple[Array, Array, ParticleState]  # the step's index, the times, and the particles


@dataclass(frozen=True, eq=False)
class Sampler:
    """A process, the rules that confine it, and its source of noise, in any number of dimensions.

    The rules act in order, and with none the process is in free space. The parts may hold traced
    arrays, so a caller builds the sampler inside its own `jax.jit`.
    """

    process: Process
    rules: tuple[Rule, ...] = ()
    normals: NormalSource = independent_normals

    def step(self, state: ParticleState, time: Array, dt: Array, key: Array) -> ParticleState:
        """Take one step of length `dt` (...), with the coefficients at `time` (...).

        It has weak order one. The reaction and the source use the trapezoidal rule.
        """
        noise_key, *rule_keys = jax.random.split(key, 1 + len(self.rules))
        start = state.position
        first = self.process.coefficients(time, start)
        increment, variance = first.sample_increment(dt, start.shape, self.normals, noise_key)
        moved = _accumulate(_react(state, first, dt / 2), first, dt / 2)
        moved = moved._replace(position=start + increment)

        step = Step(start, time, dt, variance)
        for rule, rule_key in zip(self.rules, rule_keys, strict=True):
            moved = rule.apply(step, moved, rule_key)

        last = self.process.coefficients(time, moved.position)
        return _unless_absorbed(state, _react(_accumulate(moved, last, dt / 2), last, dt / 2))

    def run_backward(
        self, starts: Array, times: Array, dt: Array, steps: Array, stops: Array, key: Array
    ) -> ParticleState:
        """Follow particles back in time, until the steps are taken or their weight is gone.

        Args:
            starts: Where they start, (M, axes).
            times: When they start, (M,).
            dt: The length of each one's steps, (M,).
            steps: How many steps of that length to take.
            stops: Increasing times at which a step must also end. If there are any, the first is
                the initial time, which no particle passes.
            key: The random key.
        """

        def is_running(loop: _LoopState) -> Array:
            index, _, state = loop
            has_weight = jnp.abs(state.weight).mean() > defaults.WEIGHT_CUTOFF
            return (index < steps + len(stops)) & has_weight

        def advance(loop: _LoopState) -> _LoopState:
            index, now, state = loop
            if len(stops):
                stop = stops[jnp.maximum(jnp.searchsorted(stops, now) - 1, 0)]
                earlier = jnp.maximum(now - dt, stop)
                length = now - earlier
            else:
                earlier, length = times - (index + 1) * dt, dt
            state = self.step(state, earlier + length / 2, length, jax.random.fold_in(key, index))
            return index + 1, earlier, state

        fresh = jnp.array(0), times, ParticleState.at(starts)
        return jax.lax.while_loop(is_running, advance, fresh)[2]


def _react(state: ParticleState, coefficients: Coefficients, dt: Array) -> ParticleState:
    if coefficients.reaction is None:
        return state
    factor = jnp.exp(dt * coefficients.reaction)
    return _unless_absorbed(state, state.substitute(state.position, factor, 0.0))


def _accumulate(state: ParticleState, coefficients: Coefficients, dt: Array) -> ParticleState:
    if coefficients.source is None:
        return state
    return _unless_absorbed(state, state.substitute(state.position, 1.0, dt * coefficients.source))


def _unless_absorbed(old: ParticleState, new: ParticleState) -> ParticleState:
    """Return `new`, but `old` where it has no weight: a coefficient may be singular there."""
    absorbed = old.weight == 0
    return ParticleState(
        jnp.where(absorbed[..., None], old.position, new.position),
        jnp.where(absorbed, 0, new.weight),
        jnp.where(absorbed, old.accumulated, new.accumulated),
    )
