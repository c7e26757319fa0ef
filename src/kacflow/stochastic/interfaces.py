"""What a jump in the material does to particles."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from kacflow.stochastic.noise import bridge_penetration
from kacflow.stochastic.particles import ParticleState, Step

PointFunction = Callable[[Array, Array], Array]  # of the times (M,) and the points (M, axes)


@dataclass(frozen=True, eq=False)
class MaterialInterface:
    """The rule at the zeros of a level set, across which the diffusivity or the capacity jumps.

    A path that meets it leaves by either side, in proportion to that side's effusivity
    √(conductivity·capacity). This is skew Brownian motion, which keeps u and its flux continuous.
    """

    level: PointFunction  # to (M,)
    level_gradient: PointFunction  # to (M, axes)
    diffusivity: PointFunction  # to (M, axes)
    capacity: PointFunction  # to (M,)
    size: float  # of the domain

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Put each particle that met the interface on a random side, at that side's pace."""
        time, end = step.time, state.position
        before, _ = self._distance(time, step.start)
        after, normal = self._distance(time, end)
        foot = end - after[:, None] * normal
        for _ in range(2):  # Newton's method, for a curved level set
            offset, direction = self._distance(time, foot)
            foot -= offset[:, None] * direction
        nudge = 1e-7 * self.size * normal
        pace_above, effusivity_above = self._material(time, foot + nudge, normal)
        pace_below, effusivity_below = self._material(time, foot - nudge, normal)

        meeting_key, side_key = jax.random.split(key)
        variance = step.variance_along(normal)
        same_side = jnp.where(before < 0, -after, after)
        met = bridge_penetration(jnp.abs(before), same_side, variance, meeting_key) > 0
        total = effusivity_above + effusivity_below
        goes_above = jax.random.uniform(side_key, met.shape) * total < effusivity_above
        excursion = jnp.abs(after) * jnp.sqrt(2 * step.dt / (variance + 1e-300))
        beyond = excursion * jnp.where(goes_above, pace_above, -pace_below)
        crossed = foot + beyond[:, None] * normal
        return state._replace(position=jnp.where(met[:, None], crossed, end))

    def _distance(self, time: Array, points: Array) -> tuple[Array, Array]:
        """Return the signed distance to first order (M,), and its unit gradient (M, axes)."""
        gradient = self.level_gradient(time, points)
        steepness = jnp.linalg.norm(gradient, axis=1) + 1e-300
        return self.level(time, points) / steepness, gradient / steepness[:, None]

    def _material(self, time: Array, points: Array, normal: Array) -> tuple[Array, Array]:
        """Return the root of the diffusivity along the normal, and the effusivity."""
        pace = jnp.sqrt(jnp.sum(self.diffusivity(time, points) * normal**2, axis=1))
        return pace, pace * jnp.abs(self.capacity(time, points))
