"""The mean over particles on a periodic box, with the field read from its Fourier series."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.spaces.fourier.splines import interpolate_displaced
from kacflow.spaces.grid import Grid
from kacflow.stochastic.lattice import jump_variance, lattice_step, shifted_lattice
from kacflow.stochastic.process import Coefficients


class FourierMean(eqx.Module):
    """The `step.ParticleMean` for a constant diffusion and constant jumps.

    Every grid point's particles share one lattice. So their mean multiplies mode k by
    Σⱼ weightⱼ·exp(ik·ξⱼ), which reads the series exactly, at a cost that no grid point adds to.
    Each axis has its own lattice, and their factors multiply. A jump is a diffusion with a random
    variance, which has a lattice too.
    """

    grid: Grid = eqx.field(static=True)
    particles: int | None = eqx.field(static=True)  # along each axis, or None for enough

    def __call__(
        self, index: int, field: Array, motion: Coefficients, values: Any, dt: Array, key: Array
    ) -> Array:
        """Spread the particles. A drift that varies acts between two halves of that."""
        grid, spectrum = self.grid, self.grid.to_spectrum(field, jnp)
        drift = jnp.asarray(motion.drift)
        if set(drift.shape[-1 - len(grid.shape) : -1]) <= {1}:
            phase = sum(k * dt * drift[..., axis] for axis, k in enumerate(self._wavenumbers))
            return grid.to_values(spectrum * self._factor(motion, dt, key) * _turn(phase), jnp)
        first, second = (self._factor(motion, dt / 2, half) for half in jax.random.split(key))
        moved = interpolate_displaced(spectrum * first, _by_axis(dt[..., None] * drift), grid)
        return grid.to_values(grid.to_spectrum(moved, jnp) * second, jnp)

    def displaced(self, field: Array, displacement: Array) -> Array:
        """Return the field at each grid point plus `displacement` (..., axes)."""
        spectrum = self.grid.to_spectrum(field, jnp)
        return interpolate_displaced(spectrum, _by_axis(displacement), self.grid)

    @property
    def lattice_sizes(self) -> list[int]:
        """The points along each axis. By default, no mode of the grid can pass for a constant."""
        return [self.particles or n // 2 + defaults.SPARE_PARTICLES for n in self.grid.shape]

    @property
    def _wavenumbers(self) -> list[np.ndarray]:
        return [k.astype("f4") for k in self.grid.wavenumbers()]

    def _factor(self, motion: Coefficients, dt: Array, key: Array) -> Any:
        """Return what the noise of a step multiplies each mode by."""
        factor, keys = jnp.ones(()), iter(jax.random.split(key, 1 + 2 * len(motion.jumps)))
        if motion.diffusivity is not None:
            factor = self._diffusion_factor(jnp.asarray(motion.diffusivity), dt, next(keys))
        for jump in motion.jumps:
            count, ones = defaults.JUMP_VARIANCES, [1] * (1 + len(self.grid.shape))
            uniform = jnp.append(0, shifted_lattice(next(keys), count, 1)).reshape(-1, *ones)
            variance, density = jump_variance(uniform, jump, dt, max(self.grid.lengths))
            spread = self._diffusion_factor((variance / (2 * dt))[..., None], dt, next(keys))
            # Whatever weight the lattice lacks goes to the least variance, near which most lies.
            factor *= spread[0] + jnp.mean((density * (spread - spread[0]))[1:], axis=0)
        return factor

    def _diffusion_factor(self, diffusivity: Array, dt: Array, key: Array) -> Any:
        """Return the factor for a diffusivity (..., axes or 1)."""
        factor, rank = jnp.ones(()), max(diffusivity.ndim, 2 + len(self.grid.shape))
        origin = jnp.zeros([1] * rank, jnp.float32)
        axes = zip(self._wavenumbers, self.lattice_sizes, self.grid.lengths, strict=True)
        for axis, (k, count, period) in enumerate(axes):
            motion = Coefficients(diffusivity=diffusivity[..., axis % diffusivity.shape[-1], None])
            axis_key = jax.random.fold_in(key, axis)
            end = lattice_step(motion, (), origin, dt, axis_key, count, (period,))
            # A cosine gives each particle an opposite, which is as likely.
            factor *= jnp.sum(end.weight * jnp.cos(k * end.position[..., 0]), axis=0)
        return factor


def _turn(phase: Any) -> Array:
    return jax.lax.complex(jnp.cos(phase), jnp.sin(phase))


def _by_axis(vectors: Array) -> list[Array | None]:
    return list(jnp.moveaxis(vectors, -1, 0))
