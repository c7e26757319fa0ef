"""Backbones that reach a time in rollout steps, each of which starts where the last one ended."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.models.operator import OperatorBackbone
from kacflow.models.reflection import Parities, crop_extension, periodic_extension, reflect
from kacflow.networks.fno import Fno
from kacflow.networks.layers import Weights
from kacflow.networks.multiwavelet import Multiwavelet
from kacflow.networks.spectral import spectral_resample
from kacflow.networks.unet import Unet
from kacflow.spaces.fourier.splines import interpolate_displaced
from kacflow.spaces.grid import Grid, Shape, mode_numbers

Backbone = Fno | Unet | Multiwavelet


class AuxiliaryInputs(eqx.Module):
    """What a network takes beside the channels, such as a flow's velocity and its forcing.

    Attributes:
        filter_channels: The channel that each filter acts on.
        filters: Fourier multipliers (2, filters, *modes), as real and imaginary parts.
        static_fields: Fixed functions of position, (fields, *grid).
        harmonics: The number of harmonics of the time at which a step starts.
    """

    filter_channels: tuple[int, ...] = eqx.field(static=True)
    filters: Weights
    static_fields: Weights
    harmonics: int = eqx.field(static=True)

    def input_channels(self, channels: Array, grid: Grid) -> Array:
        """Append the static fields and the filtered channels to (B, channels, *grid)."""
        parts = [
            channels,
            jnp.broadcast_to(self.static_fields, (len(channels), *self.static_fields.shape)),
        ]
        if self.filter_channels:
            spectra = grid.to_spectrum(channels, jnp)[:, self.filter_channels]
            parts.append(grid.to_values(spectra * jax.lax.complex(*self.filters), jnp))
        return jnp.concatenate(parts, axis=1)

    def conditioning(self, numbers: Array, start: Array) -> Array:
        """Return (B, numbers + 1 + 2·harmonics): the parameters, and features of the start time."""
        angles = start[:, None] * (np.pi * np.arange(1, self.harmonics + 1, dtype=np.float32))
        return jnp.hstack([numbers, 2 * start[:, None] - 1, jnp.cos(angles), jnp.sin(angles)])


class AutoregressiveRollout(OperatorBackbone):
    """A learnt semi-Lagrangian scheme, with one network for all its steps.

    Over one step the Feynman-Kac formula has three parts: the particles move, they spread, and they
    collect a source. The network learns a displacement d, a Fourier damping D and a source s:

        u ← D[(D u)(x + d(x))] + s(x)

    Fine detail is then carried along, and the network itself can work on a coarse grid.

    It needs a uniform grid on a box. Errors accumulate from step to step, so it does badly on long
    chaotic runs. It does not conserve the field, and so can misplace shocks.

    Attributes:
        displacement_scales: The typical displacement in a step, by field and axis, as a fraction of
            the axis. Where it is 0, none is learnt.
        parities: How each field is extended past the boundary.
        rollout_steps: The number of equal steps in the span of time.
        coarse_shape: The network's grid.
    """

    network: Backbone
    auxiliary: AuxiliaryInputs
    displacement_scales: tuple[tuple[float, ...], ...] = eqx.field(static=True)
    parities: tuple[Parities, ...] = eqx.field(static=True)
    rollout_steps: int = eqx.field(static=True)
    coarse_shape: Shape = eqx.field(static=True)

    def step(
        self,
        channels: Array,
        numbers: Array,
        start: Array,
        fraction: Array,
        exact_gradient: bool = False,
    ) -> Array:
        """Return the fields (B, fields, *grid) after all or part of one rollout step.

        Args:
            channels: The current fields, and then the other channels.
            start: The encoded times (B,) at which the step starts.
            fraction: How much (B,) of the step to take, from 0 to 1.
            exact_gradient: If False, derivatives leave out a part that is slow to compute. That
                suits training only. The values are the same.
        """
        conditions = self.auxiliary.conditioning(numbers, start)
        learnt, rates = self._run_network(self.network, channels, fraction, conditions)
        outputs = iter(jnp.moveaxis(learnt * fraction[:, None], (-1, -2), (0, 1)))
        rates = rates.reshape(len(fraction), len(self.displacement_scales), -1)
        exponents = fraction[:, None, None] * jnp.exp(2 * rates - 2)
        fields = []
        for index, scales in enumerate(self.displacement_scales):
            parities = self.parities[index]
            displacements = [scale * next(outputs) if scale else None for scale in scales]
            carried = self._carry(
                channels[:, index], displacements, exponents[:, index], parities, exact_gradient
            )
            fields.append(carried + next(outputs) / self.rollout_steps**0.5)
        return jnp.stack(fields, axis=1).astype(channels.dtype)

    def _run_network(
        self, network: Backbone, channels: Array, fraction: Array, conditions: Array
    ) -> tuple[Array, Array]:
        """Add the auxiliary channels, and return the outputs (*grid, B, outputs) and the rates."""
        shape = channels.shape[2:]
        extended = self.auxiliary.input_channels(channels, unit_grid(shape))
        inputs = spectral_resample(jnp.moveaxis(extended, (0, 1), (-2, -1)), self.coarse_shape)
        learnt, rates = network(inputs, fraction, conditions)
        return spectral_resample(learnt, shape), rates

    def _carry(
        self,
        field: Array,
        displacements: list[Array | None],
        exponents: Array,
        parities: Parities,
        exact_gradient: bool,
    ) -> Array:
        """Return a field (B, *grid) after the step's displacement and damping."""
        return advect_and_damp(field, displacements, exponents, parities, exact_gradient)

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the encoded fields (B, T, fields, *grid). Derivatives of this are exact."""
        count, steps = len(self.displacement_scales), self.rollout_steps
        ones = jnp.ones(len(channels), channels.dtype)

        def step_from(fields: Array, index: Array, fraction: Array | float) -> Array:
            bounded = jnp.clip(fields, -defaults.ROLLOUT_CLIP, defaults.ROLLOUT_CLIP)
            current = jnp.concatenate([bounded, channels[:, count:]], axis=1)
            start = ones * index / steps
            return self.step(current, numbers, start, ones * fraction, exact_gradient=True)

        # One loop takes the whole steps and then a partial one for each time, so that the
        # network is compiled once.
        def advance(states: Array, job: tuple[Array, Array, Array]) -> tuple[Array, None]:
            index, fraction, slot = job
            return states.at[slot].set(step_from(states[index], index, fraction)), None

        last_steps = jnp.clip(jnp.ceil(times * steps).astype(int) - 1, 0, steps - 1)
        indices = jnp.concatenate([jnp.arange(steps - 1), last_steps])
        remainders = times * steps - last_steps
        # `jnp.clip` would halve the derivative at the end of a step.
        remainders = jnp.where(remainders < 0, 0, jnp.where(remainders > 1, 1, remainders))
        fractions = jnp.concatenate([jnp.ones(steps - 1, remainders.dtype), remainders])
        slots = 1 + jnp.arange(len(indices))
        states = jnp.repeat(channels[None, :, :count], 1 + len(indices), axis=0)
        states, _ = jax.lax.scan(advance, states, (indices, fractions, slots))
        return states[steps:].swapaxes(0, 1)

    def output_modes(self, shape: Shape) -> None:
        """Return None, since it gives the fields themselves."""
        return

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return zeros, since it takes the whole grid."""
        return np.zeros(len(channels))

    def batch_size(self, shape: Shape) -> int:
        """Return the samples that make about 2¹³ points, up to 16."""
        return int(np.clip(2**13 // math.prod(shape), 1, 16))


class UnsharedRollout(AutoregressiveRollout):
    """A rollout with a network for each step, as in the MCNP paper (Zhang et al.).

    Each network gives the fields outright. Each array of weights has the steps as its first axis.
    """

    def step(
        self,
        channels: Array,
        numbers: Array,
        start: Array,
        fraction: Array,
        exact_gradient: bool = False,
    ) -> Array:
        """Apply the network of the step that begins at `start[0]` to the whole batch."""
        index = jnp.round(start[0] * self.rollout_steps).astype(int)
        network = jax.tree.map(lambda weights: weights[index], self.network)
        conditions = self.auxiliary.conditioning(numbers, start)
        learnt, _ = self._run_network(network, channels, fraction, conditions)
        return jnp.moveaxis(learnt, (-2, -1), (0, 1)).astype(channels.dtype)


def advect_and_damp(
    field: Array,
    displacements: list[Array | None],
    exponents: Array,
    parities: Parities,
    exact_gradient: bool,
    refinement: Sequence[float] | None = None,
) -> Array:
    """Damp a field (B, *grid), displace it, and damp it again, as in Strang splitting.

    `exponents` (B, axes + 1) weigh `damping_basis`, which also takes the `refinement`.
    """
    extended, lines = periodic_extension(field, parities)
    grid = unit_grid(extended.shape[1:])
    half = jnp.exp(-jnp.tensordot(exponents, damping_basis(grid.shape, refinement), 1))
    spectrum = grid.to_spectrum(extended, jnp)
    if all(displacement is None for displacement in displacements):
        spectrum = spectrum * half
    else:
        for axis, displacement in enumerate(displacements):
            signs = tuple(abs(m) * (-1 if other == axis else 1) for other, m in enumerate(parities))
            if displacement is not None:
                # A reflected axis is twice as long.
                displacements[axis] = reflect(displacement, signs) / (1 + abs(parities[axis]))
        # A gradient through the interpolation is a slow scatter, so training leaves it out. The
        # second half of the damping still gives one.
        first_half = half if exact_gradient else jax.lax.stop_gradient(half)
        moved = interpolate_displaced(spectrum * first_half, displacements, grid)
        spectrum = grid.to_spectrum(moved, jnp)
    return crop_extension(grid.to_values(spectrum * half, jnp), field.shape[1:]) + lines


def unit_grid(shape: Shape) -> Grid:
    """Return the periodic grid of this shape on the unit box."""
    count = len(shape)
    return Grid(tuple("xyz"[:count]), (0.0,) * count, (1.0,) * count, shape)


def damping_basis(shape: Shape, refinement: Sequence[float] | None = None) -> np.ndarray:
    """Return (axes + 1, *modes): k² along each axis, and |k|⁸, with k = 1 at the Nyquist mode.

    The exponent of the learnt damping is a positive sum of these. Saved weights depend on them.
    On a grid that is finer than theirs, `refinement` has the ratio of the points along each axis.
    """
    axes = zip(mode_numbers(shape), shape, refinement or [1] * len(shape), strict=True)
    squares = [(2 * mode * ratio / size) ** 2 for mode, size, ratio in axes]
    return np.stack(np.broadcast_arrays(*squares, sum(squares) ** 4)).astype(np.float32)
