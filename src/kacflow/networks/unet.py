"""A U-Net: convolutions on ever coarser grids and back, conditioned on time and the parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.networks.layers import Embedding, Weights, init_matrix
from kacflow.networks.stencil import init_kernel, linear_resize, stencil_conv


class UnetBlock(eqx.Module):
    gate: Weights
    conv1: Weights
    conv2: Weights

    def __call__(self, hidden: Array, context: Array, walled: tuple[bool, ...]) -> Array:
        scale, shift = jnp.split(context @ self.gate, 2, axis=1)
        inner = jax.nn.silu(stencil_conv(hidden, self.conv1, walled) * (1 + scale) + shift)
        return hidden + stencil_conv(inner, self.conv2, walled)


class Unet(eqx.Module):
    """It is called as the `Fno` is."""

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
        walled: tuple[bool, ...],
    ) -> "Unet":
        inputs, outputs, rates = sizes
        levels = int(np.clip(np.log2(min(shape) / 4), 1, 4))

        def block() -> UnetBlock:
            return UnetBlock(
                init_matrix(rng, embedding.size, 2 * width, 0.3),
                *(init_kernel(rng, len(shape), width, width, gain) for gain in (1, 0.3)),
            )

        return cls(
            embedding,
            init_matrix(rng, inputs, width),
            tuple(block() for _ in range(levels + 1)),
            tuple(block() for _ in range(levels)),
            tuple(init_matrix(rng, 2 * width, width) for _ in range(levels)),
            init_matrix(rng, width, outputs, 0.01),
            init_matrix(rng, embedding.size, rates, 0.01),
            walled,
        )

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        context, walled = self.embedding(time, conditions), self.nonperiodic
        levels = [self.down[0](values @ self.lift, context, walled)]
        for block in self.down[1:]:
            halved = tuple((size + 1) // 2 for size in levels[-1].shape[:-2])
            levels.append(block(linear_resize(levels[-1], halved, walled), context, walled))
        hidden = levels.pop()
        for block, join, skipped in zip(self.up, self.skip_weights, reversed(levels), strict=True):
            both = jnp.concatenate(
                [linear_resize(hidden, skipped.shape[:-2], walled), skipped], axis=-1
            )
            hidden = block(both @ join, context, walled)
        return hidden @ self.head, context @ self.rate_head
