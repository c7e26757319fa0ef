"""A U-Net: convolutions on ever coarser grids and back, conditioned on time and the parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.networks.layers import Embedding, Weights, matrix
from kacflow.networks.stencil import convolved, kernel, resized


class Block(eqx.Module):
    gate: Weights
    first: Weights
    second: Weights

    def __call__(self, hidden: Array, context: Array, walled: tuple[bool, ...]) -> Array:
        scale, shift = jnp.split(context @ self.gate, 2, axis=1)
        inner = jax.nn.silu(convolved(hidden, self.first, walled) * (1 + scale) + shift)
        return hidden + convolved(inner, self.second, walled)


class Unet(eqx.Module):
    """It is called as the `Fno` is."""

    embedding: Embedding
    lift: Weights
    down: tuple[Block, ...]
    up: tuple[Block, ...]
    joins: tuple[Weights, ...]
    head: Weights
    rates: Weights
    walled: tuple[bool, ...] = eqx.field(static=True)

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

        def block() -> Block:
            return Block(
                matrix(rng, embedding.size, 2 * width, 0.3),
                *(kernel(rng, len(shape), width, width, gain) for gain in (1, 0.3)),
            )

        return cls(
            embedding,
            matrix(rng, inputs, width),
            tuple(block() for _ in range(levels + 1)),
            tuple(block() for _ in range(levels)),
            tuple(matrix(rng, 2 * width, width) for _ in range(levels)),
            matrix(rng, width, outputs, 0.01),
            matrix(rng, embedding.size, rates, 0.01),
            walled,
        )

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        context, walled = self.embedding(time, conditions), self.walled
        levels = [self.down[0](values @ self.lift, context, walled)]
        for block in self.down[1:]:
            halved = tuple((size + 1) // 2 for size in levels[-1].shape[:-2])
            levels.append(block(resized(levels[-1], halved, walled), context, walled))
        hidden = levels.pop()
        for block, join, skipped in zip(self.up, self.joins, reversed(levels), strict=True):
            both = jnp.concatenate([resized(hidden, skipped.shape[:-2], walled), skipped], axis=-1)
            hidden = block(both @ join, context, walled)
        return hidden @ self.head, context @ self.rates
