"""A U-Net, conditioned on time and the parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.networks.layers import Embedding, Weights, init_matrix, modulate
from kacflow.networks.stencil import init_kernel, linear_resize, stencil_conv


class UnetBlock(eqx.Module):
    """A residual block, h ← h + conv2(silu(conv1(h)·(1 + scale) + shift)).

    A linear one has no `conv2`, and is h ← h + conv1(h)·scale.
    """

    gate: Weights
    conv1: Weights
    conv2: Weights | None

    def __call__(self, hidden: Array, context: Array, nonperiodic: tuple[bool, ...]) -> Array:
        """Update `hidden` (*grid, B, width), given the embedding `context` (B, size)."""
        if self.conv2 is None:
            return hidden + stencil_conv(hidden, self.conv1, nonperiodic) * (context @ self.gate)
        scale, shift = jnp.split(context @ self.gate, 2, axis=1)
        inner = jax.nn.silu(stencil_conv(hidden, self.conv1, nonperiodic) * (1 + scale) + shift)
        return hidden + stencil_conv(inner, self.conv2, nonperiodic)


class Unet(eqx.Module):
    """A U-Net (Ronneberger, Fischer and Brox): convolutions on ever coarser grids, and back.

    On the way down, each level halves the grid and applies a `UnetBlock`. On the way up, each
    refines the grid, mixes in the channels that the way down had there, and applies another. All
    levels have the same width. Time and the parameters scale the channels that are mixed, so that a
    level whose detail has decayed can be shut off, and need not be cancelled.

    Arrays are (*grid, B, channels), on a uniform grid of a box. Its stencils are measured in cells,
    so its weights hold only on the grid that it was trained on.
    """

    embedding: Embedding
    lift: Weights
    down: tuple[UnetBlock, ...]
    up: tuple[UnetBlock, ...]
    skip_weights: tuple[Weights, ...]
    skip_gates: tuple[Weights | None, ...]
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
        linear: bool = False,
    ) -> "Unet":
        """Initialise a network with `width` hidden channels, for a grid of this `shape`.

        `sizes` holds the numbers of input channels, output channels and rates. If `linear`, the
        outputs are linear in the inputs.
        """
        inputs, outputs, rates = sizes
        halvings = np.log2(min(shape) / defaults.UNET_COARSEST_POINTS)
        levels = int(np.clip(halvings, 1, defaults.MAX_UNET_LEVELS))

        def gate(channels: int) -> Weights:
            return init_matrix(rng, embedding.size, channels, defaults.GATE_GAIN)

        def block() -> UnetBlock:
            return UnetBlock(
                gate(width if linear else 2 * width),
                init_kernel(rng, len(shape), width, width),
                None
                if linear
                else init_kernel(rng, len(shape), width, width, defaults.RESIDUAL_GAIN),
            )

        return cls(
            embedding,
            init_matrix(rng, inputs, width),
            tuple(block() for _ in range(levels + 1)),
            tuple(block() for _ in range(levels)),
            tuple(init_matrix(rng, 2 * width, width) for _ in range(levels)),
            tuple(gate(2 * width) for _ in range(levels)),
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
        for block, weights, gate, skipped in zip(
            self.up, self.skip_weights, self.skip_gates, reversed(levels), strict=True
        ):
            refined = linear_resize(hidden, skipped.shape[:-2], nonperiodic)
            both = jnp.concatenate([refined, skipped], axis=-1)
            hidden = block(modulate(both, context, gate) @ weights, context, nonperiodic)
        return hidden @ self.head, context @ self.rate_head
