"""What the parts of the sampler pass to one another.

Points are arrays (..., axes). The leading axes index the particles, and broadcast.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class ParticleState(NamedTuple):
    """Particles on their way back in time, with their terms of the Feynman-Kac formula.

    The solution where they started is the mean of accumulated + weight·u(position). An absorbed
    particle has the weight zero, and stays where it met the boundary.
    """

    position: Array  # (..., axes)
    weight: Array  # (...)
    accumulated: Array  # (...): from the source and the boundary's data

    @classmethod
    def at(cls, points: Array) -> "ParticleState":
        """Return fresh particles at `points`, with unit weight."""
        ones = jnp.ones(points.shape[:-1], points.dtype)
        return cls(points, ones, jnp.zeros_like(ones))

    def substitute(self, position: Array, factor: ArrayLike, term: ArrayLike) -> "ParticleState":
        """Return the state given that u(old position) = term + factor·u(`position`)."""
        return ParticleState(position, self.weight * factor, self.accumulated + self.weight * term)


class Step(NamedTuple):
    """One time step, as a rule sees it."""

    start: Array  # (..., axes)
    time: Array  # (...): at which its coefficients are read
    dt: Array  # (...)
    variance: Array  # (..., axes): of its Gaussian increment

    def covariance_times(self, direction: Array) -> Array:
        """Return (..., axes): the increment's covariance matrix times a vector."""
        return self.variance * direction

    def variance_along(self, direction: Array) -> Array:
        """Return (...): the increment's variance along a unit vector."""
        return jnp.sum(direction * self.covariance_times(direction), axis=-1)


class Rule(Protocol):
    """What a boundary or an interface does to a step that was taken in free space."""

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Return the corrected `state` at the end of `step`."""
