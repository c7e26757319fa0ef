"""A Markov process in free space, given by the coefficients of its generator."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kacflow.stochastic.noise import NormalSource, stable_variance


class LevyJumps(NamedTuple):
    """Isotropic stable jumps, whose generator is -rate·(-Δ)^(alpha/2)."""

    rate: ArrayLike
    alpha: ArrayLike


class Coefficients(NamedTuple):
    """The terms of u_t = Σᵢ diffusivityᵢ·∂ᵢ²u + drift·∇u + jumps + reaction·u + source.

    The vectors broadcast against the points (..., axes), and the rest against (...). A term that
    is None is zero, and costs nothing.
    """

    drift: ArrayLike = 0.0
    diffusivity: ArrayLike | None = None
    jumps: tuple[LevyJumps, ...] = ()
    reaction: ArrayLike | None = None
    source: ArrayLike | None = None

    def sample_increment(
        self, dt: Array, shape: tuple[int, ...], normals: NormalSource, key: Array
    ) -> tuple[Array, Array]:
        """Return an Euler-Maruyama increment over `dt` (...), and its Gaussian part's variance.

        `shape` is that of the particles' positions, and so of the noise.
        """
        keys = iter(jax.random.split(key, 1 + 2 * len(self.jumps)))
        increment = dt[..., None] * self.drift
        variance = jnp.zeros_like(increment)
        if self.diffusivity is not None:
            variance = 2 * dt[..., None] * self.diffusivity
            increment += jnp.sqrt(variance) * normals(next(keys), shape)
        for rate, alpha in self.jumps:
            spread = jnp.sqrt(stable_variance(next(keys), alpha, shape[:-1]))
            scale = (rate * dt) ** (1 / alpha) * spread
            increment += scale[..., None] * normals(next(keys), shape)
        return increment, variance


class Process(Protocol):
    """A diffusion with jumps, a reaction and a source."""

    def coefficients(self, time: Array, points: Array) -> Coefficients:
        """Return the coefficients at `time` (...) and `points` (..., axes)."""


@dataclass(frozen=True, eq=False)
class ConstantProcess:
    """A process whose coefficients are the same all along each path."""

    values: Coefficients

    def coefficients(self, time: Array, points: Array) -> Coefficients:
        """Return the stored coefficients, whatever the time and the points."""
        return self.values
