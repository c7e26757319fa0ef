"""A U-Net, conditioned on time and the parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.networks.layers import Embedding, Weights, init_matrix
from kacflow.networks.stencil import init_kernel, linear_resize, stencil_conv


class UnetBlock(eqx.Module):
    """A residual block, h ← h + conv2(silu(conv1(h)·(1 + scale) + shift))."""

    gate: Weights
    conv1: Weights
    conv2: Weights

    def __call__(self, hidden: Array, context: Array, nonperiodic: tuple[bool, ...]) -> Array:
        """Update `hidden` (*grid, B, width), given the embedding `context` (B, size)."""
        scale, shift = jnp.split(context @ self.gate, 2, axis=1)
        inner = jax.nn.silu(stencil_conv(hidden, self.conv1, nonperiodic) * (1 + scale) + shift)
        return hidden + stencil_conv(inner, self.conv2, nonperiodic)


class Unet(eqx.Module):
    """A U-Net (Ronneberger, Fischer and Brox): convolutions on ever coarser grids, and back.

    On the way down, each level halves the grid and applies a `UnetBlock`. On the way up, each
    refines the grid, mixes in the channels that the way down had there, and applies another. All
    levels have the same width.

    Arrays are (*grid, B, channels), on a uniform grid of a box. Its stencils are measured in cells,
    so its weights hold only on the grid that it was trained on.
    On the diffusion benchmark it is far less accurate than an `Fno`.
    """

    embedding: Embedding
    lift: Weights
    down: tuple[UnetBlock, ...]
    up: tuple[UnetBlock, ...]
    skip_weights: tuple[Weights, ...]
    head: Weights
    rate_head: Weights
    nonperiodic: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        sizes: tuple[int, int, int],
        embedding: Embedding,
        width: int,
        shape: tuple[int, ...],
        nonperiodic: tuple[bool, ...],
    ) -> "Unet":
        """Initialise a network with `width` hidden channels, for a grid of this `shape`.

        `sizes` holds the numbers of input channels, output channels and rates.
        """
        inputs, outputs, rates = sizes
        halvings = np.log2(min(shape) / defaults.UNET_COARSEST_POINTS)
        levels = int(np.clip(halvings, 1, defaults.MAX_UNET_LEVELS))

        def block() -> UnetBlock:
            return UnetBlock(
                init_matrix(rng, embedding.size, 2 * width, defaults.GATE_GAIN),
                init_kernel(rng, len(shape), width, width),
                init_kernel(rng, len(shape), width, width, defaults.RESIDUAL_GAIN),
            )

        return cls(
            embedding,
            init_matrix(rng, inputs, width),
            tuple(block() for _ in range(levels + 1)),
            tuple(block() for _ in range(levels)),
            tuple(init_matrix(rng, 2 * width, width) for _ in range(levels)),
            init_matrix(rng, width, outputs, defaults.GRID_HEAD_GAIN),
            init_matrix(rng, embedding.size, rates, defaults.GRID_HEAD_GAIN),
            nonperiodic,
        )

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        """Return outputs and rates, with the shapes of `Fno.__call__`."""
        context, nonperiodic = self.embedding(time, conditions), self.nonperiodic
        levels = [self.down[0](values @ self.lift, context, nonperiodic)]
        for block in self.down[1:]:
            halved = tuple((size + 1) // 2 for size in levels[-1].shape[:-2])
            levels.append(
                block(linear_resize(levels[-1], halved, nonperiodic), context, nonperiodic)
            )
        hidden = levels.pop()
        for block, weights, skipped in zip(
            self.up, self.skip_weights, reversed(levels), strict=True
        ):
            refined = linear_resize(hidden, skipped.shape[:-2], nonperiodic)
            both = jnp.concatenate([refined, skipped], axis=-1)
            hidden = block(both @ weights, context, nonperiodic)
        return hidden @ self.head, context @ self.rate_head
