"""The `fno` network over a long time: it hops, and each hop starts where the last one ended.

Over one hop the Feynman-Kac formula has three parts: the particles move, they spread, and they
collect a source. The network learns all three, as a displacement, a damping and an added field.
Fine detail is then carried along, and the network itself can work on a coarse grid.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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

_CLIP_VALUE = 100.0  # in typical sizes; it keeps a barely trained network from overflowing


class AuxiliaryInputs(eqx.Module):
    """What the network is shown beside the channels, such as a flow's velocity and its forcing."""

    filter_channels: tuple[int, ...] = eqx.field(
        static=True
    )  # the channel that each filter acts on
    filters: Weights  # (2, filters, *modes): real and imaginary parts
    static_fields: Weights  # (maps, *grid): fixed functions of place
    harmonics: int = eqx.field(static=True)  # of the time at which a hop starts

    def input_channels(self, channels: Array, grid: Grid) -> Array:
        parts = [
            channels,
            jnp.broadcast_to(self.static_fields, (len(channels), *self.static_fields.shape)),
        ]
        if self.filter_channels:
            spectra = grid.to_spectrum(channels, jnp)[:, self.filter_channels]
            parts.append(grid.to_values(spectra * jax.lax.complex(*self.filters), jnp))
        return jnp.concatenate(parts, axis=1)

    def conditioning(self, numbers: Array, start: Array) -> Array:
        angles = start[:, None] * (np.pi * np.arange(1, self.harmonics + 1, dtype=np.float32))
        return jnp.hstack([numbers, 2 * start[:, None] - 1, jnp.cos(angles), jnp.sin(angles)])


class AutoregressiveRollout(OperatorBackbone):
    network: Backbone
    auxiliary: AuxiliaryInputs
    displacement_scales: tuple[tuple[float, ...], ...] = eqx.field(
        static=True
    )  # in spans, by field and axis
    parities: tuple[Parities, ...] = eqx.field(static=True)
    rollout_steps: int = eqx.field(static=True)
    coarse_shape: Shape = eqx.field(static=True)

    def step(
        self,
        channels: Array,
        numbers: Array,
        start: Array,
        share: Array,
        exact_gradient: bool = False,
    ) -> Array:
        """The fields after this share (B,) of a hop, from the channels at the time `start`."""
        shape, count = channels.shape[2:], len(self.displacement_scales)
        shown = jnp.moveaxis(
            self.auxiliary.input_channels(channels, unit_grid(shape)), (0, 1), (-2, -1)
        )
        conditions = self.auxiliary.conditioning(numbers, start)
        learnt, rates = self.network(spectral_resample(shown, self.coarse_shape), share, conditions)
        outputs = iter(
            jnp.moveaxis(spectral_resample(learnt * share[:, None], shape), (-1, -2), (0, 1))
        )
        exponents = share[:, None, None] * jnp.exp(2 * rates.reshape(len(share), count, -1) - 2)
        fields = []
        for index, (strides, mirrors) in enumerate(
            zip(self.displacement_scales, self.parities, strict=True)
        ):
            moves = [stride * next(outputs) if stride else None for stride in strides]
            carried = _advect_and_damp(
                channels[:, index], moves, exponents[:, index], mirrors, exact_gradient
            )
            fields.append(carried + next(outputs) / self.rollout_steps**0.5)
        return jnp.stack(fields, axis=1).astype(channels.dtype)

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        count, ones = len(self.displacement_scales), jnp.ones(len(channels), channels.dtype)

        def from_hop(fields: Array, index: Array, share: Array | float) -> Array:
            bounded = jnp.clip(fields, -_CLIP_VALUE, _CLIP_VALUE)
            current = jnp.concatenate([bounded, channels[:, count:]], axis=1)
            start = ones * index / self.rollout_steps
            return self.step(current, numbers, start, ones * share, exact_gradient=True)

        # One loop makes the hops and then the answers, so that the network is compiled once.
        def advance(states: Array, job: tuple[Array, Array, Array]) -> tuple[Array, None]:
            index, share, slot = job
            return states.at[slot].set(from_hop(states[index], index, share)), None

        within = jnp.clip(
            jnp.ceil(times * self.rollout_steps).astype(int) - 1, 0, self.rollout_steps - 1
        )
        indices = jnp.concatenate([jnp.arange(self.rollout_steps - 1), within])
        rests = jnp.clip(times * self.rollout_steps - within, 0, 1)
        shares = jnp.concatenate([jnp.ones(self.rollout_steps - 1, rests.dtype), rests])
        slots = 1 + jnp.arange(len(indices))
        states = jnp.repeat(channels[None, :, :count], 1 + len(indices), axis=0)
        return jax.lax.scan(advance, states, (indices, shares, slots))[0][
            self.rollout_steps :
        ].swapaxes(0, 1)

    def output_modes(self, shape: Shape) -> None:
        return None

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        return np.zeros(len(channels))

    def batch_size(self, shape: Shape) -> int:
        return int(np.clip(2**13 // math.prod(shape), 1, 16))


class UnsharedRollout(AutoregressiveRollout):
    """As in the MCNP paper: a network of its own for each hop, which gives the fields outright.

    Each array of weights has the hops as its first axis.
    """

    def step(
        self,
        channels: Array,
        numbers: Array,
        start: Array,
        share: Array,
        exact_gradient: bool = False,
    ) -> Array:
        index = jnp.round(start[0] * self.rollout_steps).astype(int)
        network = jax.tree.map(lambda weights: weights[index], self.network)
        shown = jnp.moveaxis(
            self.auxiliary.input_channels(channels, unit_grid(channels.shape[2:])), (0, 1), (-2, -1)
        )
        learnt, _ = network(shown, share, self.auxiliary.conditioning(numbers, start))
        return jnp.moveaxis(learnt, (-2, -1), (0, 1)).astype(channels.dtype)


def _advect_and_damp(
    field: Array,
    moves: list[Array | None],
    exponents: Array,
    mirrors: Parities,
    exact_gradient: bool,
) -> Array:
    """Damped by half, moved, and damped by half again."""
    unfolded, lines = periodic_extension(field, mirrors)
    grid = unit_grid(unfolded.shape[1:])
    half = jnp.exp(-jnp.tensordot(exponents, damping_basis(grid.shape), 1))
    spectrum = grid.to_spectrum(unfolded, jnp)
    if all(move is None for move in moves):
        spectrum = spectrum * half
    else:
        for axis, move in enumerate(moves):
            signs = tuple(abs(m) * (-1 if other == axis else 1) for other, m in enumerate(mirrors))
            moves[axis] = None if move is None else reflect(move, signs) / (1 + abs(mirrors[axis]))
        # A gradient through the look-up would be a slow scatter. The other half has one.
        first_half = half if exact_gradient else jax.lax.stop_gradient(half)
        moved = interpolate_displaced(spectrum * first_half, moves, grid)
        spectrum = grid.to_spectrum(moved, jnp)
    return crop_extension(grid.to_values(spectrum * half, jnp), field.shape[1:]) + lines


def unit_grid(shape: Shape) -> Grid:
    count = len(shape)
    return Grid(tuple("xyz"[:count]), (0.0,) * count, (1.0,) * count, shape)


def damping_basis(shape: Shape) -> np.ndarray:
    """(shapes, *modes): the learnt damping is a positive sum of these."""
    squares = [
        (2 * mode / size) ** 2 for mode, size in zip(mode_numbers(shape), shape, strict=True)
    ]
    return np.stack(np.broadcast_arrays(*squares, sum(squares) ** 4)).astype(np.float32)
