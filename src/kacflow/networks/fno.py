"""A Fourier neural operator, conditioned on time and the parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.networks.layers import Embedding, Weights, init_matrix
from kacflow.networks.spectral import Transforms, spectral_conv


class FnoBlock(eqx.Module):
    """The weights of one block of an `Fno`. `kernels` has the layout of `spectral_conv`."""

    kernels: Weights
    gate: Weights
    local_weights: Weights
    spectral_weights: Weights
    output_weights: Weights


class Fno(eqx.Module):
    """A Fourier neural operator (Li et al., 2020), with depthwise separable spectral convolutions.

    With c the embedding of time and the parameters, and h the lifted input, each block is

        (a, b) = h·W_local + F⁻¹[K·F h]·W_spectral
        (scale, shift, offset) = c·W_gate
        h ← h + (silu(a·(1 + scale) + shift)·(b + offset))·W_output

    K filters each channel on its own. That has far fewer weights than the paper's dense matrix for
    each mode, and learns more in a second. Along a non-periodic axis, F expands in sines and
    cosines.

    It needs a grid on a box. Modes above its cut-off interact only pointwise, so it does
    badly at shocks and thin layers. Its weights do not depend on the grid.

    Attributes:
        rate_head: Gives a few rates from c alone, which a rollout uses for its damping.
        linear: Whether blocks only scale their channels by c, so that the map is linear.
        nonperiodic: For each axis, whether it has boundaries.
    """

    embedding: Embedding
    lift: Weights
    blocks: tuple[FnoBlock, ...]
    gate: Weights
    head: Weights
    rate_head: Weights
    linear: bool = eqx.field(static=True)
    nonperiodic: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        sizes: tuple[int, int, int],
        embedding: Embedding,
        widths: tuple[int, ...],
        modes: tuple[int, ...],
        linear: bool,
        nonperiodic: tuple[bool, ...],
    ) -> "Fno":
        """Initialise a network.

        Args:
            sizes: The numbers of input channels, output channels and rates.
            widths: The inner width of each block. The first is also the number of hidden channels.
            modes: The number of modes that are kept along each axis.
        """
        inputs, outputs, rates = sizes
        width = widths[0]

        def block(inner: int) -> FnoBlock:
            mixed = inner if linear else 2 * inner
            return FnoBlock(
                _smooth_kernels(rng, modes, nonperiodic, width),
                init_matrix(rng, embedding.size, (1 if linear else 3) * inner, defaults.GATE_GAIN),
                init_matrix(rng, width, mixed, defaults.FNO_PATH_GAIN),
                init_matrix(rng, width, mixed, defaults.FNO_PATH_GAIN),
                init_matrix(rng, inner, width, defaults.RESIDUAL_GAIN),
            )

        return cls(
            embedding,
            init_matrix(rng, inputs, width),
            tuple(map(block, widths)),
            init_matrix(rng, embedding.size, width, defaults.FNO_HEAD_GATE_GAIN),
            init_matrix(rng, width, outputs, defaults.GRID_HEAD_GAIN),
            init_matrix(rng, embedding.size, rates, defaults.GRID_HEAD_GAIN),
            linear,
            nonperiodic,
        )

    def __call__(
        self, values: Array, time: Array, conditions: Array, transforms: Transforms | None = None
    ) -> tuple[Array, Array]:
        """Map values (*grid, B, inputs) to outputs (*grid, B, outputs) and rates (B, rates).

        `time` is (B,), in [0, 1], and `conditions` is (B, conditions). An uneven grid needs its
        `transforms`.
        """
        context = self.embedding(time, conditions)
        hidden = values @ self.lift
        for block in self.blocks:
            filtered = spectral_conv(hidden, block.kernels, self.nonperiodic, transforms)
            mixed = hidden @ block.local_weights + filtered @ block.spectral_weights
            if self.linear:
                inner = mixed * (context @ block.gate)
            else:  # a product of two channels, as in advection and in most reactions
                scale, shift, offset = jnp.split(context @ block.gate, 3, axis=1)
                first, second = jnp.split(mixed, 2, axis=-1)
                inner = jax.nn.silu(first * (1 + scale) + shift) * (second + offset)
            hidden = hidden + inner @ block.output_weights
        return (hidden * (1 + context @ self.gate)) @ self.head, context @ self.rate_head


def _smooth_kernels(
    rng: np.random.Generator, modes: tuple[int, ...], nonperiodic: tuple[bool, ...], width: int
) -> Weights:
    """Return random blurs and their derivatives, so that training need not first undo noise."""
    axes = zip(modes, nonperiodic, strict=True)
    numbers = np.ix_(*(np.tile(np.arange(count), 1 + bounded) for count, bounded in axes))
    cutoffs = np.geomspace(defaults.MIN_FILTER_CUTOFF, max(modes), width)
    parts = [np.exp(-sum((n[..., None] / cutoffs) ** 2 for n in numbers) / 2)]
    for number in numbers:
        parts += [part * number[..., None] / cutoffs for part in parts]
    heights = rng.standard_normal((len(parts), *[1] * len(modes), width))
    return (heights * np.stack(parts)).astype(np.float32)
